"""The hidden states that a model passes to its layer for multi-token prediction."""

from collections.abc import Callable, Iterator
from functools import partial

from spurdog.compiler.backends.common.workspace import Activations
from spurdog.compiler.backends.cpu.norms import norm_factor
from spurdog.compiler.backends.cpu.work_stealing import work_items
from spurdog.compiler.backends.cpu.workspace import Step, Workspace, load_group
from spurdog.compiler.mlir.kernel import Kernel, Pointer
from spurdog.compiler.mlir.values import Value
from spurdog.core.parameters import GROUP


def hidden_states(workspace: Workspace) -> Kernel:
    k = Kernel("hidden_states")
    with work_items(k, k.size("rows")) as row:
        for group, values in _normed(k, workspace, partial(Step(k, workspace).residual, row), "norm"):
            _hidden(k, workspace, row, group).store(values)
    return k


def mtp_input(workspace: Workspace, target: Activations) -> Kernel:
    k = Kernel("mtp_input")
    step = Step(k, workspace)
    with work_items(k, k.size("rows")) as row:
        for group, values in _normed(k, workspace, partial(step.residual, row), "norm0"):
            step.store_input(target, row, group, values)
            step.residual(row, group).store(k.zeros("f32", GROUP))
        for group, values in _normed(k, workspace, partial(_hidden, k, workspace, row), "norm1"):
            step.store_input(target, row, group + workspace.hidden_groups, values)
    return k


def _hidden(k: Kernel, workspace: Workspace, row: Value, group: Value) -> Pointer:
    return k.view("hidden", "f32") + (row * workspace.hidden_groups + group) * GROUP


def _normed(
    k: Kernel, workspace: Workspace, source: Callable[[Value], Pointer], binding: str
) -> Iterator[tuple[Value, Value]]:
    """Loops over a row's groups, after an RMSNorm."""
    factor = norm_factor(k, workspace, workspace.spec.final_norm, lambda group: source(group).load(GROUP))
    with k.loop(0, workspace.hidden_groups) as group:
        yield group, source(group).load(GROUP) * factor * load_group(k, binding, group)
