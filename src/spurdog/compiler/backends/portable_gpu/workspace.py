"""Where activations and the KV cache lie on a GPU. Sizes are in 32-bit words."""

from spurdog.compiler.backends.common.plan import PAGE, head_in_page, rope_tables
from spurdog.compiler.backends.common.workspace import Activations, BaseStep, BaseWorkspace, Floats, Section
from spurdog.compiler.mlir.gpu import THREADS, GpuKernel
from spurdog.compiler.mlir.kernel import Pointer
from spurdog.compiler.mlir.values import Operand, Value
from spurdog.core.layouts import ActivationEncoding
from spurdog.core.parameters import GROUP
from spurdog.core.spec import Attention, ModelSpec, Norm

TILE_ROWS = 4
"""Queries that share each load of a key or a value."""


def head_words(attention: Attention) -> int:
    """A word is two f16: dimension i, and its rotary partner half a head later."""
    return attention.padded_head_dim // 2


def head_page_words(attention: Attention) -> int:
    return (1 if attention.latent_dim else 2) * PAGE * head_words(attention)


class Workspace(BaseWorkspace):
    """Every section is f32, and is padded so that all of a workgroup's threads may touch it."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self.residual = self.floats("residual", spec.hidden_size)
        self.rope = self.floats("rope", sum(size for _, size in rope_tables(spec)))

    def floats(self, name: str, size: int) -> Floats:
        return Floats(Section(name, size + -size % THREADS), size)

    def activations(
        self, name: str, size: int, encoding: ActivationEncoding, norm: Norm | None = None
    ) -> Activations:
        return Activations(self.floats(name, size).section, encoding, norm)


class Step(BaseStep):
    def __init__(self, k: GpuKernel, workspace: Workspace) -> None:
        super().__init__(k, workspace)
        self._residual = workspace.residual

    def residual(self, row: Value, group: Value) -> Pointer:
        return self.row(self._residual, row) + group * GROUP

    def input(self, x: Activations, row: Value) -> Pointer:
        return self.section(x.section) + row * x.section.words

    def key(self, attention: Attention, page: Value, head: Value, position: Value) -> Pointer:
        """Its words are `PAGE` apart, so that threads with a token each read side by side."""
        return head_in_page(self._kernel, page, head, head_page_words(attention)) + position % PAGE

    def value(self, attention: Attention, page: Value, head: Value, position: Value, word: Value) -> Pointer:
        """Its words are together, so that threads with a dimension each read side by side."""
        if attention.latent_dim:
            return self.key(attention, page, head, position) + word * PAGE
        start = head_in_page(self._kernel, page, head, head_page_words(attention))
        return start + (position % PAGE + PAGE) * head_words(attention) + word


def encode(k: GpuKernel, value: Value, rotated: bool) -> Value:
    """An activation as a matmul will read it: always f32. Each run of 32 threads holds a group."""
    if not rotated:
        return value
    [transformed] = k.butterfly([value], GROUP, lambda own, other, low: (other + own).where(low, other - own))
    # The weights were rotated too, so each dot product would be 32 times too large.
    return transformed * (1 / GROUP)


def load_padded(k: GpuKernel, binding: str, at: Value, size: int, start: Operand = 0) -> Value:
    """An element of an f32 parameter's row, or 0 past its end."""
    return (k.view(binding, "f32") + start + at.min(size - 1)).load().where(at < size, 0)
