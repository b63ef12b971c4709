"""Where activations and the cache lie on a GPU. Sizes are in 32-bit words."""

from dataclasses import dataclass
from functools import cached_property

from spurdog.compiler import layouts
from spurdog.compiler.kernels.memory import LINE, PAGE, Plan
from spurdog.compiler.layouts import GROUP, Layout, Matrix
from spurdog.compiler.mlir.gpu import THREADS, GpuKernel
from spurdog.compiler.mlir.kernel import Pointer
from spurdog.compiler.mlir.values import Operand, Value
from spurdog.core.shape import Shape


@dataclass(frozen=True)
class GpuGeometry:
    shape: Shape
    layout: Layout
    tile_rows = 4
    """Queries that share each load of a key or a value."""

    @cached_property
    def matrices(self) -> dict[str, Matrix]:
        return layouts.matrices(self.shape, self.layout)

    @property
    def width(self) -> int:
        return layouts.groups(self.shape.width) * GROUP

    @property
    def hidden(self) -> int:
        return layouts.groups(self.shape.hidden) * GROUP

    @property
    def head_size(self) -> int:
        return layouts.head_groups(self.shape) * GROUP

    @property
    def head_words(self) -> int:
        """A word is two f16: dimension i, and its rotary partner half a head later."""
        return self.head_size // 2

    @property
    def page_words(self) -> int:
        return self.shape.layers * self.shape.kv_heads * 2 * PAGE * self.head_words

    @property
    def logits_words(self) -> int:
        return layouts.groups(self.shape.vocab_size) * GROUP + LINE

    @cached_property
    def sections(self) -> dict[str, int]:
        """The parts of a row's workspace, all f32. They are padded so that every thread may touch them."""
        layer = [self.matrices[name] for name in ("qkv", "output", "gate_up", "down")]
        sizes = {
            "residual": self.width,
            "rope": self.head_size * (len(self.shape.ropes) + 1),
            "input": GROUP * max(matrix.depth for matrix in layer),
            "product": GROUP * max(matrix.panels for matrix in layer),
        }
        return {name: -(-size // THREADS) * THREADS for name, size in sizes.items()}


class Step(Plan):
    """A kernel's view of the plan, the workspace and the cache."""

    def __init__(self, k: GpuKernel, geometry: GpuGeometry) -> None:
        self._k: GpuKernel = k
        self._geometry = geometry

    def work(self, section: str, row: Value) -> Pointer:
        sections = self._geometry.sections
        before = sum(list(sections.values())[: list(sections).index(section)])
        return self._k.view("work", "f32") + row * sum(sections.values()) + before

    def key(self, page: Value, head: Operand, position: Value) -> Pointer:
        """Its words are `PAGE` apart, so that threads with a token each read side by side."""
        return self._slot(page, head) + position % PAGE

    def value(self, page: Value, head: Operand, position: Value) -> Pointer:
        """Its words are together, so that threads with a dimension each read side by side."""
        return self._slot(page, head) + (position % PAGE + PAGE) * self._geometry.head_words

    def _slot(self, page: Value, head: Operand) -> Pointer:
        geometry = self._geometry
        slot = self._k.size("layer") * geometry.shape.kv_heads + head
        return (
            self._k.view("pool", "i32") + page * geometry.page_words + slot * (2 * PAGE * geometry.head_words)
        )

    def encode(self, value: Value) -> Value:
        """An activation as a product will read it. Each run of 32 threads holds a group."""
        if not self._geometry.layout.rotated:
            return value
        # The weights were transformed too, so each product would be 32 times too large.
        [turned] = self._k.butterfly(
            [value], GROUP, lambda own, other, low: (other + own).where(low, other - own)
        )
        return turned * (1 / GROUP)


def gather(k: GpuKernel, binding: str, at: Value, size: int, start: Operand = 0) -> Value:
    """An element of an f32 parameter's row, or 0 past its end."""
    return (k.view(binding, "f32") + start + at.min(size - 1)).load().where(at < size, 0)
