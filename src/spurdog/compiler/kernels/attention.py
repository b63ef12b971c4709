"""Attention over the paged cache, in 16-bit integers, for a tile of queries at a time."""

import math
from collections.abc import Callable

from spurdog.compiler.kernels.memory import LINE, PAGE, Geometry, Slot, Step
from spurdog.compiler.kernels.numerics import LOG2_E, TINY, capped, exp2, nearest
from spurdog.compiler.kernels.teamwork import items
from spurdog.compiler.layouts import GROUP
from spurdog.compiler.mlir.kernel import Kernel, Pointer, Variable
from spurdog.compiler.mlir.values import Type, Value, fma, join

_CHUNK_PAGES = 8
_CHUNK = _CHUNK_PAGES * PAGE
_SOFTENED_AT_ONCE = 4  # Each query's softmax is one long chain, so several are interleaved.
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
        self._length = (self._table + -1).index() if geometry.shape.encoder else self._first_position + rows
        self._pages = self._length.ceil_div(PAGE)

        self._pages_at_once = -(-2 * self._ops.tuning.lanes // PAGE)
        """So that each load of a query meets two vectors of keys."""

        most = geometry.tile_rows * geometry.share
        # For each query, within the chunk: its scores, then its weights as i16 pairs and their scale.
        self._scores, self._weights = k.scratch("f32", most * _CHUNK), k.scratch("i32", most * _CHUNK // 2)
        self._weight_scale, self._decay = k.scratch("f32", most), k.scratch("f32", most)
        self._value_scales = k.scratch("f32", _CHUNK)
        # For each query, over the chunks so far.
        self._peak, self._total = k.scratch("f32", most), k.scratch("f32", most)
        self._mixed = k.scratch("f32", most * geometry.head_size)

    def write(self) -> None:
        k, geometry, tallest = self._k, self._geometry, self._ops.tuning.queries_at_once
        with k.loop(0, self._count) as query:
            (self._peak + query).store(k.constant(_LOWEST, Type("f32")))
            (self._total + query).store(k.zeros("f32"))
            (self._mixed + query * geometry.head_size).store(k.zeros("f32", geometry.head_size))

        first_seen = (self._first_position + 1 - k.size("window")).max(0) // PAGE
        with k.loop(first_seen - first_seen % _CHUNK_PAGES, self._pages, _CHUNK_PAGES) as chunk:
            first_page = chunk.max(first_seen)
            pages = self._pages.min(chunk + _CHUNK_PAGES) - first_page
            with k.loop(0, pages, self._pages_at_once) as page:
                self._score_pages(first_page, page)
            self._in_tiles(_SOFTENED_AT_ONCE, lambda query, height: self._soften(query, height, pages))
            self._in_tiles(tallest, lambda query, height: self._mix(query, height, first_page, pages))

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

    def _in_tiles(self, tallest: int, write: Callable[[Value, int], None]) -> None:
        """Covers the queries with the tallest tiles, then with tiles of one row's, then one by one."""
        done = self._k.lift(0)
        for height in sorted({tallest, min(self._geometry.share, tallest), 1}, reverse=True):
            end = self._count - (self._count - done) % height
            with self._k.loop(done, end, height) as query:
                write(query, height)
            done = end

    def _score_pages(self, first_page: Value, page: Value) -> None:
        k, geometry, count = self._k, self._geometry, self._pages_at_once
        # Past the end the last page stands in, and its scores are never read.
        slots = [self._slot((first_page + page + n).min(self._pages - 1)) for n in range(2 * count)]
        slots, upcoming = slots[:count], slots[count:]
        for slot in upcoming:  # Pages are scattered, so the CPU can't guess the next.
            with k.loop(0, PAGE * geometry.head_words, LINE) as word:
                (slot.keys + word).prefetch()
            slot.key_scales.prefetch()
            slot.value_scales.prefetch()
        positions = k.iota(count * PAGE) + ((first_page + page) * PAGE).to("i32")
        value_scales = join([slot.value_scales.load(PAGE) for slot in slots])
        (self._value_scales + page * PAGE).store(value_scales.where(positions < self._length.to("i32"), 0))
        key_scales = join([slot.key_scales.load(PAGE) for slot in slots])

        def score(first: Value, height: int) -> None:
            queries = [
                self._queries + first * geometry.query_words + q * geometry.query_words for q in range(height)
            ]
            for q, (query, dots) in enumerate(zip(queries, self._dots(queries, slots), strict=True)):
                scores = dots.to("f32") * key_scales * (query + geometry.head_words).view("f32").load()
                if cap := geometry.shape.attention_cap:
                    scores = capped(scores, cap * LOG2_E)
                seen = self._first_position + (first + q) // geometry.share + 1
                if geometry.shape.encoder:
                    seen = self._length
                elif any(geometry.shape.windows):
                    scores = scores.where(positions >= (seen - k.size("window")).to("i32"), -math.inf)
                at = self._scores + first * _CHUNK + page * PAGE + q * _CHUNK
                at.store(scores.where(positions < seen.to("i32"), -math.inf))

        self._in_tiles(self._ops.tuning.queries_at_once * count, score)

    def _dots(self, queries: list[Pointer], slots: list[Slot]) -> list[Value]:
        """Each query with every key of the slots."""
        k, lanes = self._k, self._ops.tuning.lanes
        totals = [
            [Variable(k.zeros("i32", lanes)) for _ in range(0, len(slots) * PAGE, lanes)] for _ in queries
        ]
        with k.loop(0, self._geometry.head_words, 4) as start:
            for offset in range(4):
                keys = []
                for slot in slots:
                    keys += (slot.keys + start * PAGE + offset * PAGE).load(PAGE).split(lanes)
                    if len(queries) <= self._geometry.share:  # Decoding, which waits on memory.
                        (slot.values + start * PAGE + offset * PAGE).prefetch()
                for query, row in zip(queries, totals, strict=True):
                    pair = (query + start + offset).load().splat(lanes)
                    for total, key in zip(row, keys, strict=True):
                        total.value = self._ops.word_dot(total.value, key, pair)
        return [join([total.value for total in row]) for row in totals]

    def _soften(self, first: Value, height: int, pages: Value) -> None:
        """Turns queries' scores into integer weights, with the values' scales folded in."""
        k, end, tile = self._k, pages * PAGE, range(height)
        scores = [self._scores + first * _CHUNK + q * _CHUNK for q in tile]
        earlier = [(self._peak + first + q).load() for q in tile]
        highest = [Variable(peak.splat(PAGE)) for peak in earlier]
        with k.loop(0, end, PAGE) as at:
            for q in tile:
                highest[q].value = highest[q].value.max((scores[q] + at).load(PAGE))
        peaks = [lanes.value.highest() for lanes in highest]
        totals, scaled_totals = ([Variable(k.zeros("f32", PAGE)) for _ in tile] for _ in range(2))
        with k.loop(0, end, PAGE) as at:
            for q in tile:
                weights = exp2((scores[q] + at).load(PAGE) - peaks[q])
                scaled = weights * (self._value_scales + at).load(PAGE)
                (scores[q] + at).store(scaled)
                totals[q].value += weights
                scaled_totals[q].value += scaled
        # Weights that add up to 2**15 can't overflow 32 bits, whatever the values.
        scales = [total.value.sum().max(TINY) * (1 / 32_760) for total in scaled_totals]
        inverses = [1 / scale for scale in scales]
        with k.loop(0, pages) as page:
            for q in tile:
                pairs = nearest((scores[q] + page * PAGE).load(PAGE), inverses[q]).to("i16").bitcast("i32")
                (self._weights + first * (_CHUNK // 2) + page * (PAGE // 2) + q * _CHUNK // 2).store(pairs)
        for q in tile:
            decay, total = exp2((earlier[q] - peaks[q]).splat(4)).lane(0), self._total + first + q
            total.store(total.load() * decay + totals[q].value.sum())
            for place, value in (
                (self._peak, peaks[q]),
                (self._decay, decay),
                (self._weight_scale, scales[q]),
            ):
                (place + first + q).store(value)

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
