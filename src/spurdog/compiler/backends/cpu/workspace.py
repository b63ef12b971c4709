"""Where a step's activations and the KV cache lie on a CPU. Sizes are in 32-bit words."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from spurdog.compiler.backends.common.numerics import inverse_rms
from spurdog.compiler.backends.common.plan import PAGE, head_in_page, rope_tables
from spurdog.compiler.backends.common.workspace import Activations, BaseStep, BaseWorkspace, Floats, Section
from spurdog.compiler.backends.cpu.kernel_sets import KernelSet
from spurdog.compiler.backends.cpu.records import Records
from spurdog.compiler.backends.cpu.softmaxes import Softmaxes
from spurdog.compiler.backends.cpu.work_stealing import COUNTER_WORDS, ENOUGH_ITEMS
from spurdog.compiler.mlir.kernel import Kernel, Pointer, Variable
from spurdog.compiler.mlir.values import Operand, Value
from spurdog.core.layouts import ActivationEncoding, PackedModel
from spurdog.core.lora import a_layout
from spurdog.core.parameters import GROUP, groups
from spurdog.core.spec import Attention, Norm

_TILE_QUERIES = 48
_LATENT_QUERIES = 16
_MAX_SPLITS = 16


@dataclass(frozen=True)
class Heads:
    """The sizes of one layer's heads, once padded."""

    attention: Attention
    cache_bits: int = 16

    @property
    def size(self) -> int:
        return self.attention.padded_head_dim

    @property
    def groups(self) -> int:
        return self.size // GROUP

    @property
    def words(self) -> int:
        """A head as pairs of i16."""
        return self.size // 2

    @property
    def queries_per_kv(self) -> int:
        attention = self.attention
        if attention.latent_dim:
            return max(count for count in range(1, _LATENT_QUERIES + 1) if attention.num_heads % count == 0)
        return attention.num_heads // attention.num_kv_heads

    @property
    def num_kv_heads(self) -> int:
        """Latent attention's one head counts as several, so that its queries make several work items."""
        return self.attention.num_heads // self.queries_per_kv

    @property
    def splits(self) -> int:
        """Into how many work items one tile of one key-value head can be divided."""
        return min(-(-ENOUGH_ITEMS // self.num_kv_heads), _MAX_SPLITS)

    @property
    def split_tiles(self) -> int:
        """The most tiles of a step that are divided."""
        return -(-ENOUGH_ITEMS // self.num_kv_heads) if self.splits > 1 else 0

    @property
    def query_words(self) -> int:
        """A query's pairs, then its scale."""
        return self.words + 1

    @property
    def rotated(self) -> bool:
        """Whether heads get a Hadamard transform, so that one outlier doesn't set a whole head's scale."""
        return self.cache_bits == 8

    @property
    def key_words(self) -> int:
        """One head's keys in a page. Its values take as many."""
        return PAGE * self.size * self.cache_bits // 32

    @property
    def page_words(self) -> int:
        """One key-value head's part of a page."""
        return (1 if self.attention.latent_dim else 2) * (self.key_words + PAGE)


class Workspace(BaseWorkspace):
    """For one model and kernel set."""

    def __init__(self, model: PackedModel, ops: KernelSet, cache_bits: int) -> None:
        super().__init__(model.spec)
        self.ops, self._cache_bits, layouts = ops, cache_bits, set(model.layouts.values())
        if model.spec.lora:
            layouts |= {a_layout(layout.activations) for layout in layouts}
        self.records = {
            encoding: Records(
                encoding, frozenset(each for each in layouts if each.activations == encoding), ops
            )
            for encoding in {layout.activations for layout in layouts}
        }
        # Work stealing's counters, and then attention's splits while they wait to be merged.
        all_heads = (Heads(attention) for _, attention in self.spec.attentions)
        waiting = (
            each.split_tiles * each.num_kv_heads * each.splits * self.split_words(each) for each in all_heads
        )
        self.fixed_words = COUNTER_WORDS + max(waiting, default=0)
        self.residual = Section("residual", self.hidden_groups * GROUP)
        self.rope = Section("rope", sum(size for _, size in rope_tables(self.spec)))

    def activations(
        self, name: str, size: int, encoding: ActivationEncoding, norm: Norm | None = None
    ) -> Activations:
        return Activations(Section(name, groups(size) * self.records[encoding].words), encoding, norm)

    def heads(self, attention: Attention) -> Heads:
        return Heads(attention, self._cache_bits)

    def split_words(self, heads: Heads) -> int:
        return self.tile_rows * heads.queries_per_kv * Softmaxes.words(heads.size)

    def output_gate(self, attention: Attention) -> Floats:
        size = attention.matrices(0, GROUP)[0].segments[-1][1].padded
        return self.floats("output gate", size)

    @cached_property
    def tile_rows(self) -> int:
        most = max((Heads(each).queries_per_kv for _, each in self.spec.attentions), default=1)
        return max(1, _TILE_QUERIES // most)


def is_fusable(norm: Norm | None) -> bool:
    """Whether a norm can be split between the matmul before it and the one after, as RMSNorm can."""
    return norm is None or (norm.kind == "rms" and not norm.replaces_residual)


class CachedHead:
    """One head's keys and values in a page, as i16 or i8 with an f32 scale for each token.

    Keys are [pair of dimensions][token] and values [pair of tokens][dimension], so that each is read by the
    dot product that sums over its pairs. Their pointers count pairs. Latent attention keeps only the keys.
    """

    def __init__(self, k: Kernel, heads: Heads, page: Value, head: Value) -> None:
        is_latent = heads.attention.latent_dim is not None
        keys = self.start = head_in_page(k, page, k.lift(0) if is_latent else head, heads.page_words)
        values, pair = keys + (0 if is_latent else heads.key_words), f"i{2 * heads.cache_bits}"
        self.keys, self.values = keys.view(pair), values.view(pair)
        self.key_scales = (values + heads.key_words).view("f32")
        self.value_scales = self.key_scales + (0 if is_latent else PAGE)


def load_pairs(pairs: Pointer, lanes: int) -> Value:
    """Keys or values, as a pair of i16 in each lane."""
    if pairs.element == "i32":
        return pairs.load(lanes)
    # Loaded as bytes, since IREE 3.14 loses the signs when it widens the result of a bitcast.
    return pairs.view("i8").load(2 * lanes).to("i16").bitcast("i32")


class Step(BaseStep):
    def __init__(self, k: Kernel, workspace: Workspace) -> None:
        super().__init__(k, workspace)
        self._workspace = workspace

    def residual(self, row: Value, group: Value) -> Pointer:
        return self.section(self._workspace.residual) + (self.pitch * group + row) * GROUP

    def rope(self, row: Value, start: Operand, size: int) -> Pointer:
        """A table's cosines, then its sines."""
        return self.section(self._workspace.rope) + (self.pitch * start + row * size)

    def query(self, heads: Heads, row: Value, kv_head: Value) -> Pointer:
        """The row's first query on that key-value head. Its others, and the next rows', follow."""
        words = heads.queries_per_kv * heads.query_words
        section = Section("queries", heads.num_kv_heads * words)
        return self.section(section, "i32") + (self.pitch * kv_head + row) * words

    def query_of_head(self, heads: Heads, row: Value, head: Value) -> Pointer:
        first = self.query(heads, row, head // heads.queries_per_kv)
        return first + head % heads.queries_per_kv * heads.query_words

    def head_squares(self, attention: Attention, row: Value, head: Value) -> Pointer:
        """The sum of squares of a query or key head, for a QK norm over all of them."""
        section = Section("head squares", attention.num_heads + attention.num_kv_heads)
        return self.section(section) + (self.pitch * head + row)

    def record(self, x: Activations, row: Operand, group: Operand) -> Pointer:
        """The next row's record follows."""
        return self.section(x.section, "i32") + (self.pitch * group + row) * self.records(x).words

    def records(self, x: Activations) -> Records:
        return self._workspace.records[x.encoding]

    def norm_factor(self, x: Activations, record_of: Callable[[Value], Pointer], eps: float) -> Value:
        """What a row has yet to be multiplied by, if its RMSNorm `is_fusable`."""
        total = Variable(self._kernel.zeros("f32"))
        with self._kernel.loop(0, self._workspace.hidden_groups) as group:
            total.value += self.records(x).squares(record_of(group)).load()
        return inverse_rms(total.value, self._workspace.spec.hidden_size, eps)

    def store_input(self, x: Activations, row: Value, group: Operand, values: Value) -> Pointer:
        """Stores a group of activations as a matmul will read it. Returns its record."""
        record = self.record(x, row, group)
        self.records(x).store(record, values)
        return record


def mask_padding(k: Kernel, group: Value, size: int, values: Value, padding: float) -> Value:
    """A group of a row that is `size` long, with `padding` past the row's end."""
    if size % GROUP == 0:
        return values
    return values.where(k.iota(GROUP) + (group * GROUP).to("i32") < size, padding)


def load_group(k: Kernel, binding: str, group: Value) -> Value:
    """Of an f32 parameter."""
    return (k.view(binding, "f32") + group * GROUP).load(GROUP)
