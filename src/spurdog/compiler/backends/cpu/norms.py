"""Adding to the residual stream, and the norms around that."""

from collections.abc import Callable

from spurdog.compiler.backends.common.workspace import Activations, Floats
from spurdog.compiler.backends.cpu.matmul import Source
from spurdog.compiler.backends.cpu.workspace import Step, Workspace, is_fusable, load_group, mask_padding
from spurdog.compiler.mlir.kernel import Kernel, Variable
from spurdog.compiler.mlir.values import Operand, Value, fma
from spurdog.core.parameters import GROUP
from spurdog.core.spec import Norm

Inputs = tuple[Activations, ...]
"""The next block's. The nth has its norm's weights in the binding "norm{n}"."""


def linear_add_norm(workspace: Workspace, source: Source, scale: float, then: Inputs) -> Kernel:
    """A branch's last matmul, fused with the residual add and the first half of the next RMSNorm."""
    k = Kernel(source.name)
    producer = source.producer(k, workspace)
    step = producer.step
    with producer.strips(1) as group, producer.rows() as (row, (values,)):
        values = _scaled(values, scale) + step.residual(row, group).load(GROUP)
        step.residual(row, group).store(values)
        for n, target in enumerate(then):
            _begin_norm(k, step, target, f"norm{n}", row, group, values)
    return k


def add_norm(
    workspace: Workspace, branch: Floats, post_norm: Norm | None, scale: float, rescales: bool, then: Inputs
) -> Kernel:
    """Worker `x`'s share of the rows: the branch's own norm, the residual add, and the next norms."""
    k = Kernel("add_norm")
    step = Step(k, workspace)
    with k.loop(*((k.x + end) * k.size("rows") // k.size("workers") for end in (0, 1))) as row:

        def given(group: Value) -> Value:
            return (step.row(branch, row) + group * GROUP).load(GROUP)

        if post_norm:
            factor = norm_factor(k, workspace, post_norm, given)
        with k.loop(0, workspace.hidden_groups) as group:
            values, residual = given(group), step.residual(row, group)
            if post_norm:
                values = values * factor * load_group(k, "post_norm", group)
            total = residual.load(GROUP) + _scaled(values, scale)
            residual.store(total * k.view("residual_scale", "f32").load() if rescales else total)
        normalize(k, workspace, then, row, (0, workspace.hidden_groups))
    return k


def normalize(
    k: Kernel, workspace: Workspace, then: Inputs, row: Value, groups: tuple[Operand, Operand]
) -> None:
    """Makes the next block's inputs from a range of a row of the residual stream."""
    step = Step(k, workspace)
    for n, target in enumerate(then):
        if target.norm and not is_fusable(target.norm):
            _whole_norm(k, workspace, target.norm, target, f"norm{n}", row)
            continue
        with k.loop(*groups) as group:
            _begin_norm(k, step, target, f"norm{n}", row, group, step.residual(row, group).load(GROUP))


def _whole_norm(
    k: Kernel, workspace: Workspace, norm: Norm, target: Activations, binding: str, row: Value
) -> None:
    step, size = Step(k, workspace), workspace.spec.hidden_size
    mean = (
        _mean(k, workspace, lambda group: step.residual(row, group).load(GROUP))
        if norm.kind == "layer"
        else 0
    )

    def centred(group: Value) -> Value:
        return mask_padding(k, group, size, step.residual(row, group).load(GROUP) - mean, 0)

    factor = norm_factor(k, workspace, norm, centred)
    with k.loop(0, workspace.hidden_groups) as group:
        bias = load_group(k, f"{binding}_bias", group) if norm.has_bias else 0
        values = fma(centred(group) * factor, load_group(k, binding, group), bias)
        step.store_input(target, row, group, values)
        if norm.replaces_residual:
            step.residual(row, group).store(values)


def _begin_norm(
    k: Kernel, step: Step, target: Activations, binding: str, row: Value, group: Value, values: Value
) -> None:
    """Does all of an RMSNorm but the division by the row's RMS, which the next matmul does to its result."""
    weighted = values * load_group(k, binding, group) if target.norm else values
    record = step.store_input(target, row, group, weighted)
    if target.norm:
        step.records(target).squares(record).store((values * values).sum())


def _scaled(values: Value, scale: float) -> Value:
    return values if scale == 1 else values * scale


def _mean(k: Kernel, workspace: Workspace, values: Callable[[Value], Value]) -> Value:
    total = Variable(k.zeros("f32", GROUP))
    with k.loop(0, workspace.hidden_groups) as group:
        total.value += values(group)
    return total.value.sum() / workspace.spec.hidden_size


def norm_factor(k: Kernel, workspace: Workspace, norm: Norm, values: Callable[[Value], Value]) -> Value:
    return 1 / (_mean(k, workspace, lambda group: values(group) * values(group)) + norm.eps).math("sqrt")
