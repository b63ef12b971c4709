"""Causal attention over the paged cache, in 16-bit integers, for a tile of queries at a time."""

import math
from collections.abc import Callable

from spurdog.compiler.kernels.memory import LINE, PAGE, Geometry, Slot, Step
from spurdog.compiler.kernels.numerics import LOG2_E, TINY, capped, exp2, nearest
from spurdog.compiler.kernels.teamwork import items
from spurdog.compiler.layouts import GROUP
from spurdog.compiler.mlir.kernel import Kernel, Variable
from spurdog.compiler.mlir.values import Type, Value, fma, join

_CHUNK_PAGES = 8
_CHUNK = _CHUNK_PAGES * PAGE
_LOWEST = -1e30


def attention(geometry: Geometry) -> Kernel:
    """An item is one key-value head for the rows of one tile."""
    k = Kernel(
        "attention", ["work", "plan", "pool"], ["rows", "outputs", "tiles", "workers", "layer", "window"]
    )
    heads = geometry.shape.kv_heads
    with items(k, k.size("tiles") * heads, in_order=True) as item:
        _Attention(k, geometry, item % heads, item // heads).write()
    return k


class _Attention:
    """An online softmax over chunks that are fixed by position.

    The dot products are exact, and a position that a query can't see adds exactly zero. So a
    query's bits don't depend on the tile that it falls in, or on what unused slots hold.
    """

    def __init__(self, k: Kernel, geometry: Geometry, head: Value, tile: Value) -> None:
        self._k, self._geometry, self._ops, self._head = k, geometry, geometry.ops, head
        self._step = Step(k, geometry)
        self._first_row, rows, self._table = self._step.tile(tile)
        self._queries, self._count = self._step.query(self._first_row, self._head), rows * geometry.share
        self._first_position = self._step.position(self._first_row)
        self._length = self._first_position + rows
        self._pages = self._length.ceil_div(PAGE)

        most = geometry.tile_rows * geometry.share
        # For each query, within the chunk: its scores, then its weights as i16 pairs and their scale.
        self._scores, self._weights = k.scratch("f32", most * _CHUNK), k.scratch("i32", most * _CHUNK // 2)
        self._weight_scale, self._decay = k.scratch("f32", most), k.scratch("f32", most)
        self._value_scales = k.scratch("f32", _CHUNK)
        # For each query, over the chunks so far.
        self._peak, self._total = k.scratch("f32", most), k.scratch("f32", most)
        self._mixed = k.scratch("f32", most * geometry.head_size)

    def write(self) -> None:
        k, geometry = self._k, self._geometry
        with k.loop(0, self._count) as query:
            (self._peak + query).store(k.constant(_LOWEST, Type("f32")))
            (self._total + query).store(k.zeros("f32"))
            (self._mixed + query * geometry.head_size).store(k.zeros("f32", geometry.head_size))

        first_seen = (self._first_position + 1 - k.size("window")).max(0) // PAGE
        with k.loop(first_seen - first_seen % _CHUNK_PAGES, self._pages, _CHUNK_PAGES) as chunk:
            first_page = chunk.max(first_seen)
            pages = self._pages.min(chunk + _CHUNK_PAGES) - first_page
            with k.loop(0, pages) as page:
                self._score_page(first_page, page)
            with k.loop(0, self._count) as query:
                self._soften(query, pages)
            self._in_tiles(lambda query, height: self._mix(query, height, first_page, pages))

        with k.loop(0, self._count) as query, k.loop(0, geometry.head_groups) as part:
            row, head = (
                self._first_row + query // geometry.share,
                self._head * geometry.share + query % geometry.share,
            )
            mixed = (self._mixed + query * geometry.head_size + part * GROUP).load(GROUP)
            record = self._step.record("inner", row, head * geometry.head_groups + part)
            self._step.encode(record, mixed * (1 / (self._total + query).load()))

    def _slot(self, page: Value) -> Slot:
        return Slot(self._k, self._geometry, (self._table + page).index(), self._head)

    def _in_tiles(self, write: Callable[[Value, int], None]) -> None:
        """Covers the queries with the tallest tiles, then with tiles of one row's, then one by one."""
        tallest = self._ops.tuning.queries_at_once
        done = self._k.lift(0)
        for height in sorted({tallest, min(self._geometry.share, tallest), 1}, reverse=True):
            end = self._count - (self._count - done) % height
            with self._k.loop(done, end, height) as query:
                write(query, height)
            done = end

    def _score_page(self, first_page: Value, page: Value) -> None:
        k, geometry, lanes = self._k, self._geometry, self._ops.tuning.lanes
        slot = self._slot(first_page + page)
        # Pages are scattered, so the CPU can't guess the next one.
        upcoming = self._slot((first_page + page + 1).min(self._pages - 1))
        with k.loop(0, PAGE * geometry.head_words, LINE) as word:
            (upcoming.keys + word).prefetch()
        for scales in (upcoming.key_scales, upcoming.value_scales):
            scales.prefetch()
        positions = k.iota(PAGE) + ((first_page + page) * PAGE).to("i32")
        value_scales = slot.value_scales.load(PAGE).where(positions < self._length.to("i32"), 0)
        (self._value_scales + page * PAGE).store(value_scales)

        def score(first: Value, height: int) -> None:
            queries = [self._queries + (first + q) * geometry.query_words for q in range(height)]
            totals = [[Variable(k.zeros("i32", lanes)) for _ in range(0, PAGE, lanes)] for _ in queries]
            with k.loop(0, geometry.head_words, 4) as start:
                for offset in range(4):
                    if height <= geometry.share:  # Decoding, which waits on memory.
                        (slot.values + start * PAGE + offset * PAGE).prefetch()
                    keys = (slot.keys + start * PAGE + offset * PAGE).load(PAGE).split(lanes)
                    for query, row in zip(queries, totals, strict=True):
                        pair = (query + start + offset).load().splat(lanes)
                        for total, key in zip(row, keys, strict=True):
                            total.value = self._ops.word_dot(total.value, key, pair)
            for q, (query, row) in enumerate(zip(queries, totals, strict=True)):
                dots = join([total.value for total in row]).to("f32")
                scores = dots * slot.key_scales.load(PAGE) * (query + geometry.head_words).view("f32").load()
                if cap := geometry.shape.attention_cap:
                    scores = capped(scores, cap * LOG2_E)
                seen = self._first_position + (first + q) // geometry.share + 1
                if any(geometry.shape.windows):
                    scores = scores.where(positions >= (seen - k.size("window")).to("i32"), -math.inf)
                at = self._scores + (first + q) * _CHUNK + page * PAGE
                at.store(scores.where(positions < seen.to("i32"), -math.inf))

        self._in_tiles(score)

    def _soften(self, query: Value, pages: Value) -> None:
        """Turns a query's scores into integer weights, with the values' scales folded in."""
        k, scores, end = self._k, self._scores + query * _CHUNK, pages * PAGE
        earlier = (self._peak + query).load()
        peaks = Variable(earlier.splat(PAGE))
        with k.loop(0, end, PAGE) as at:
            peaks.value = peaks.value.max((scores + at).load(PAGE))
        peak = peaks.value.highest()
        total, scaled_total = Variable(k.zeros("f32", PAGE)), Variable(k.zeros("f32", PAGE))
        with k.loop(0, end, PAGE) as at:
            weights = exp2((scores + at).load(PAGE) - peak)
            scaled = weights * (self._value_scales + at).load(PAGE)
            (scores + at).store(scaled)
            total.value += weights
            scaled_total.value += scaled
        # Weights that add up to 2**15 can't overflow 32 bits, whatever the values.
        scale = scaled_total.value.sum().max(TINY) * (1 / 32_760)
        inverse = 1 / scale
        with k.loop(0, pages) as page:
            pairs = nearest((scores + page * PAGE).load(PAGE), inverse).to("i16").bitcast("i32")
            (self._weights + query * (_CHUNK // 2) + page * (PAGE // 2)).store(pairs)
        decay = exp2((earlier - peak).splat(4)).lane(0)
        (self._total + query).store((self._total + query).load() * decay + total.value.sum())
        for place, value in ((self._peak, peak), (self._decay, decay), (self._weight_scale, scale)):
            (place + query).store(value)

    def _mix(self, first: Value, height: int, first_page: Value, pages: Value) -> None:
        k, size, lanes = self._k, self._geometry.head_size, self._ops.tuning.lanes
        fitting = max(1, self._ops.tuning.accumulators // height)
        vectors = max(count for count in range(1, fitting + 1) if size % (count * lanes) == 0)
        with k.loop(0, size, vectors * lanes) as dimension:
            totals = [[Variable(k.zeros("i32", lanes)) for _ in range(vectors)] for _ in range(height)]
            with k.loop(0, pages) as page:
                start = self._slot(first_page + page).values + dimension
                weights = self._weights + first * (_CHUNK // 2) + page * (PAGE // 2)
                for pair in range(PAGE // 2):
                    values = [(start + (pair * size + v * lanes)).load(lanes) for v in range(vectors)]
                    for q, row in enumerate(totals):
                        weight = (weights + (q * _CHUNK // 2 + pair)).load().splat(lanes)
                        for total, value in zip(row, values, strict=True):
                            total.value = self._ops.word_dot(total.value, value, weight)
            for q, row in enumerate(totals):
                decay, scale = ((place + first + q).load() for place in (self._decay, self._weight_scale))
                for v, total in enumerate(row):
                    at = self._mixed + (first + q) * size + dimension + v * lanes
                    at.store(fma(total.value.to("f32"), scale, at.load(lanes) * decay))
