"""Where a step's plan, its activations and the cache lie. Sizes are in 32-bit words."""

from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType

from spurdog.compiler import layouts
from spurdog.compiler.kernels.numerics import TINY, hadamard, nearest
from spurdog.compiler.kernels.targets import KernelSet
from spurdog.compiler.kernels.teamwork import COUNTER_WORDS
from spurdog.compiler.layouts import GROUP, Layout, Matrix
from spurdog.compiler.mlir.kernel import Kernel, Pointer
from spurdog.compiler.mlir.values import Operand, Value
from spurdog.core.shape import Shape

PAGE = 16
"""Tokens in a page of the cache."""
LINE = 16
"""Words in a cache line."""
_TILE_QUERIES = 48

# A group of one row's activations is a record, whose last word is the sum of squares that its norm needs.
# With bf16 weights the rest are the f32 values. Otherwise they are eight words of int8, then these.
SCALE = 8
FIRST_TOTAL = MappingProxyType({8: 9, 4: 10})
"""By the bits of the weights that will read it."""


@dataclass(frozen=True)
class Geometry:
    """A model's shape as one kernel set pads and tiles it."""

    shape: Shape
    layout: Layout
    ops: KernelSet

    @cached_property
    def matrices(self) -> dict[str, Matrix]:
        return layouts.matrices(self.shape, self.layout)

    def ops_for(self, bits: int) -> KernelSet:
        return self.ops.unbounded if bits == 8 and not self.layout.rotated else self.ops

    @property
    def quantized(self) -> bool:
        return 16 not in self.layout.bits

    @property
    def record_words(self) -> int:
        return max(FIRST_TOTAL[bits] for bits in self.layout.bits) + 2 if self.quantized else GROUP + 1

    @property
    def fused_norms(self) -> bool:
        return not (self.shape.layer_norm or self.shape.output_norms)

    @property
    def width_groups(self) -> int:
        return layouts.groups(self.shape.width)

    @property
    def head_groups(self) -> int:
        return layouts.head_groups(self.shape)

    @property
    def head_size(self) -> int:
        return self.head_groups * GROUP

    @property
    def head_words(self) -> int:
        """A head as pairs of i16."""
        return self.head_size // 2

    @property
    def share(self) -> int:
        """Query heads for each key-value head."""
        return self.shape.heads // self.shape.kv_heads

    @property
    def tile_rows(self) -> int:
        return max(1, _TILE_QUERIES // self.share)

    @property
    def query_words(self) -> int:
        """A query's pairs, then its scale."""
        return self.head_words + 1

    @property
    def slot_words(self) -> int:
        return 2 * PAGE * (self.head_words + 1)

    @property
    def page_words(self) -> int:
        return self.shape.layers * self.shape.kv_heads * self.slot_words

    @property
    def logits_words(self) -> int:
        groups = 2 * self.width_groups if self.shape.encoder else layouts.groups(self.shape.vocab_size)
        return groups * GROUP + LINE

    @cached_property
    def sections(self) -> dict[str, int]:
        """The parts of the workspace, and the words that each needs for a row."""
        inner = max(self.shape.heads * self.head_groups, layouts.groups(self.shape.hidden), self.width_groups)
        sizes = {
            "counters": COUNTER_WORDS,
            "residual": self.width_groups * GROUP,
            "projection": 0 if self.fused_norms else self.width_groups * GROUP,
            "rope": self.head_size * (len(self.shape.ropes) + (-1 in self.shape.layer_ropes)),
            "normed": self.width_groups * self.record_words,
            "inner": inner * self.record_words,
            "queries": self.shape.heads * self.query_words,
        }
        return {name: -(-size // LINE) * LINE for name, size in sizes.items()}


class Slot:
    """One head's keys and values for a page, as i16 with an f32 scale for each token.

    Keys are [pair of dimensions][token] and values [pair of tokens][dimension], so that each is
    read by the dot product that sums over its pairs.
    """

    def __init__(self, k: Kernel, geometry: Geometry, page: Value, head: Operand) -> None:
        within = (k.size("layer") * geometry.shape.kv_heads + head) * geometry.slot_words
        self.keys = k.view("pool", "i32") + (page * geometry.page_words + within)
        self.values = self.keys + PAGE * geometry.head_words
        self.key_scales = (self.values + PAGE * geometry.head_words).view("f32")
        self.value_scales = self.key_scales + PAGE


class Plan:
    """A kernel's view of the plan, which `Program` describes."""

    _k: Kernel

    @property
    def plan(self) -> Pointer:
        return self._k.view("plan", "i32")

    def token(self, row: Value) -> Value:
        return (self.plan + row * 3).index()

    def position(self, row: Value) -> Value:
        return (self.plan + row * 3 + 1).index()

    def page(self, row: Value) -> Value:
        return (self.plan + row * 3 + 2).index()

    def output_row(self, output: Value) -> Value:
        return (self.plan + self._k.size("rows") * 3 + output).index()

    def tile(self, number: Value) -> tuple[Value, Value, Pointer]:
        """Its first row, its row count and its page table."""
        at = self.plan + (self._k.size("rows") + number) * 3 + self._k.size("outputs")
        return at.index(), (at + 1).index(), self.plan + (at + 2).index()


class Step(Plan):
    """A kernel's view of the plan and of the workspace."""

    def __init__(self, k: Kernel, geometry: Geometry) -> None:
        self._k, self._geometry = k, geometry
        # Odd, so that the groups of a row don't compete for one cache set.
        self._pitch = k.size("rows") | 1

    def _section(self, name: str, element: str) -> Pointer:
        sections = self._geometry.sections
        before = sum(list(sections.values())[: list(sections).index(name)])
        return self._k.view("work", element) + self._pitch * before

    def residual(self, row: Value, group: Value) -> Pointer:
        return self._section("residual", "f32") + (self._pitch * group + row) * GROUP

    def projection(self, row: Value, group: Value) -> Pointer:
        """What is about to join the residual stream, where a norm can't be fused."""
        return self._section("projection", "f32") + (self._pitch * group + row) * GROUP

    def rope(self, row: Value, table: Operand) -> Pointer:
        """Cosines, then sines. The table after the model's own turns nothing."""
        return self._section("rope", "f32") + (self._pitch * table + row) * self._geometry.head_size

    def query(self, row: Value, kv_head: Value) -> Pointer:
        """The row's first query on that head. Its others, and the next rows', follow."""
        words = self._geometry.share * self._geometry.query_words
        return self._section("queries", "i32") + (self._pitch * kv_head + row) * words

    def record(self, section: str, row: Value, group: Operand) -> Pointer:
        """The next row's record follows."""
        return self._section(section, "i32") + (self._pitch * group + row) * self._geometry.record_words

    def squares(self, record: Pointer) -> Pointer:
        return (record + (self._geometry.record_words - 1)).view("f32")

    def encode(self, record: Pointer, values: Value) -> None:
        """Stores a group of activations as a product will read it."""
        geometry = self._geometry
        if not geometry.quantized:
            record.view("f32").store(values)
            return
        turned = hadamard(values) if geometry.layout.rotated else values
        scale = geometry.ops_for(8).activation_scale(turned).max(TINY)
        quantized = nearest(turned, 1 / scale)
        record.store(quantized.to("i8").bitcast("i32"))
        # If the weights were transformed too, each product is 32 times too large.
        (record + SCALE).view("f32").store(scale * (1 / GROUP) if geometry.layout.rotated else scale)
        for bits in sorted(set(geometry.layout.bits)):
            ops = geometry.ops_for(bits)
            if not (bits == 8 and ops.signed_bytes):
                (record + FIRST_TOTAL[bits]).store(ops.first_total(quantized, 1 << bits - 1))

    def begin_norm(self, row: Value, group: Value, values: Value) -> None:
        """Does an RMS norm, all but the row's factor, which its reader applies."""
        record = self.record("normed", row, group)
        self.encode(record, values * (self._k.view("gain", "f32") + group * GROUP).load(GROUP))
        self.squares(record).store((values * values).sum())


def within(k: Kernel, group: Value, size: int, values: Value, padding: float) -> Value:
    """A group of a row that is `size` long, with `padding` past the row's end."""
    if size % GROUP == 0:
        return values
    return values.where(k.iota(GROUP) + (group * GROUP).to("i32") < size, padding)
