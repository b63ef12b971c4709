"""A kernel's view of the step's plan, which `ProgramInterface` describes, and where caches and tables lie."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

from spurdog.compiler.mlir.kernel import Kernel, Pointer
from spurdog.compiler.mlir.values import Operand, Value
from spurdog.core.bundle import EXTRA_WORDS, Extra
from spurdog.core.spec import Attention, ModelSpec, Rope

PAGE = 16
"""Tokens in a page of the KV cache."""
LINE = 16
"""Words in a CPU's cache line."""


class Plan:
    """`page` and `tile` need the size "group": the cache group of the kernel's layer."""

    def __init__(self, k: Kernel, spec: ModelSpec) -> None:
        self._kernel, self._num_groups = k, len(spec.cache_groups)
        self._extras = 2 + self._num_groups + bool(spec.recurrent_layers)
        self._stride = self._extras + EXTRA_WORDS * spec.has_extras

    def token(self, row: Value) -> Value:
        return (self._plan + row * self._stride).index()

    def position(self, row: Value) -> Value:
        return (self._plan + row * self._stride + 1).index()

    def page(self, row: Value) -> Value:
        return (self._plan + row * self._stride + 2 + self._group).index()

    def state_after(self, row: Value) -> Value:
        return (self._plan + row * self._stride + 2 + self._num_groups).index()

    def extra(self, row: Value, word: int) -> Value:
        return (self._plan + row * self._stride + (self._extras + word)).index()

    def embedding(self, row: Value) -> Pointer:
        return self._kernel.view("embeddings", "f32") + self.extra(row, Extra.EMBEDDING)

    def rope_positions(self, row: Value, rope: Rope) -> list[Value]:
        """One for each axis, as i32."""
        axes = range(max(rope.axes, default=-1) + 1)
        found = [self.extra(row, Extra.POSITIONS + axis) for axis in axes] or [self.position(row)]
        return [position.to("i32") for position in found]

    def output_row(self, output: Value) -> Value:
        return (self._plan + self._kernel.size("rows") * self._stride + output).index()

    def span(self, number: Value) -> tuple[Value, Value, Value]:
        """Its first row, its row count, and the slot with the state before it."""
        at = self._spans + number * 3
        return at.index(), (at + 1).index(), (at + 2).index()

    def tile(self, number: Value) -> tuple[Value, Value, Pointer]:
        """Its first row, its row count and its page table."""
        return *self.tile_rows(number), self._plan + (self._tile(number) + 2 + self._group).index()

    def tile_rows(self, number: Value) -> tuple[Value, Value]:
        return self._tile(number).index(), (self._tile(number) + 1).index()

    def _tile(self, number: Value) -> Pointer:
        return self._spans + self._kernel.size("spans") * 3 + number * (2 + self._num_groups)

    @property
    def _spans(self) -> Pointer:
        return self._plan + self._kernel.size("rows") * self._stride + self._kernel.size("outputs")

    @property
    def _plan(self) -> Pointer:
        return self._kernel.view("plan", "i32")

    @property
    def _group(self) -> Operand:
        return self._kernel.size("group") if self._num_groups > 1 else 0


@dataclass(frozen=True)
class CacheLayout:
    """A group's page holds its layers one after another. Sizes are in words."""

    page_words: tuple[int, ...]
    places: dict[int, tuple[int, int]]
    """For each attention layer: its group, and where in a page it starts."""
    state_words: int
    state_starts: dict[int, int]
    """Where in a slot each recurrent layer starts."""

    @classmethod
    def of(cls, spec: ModelSpec, head_words: Callable[[Attention], int]) -> "CacheLayout":
        """`head_words` gives what one key-value head of a layer takes in a page."""
        page_words, places = [], dict[int, tuple[int, int]]()
        for number, group in enumerate(spec.cache_groups):
            end = 0
            for layer, attention in group.layers:
                # Bidirectional attention takes a text in one step, so the next layer can reuse its room.
                start = end if any(each.causal for _, each in group.layers) else 0
                places[layer] = (
                    (number, start) if attention.kv_source is None else places[attention.kv_source]
                )
                end = max(end, start + attention.num_keys * head_words(attention))
            page_words.append(end)
        *starts, total = accumulate((mixer.state_size for _, mixer in spec.recurrent_layers), initial=0)
        layers = (layer for layer, _ in spec.recurrent_layers)
        return cls(tuple(page_words), places, total, dict(zip(layers, starts, strict=True)))


def head_in_page(k: Kernel, page: Value, head: Value, head_words: int) -> Pointer:
    """Where the kernel's layer keeps one key-value head in a page."""
    return k.view("pool", "i32") + (page * k.size("page_words") + (k.size("layer_start") + head * head_words))


def rope_tables(spec: ModelSpec) -> dict[tuple[Rope, int], int]:
    """Each distinct RoPE and its padded head size, with the words that the tables before it take in a row."""
    starts: dict[tuple[Rope, int], int] = {}
    for _, attention in spec.attentions:
        if attention.rope:
            starts.setdefault((attention.rope, attention.padded_head_dim), sum(size for _, size in starts))
    return starts
