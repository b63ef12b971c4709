"""Paged attention, in 16-bit integers, for a tile of queries at a time."""

import math
from collections.abc import Callable

from spurdog.compiler.backends.common.numerics import LOG2_E, TINY, exp2, hadamard, nearest, softcap
from spurdog.compiler.backends.common.plan import PAGE
from spurdog.compiler.backends.common.workspace import Activations
from spurdog.compiler.backends.cpu.prefetcher import PagePrefetcher
from spurdog.compiler.backends.cpu.softmaxes import Softmaxes
from spurdog.compiler.backends.cpu.work_stealing import (
    COUNTER_WORDS,
    ITEMS_PER_WORKER,
    last_to_finish,
    split_counter,
    work_items,
)
from spurdog.compiler.backends.cpu.workspace import CachedHead, Heads, Step, Workspace, load_pairs
from spurdog.compiler.mlir.kernel import Kernel, Pointer, Variable
from spurdog.compiler.mlir.values import Type, Value, fma, join
from spurdog.core.bundle import Extra
from spurdog.core.parameters import GROUP
from spurdog.core.spec import Attention

_SEGMENT_PAGES = 8
_SEGMENT = _SEGMENT_PAGES * PAGE
_SOFTMAXES_AT_ONCE = 4  # Each query's softmax is one long dependency chain, so several are interleaved.


def paged_attention(workspace: Workspace, attention: Attention, target: Activations) -> Kernel:
    """A work item is one key-value head for the rows of one tile, or some splits of that.

    The tiles come costliest first, and as many are split as the workers need.
    """
    k, heads = Kernel("attention"), workspace.heads(attention)
    kv_heads, splits = heads.num_kv_heads, heads.splits
    wanted = (k.size("workers") * ITEMS_PER_WORKER).ceil_div(kv_heads).min(heads.split_tiles)
    shared = k.size("tiles").min(wanted) * kv_heads
    parts = k.size("workers").min(splits)
    with work_items(k, k.size("tiles") * kv_heads + shared * (parts - 1), in_order=True) as item:
        is_split = item < shared * parts
        whole = (item // parts).where(is_split, item - shared * (parts - 1))
        tile = _Tile(k, workspace, attention, whole)
        tile.write(target, (item % parts).where(is_split, 0), parts.where(is_split, 1))
    return k


class _Tile:
    """An online softmax over segments that are fixed by position. Segment n belongs to split n % splits.

    Each split starts afresh, and they are merged in order, by one worker or by several. The dot products are
    exact, and a position that a query can't see adds exactly zero. That makes it batch invariant: a query's
    result depends neither on its tile nor on what unused slots hold.
    """

    def __init__(self, k: Kernel, workspace: Workspace, attention: Attention, item: Value) -> None:
        heads = self._heads = workspace.heads(attention)
        tile, head = item // heads.num_kv_heads, item % heads.num_kv_heads
        self._k, self._attention, self._ops, self._head = k, attention, workspace.ops, head
        self._item, self._split_words = item, workspace.split_words(heads)
        # Full layers get the window's mask too, so that one kernel serves both kinds.
        self._has_windows = any(each.sliding_window for _, each in workspace.spec.attentions)
        self._step, self._splits = Step(k, workspace), heads.splits
        self._first_row, rows, self._table = self._step.tile(tile)
        self._queries, self._count = (
            self._step.query(heads, self._first_row, head),
            rows * heads.queries_per_kv,
        )
        self._first_position = self._step.position(self._first_row)
        self._length = self._first_position + rows
        if attention.image_blocks:
            self._length = self._step.extra(self._first_row + rows - 1, Extra.VISIBLE_END)
        elif not attention.causal:
            self._length = (self._table + -1).index().min(self._length - 1 + k.size("window"))
        self._pages = self._length.ceil_div(PAGE)
        self._first_seen = (self._first_position + 1 - k.size("window")).max(0) // PAGE

        self._pages_at_once = -(-2 * self._ops.tuning.lanes // PAGE)
        """So that each load of a query serves two vectors of keys."""

        # Each vector of a page's values makes a step, and its keys make as many.
        steps = 2 * _SEGMENT_PAGES * heads.size // self._ops.tuning.lanes
        self._prefetcher = PagePrefetcher(k, _SEGMENT_PAGES, heads.page_words, steps)

        most = workspace.tile_rows * heads.queries_per_kv
        # For each query, within the segment: its scores, then its weights as i16 pairs and their scale.
        self._scores = k.scratch("f32", most * _SEGMENT)
        self._weights = k.scratch("i32", most * _SEGMENT // 2)
        self._weight_scale, self._decay = k.scratch("f32", most), k.scratch("f32", most)
        self._value_scales = k.scratch("f32", _SEGMENT)
        self._running, self._merged = (Softmaxes.on_stack(k, most, heads.size) for _ in range(2))
        self._gates = workspace.output_gate(attention) if attention.output_gate else None
        self._transposed = k.scratch("i32", _SEGMENT * heads.words) if attention.latent_dim else None

    def write(self, target: Activations, part: Value, parts: Value) -> None:
        """The splits are dealt out to `parts` work items, and the last of those to finish merges them."""
        k, splits, count, is_split = self._k, self._splits, self._count, parts > 1
        self._merged.clear(count)
        if self._attention.sinks:
            with k.loop(0, count) as query:
                sink = (k.view("sinks", "f32") + self._head_of(query)).load()
                self._merged.peak(query).store(sink * LOG2_E)
                self._merged.total(query).store(k.constant(1, Type("f32")))

        is_fetched = Variable(k.zeros("i32"))
        with k.loop(part, splits, parts) as split:
            start = self._start_of(split)
            with k.when(start < self._pages):
                self._running.clear(count)
                following = self._start_of(split + parts).where(split + parts < splits, self._pages)
                with k.loop(start, self._pages, splits * _SEGMENT_PAGES) as page:
                    with k.when(is_fetched.value.equals(0)):
                        self._prefetch(page)
                    self._prefetcher.finish()
                    further = page + splits * _SEGMENT_PAGES
                    upcoming = further.where(further < self._pages, following)
                    self._prefetch(upcoming)
                    is_fetched.value = (upcoming < self._pages).to("i32", unsigned=True)
                    self._add_segment(page)
                with k.when(is_split):
                    self._shared(split).copy(self._running, count)
                with k.when(~is_split):
                    self._merged.merge(self._running, count)

        is_whole = Variable((~is_split).to("i32", unsigned=True))
        with k.when(is_split), last_to_finish(k, split_counter(k, self._item), parts):
            is_whole.value = k.constant(1, Type("i32"))
            with k.loop(0, splits) as split, k.when(self._start_of(split) < self._pages):
                self._merged.merge(self._shared(split), count)
        with k.when(is_whole.value > 0):
            self._store(target)

    def _start_of(self, split: Value) -> Value:
        """The first page of its first segment that the tile can see."""
        first = self._first_seen // _SEGMENT_PAGES
        return (first + (split + self._splits - first % self._splits) % self._splits) * _SEGMENT_PAGES

    def _shared(self, split: Value) -> Softmaxes:
        """Where a split waits to be merged."""
        start = self._k.view("work", "f32") + COUNTER_WORDS
        return Softmaxes(start + (self._item * self._splits + split) * self._split_words, self._heads.size)

    def _prefetch(self, start: Value) -> None:
        """Starts on the segment at that page, if there is one."""
        self._prefetcher.start(
            lambda n: self._cached((start + n).max(self._first_seen).min(self._pages - 1)).start,
            start < self._pages,
        )

    def _add_segment(self, start: Value) -> None:
        k, heads, first_page = self._k, self._heads, start.max(self._first_seen)
        pages = self._pages.min(start + _SEGMENT_PAGES) - first_page
        with k.loop(0, pages, self._pages_at_once) as page:
            self._score_pages(first_page, page, pages)
        self._in_tiles(_SOFTMAXES_AT_ONCE, lambda query, height: self._softmax(query, height, pages))
        if self._transposed:
            with k.loop(0, pages) as page:
                values = self._transposed + page * (PAGE * heads.words)
                _keys_as_values(k, heads, self._cached(first_page + page).keys, values)
        self._in_tiles(
            self._ops.tuning.queries_at_once,
            lambda query, height: self._accumulate_values(query, height, first_page, pages),
        )

    def _store(self, target: Activations) -> None:
        k, heads, attention = self._k, self._heads, self._attention
        count = (attention.latent_dim or heads.size) // GROUP
        with k.loop(0, self._count) as query, k.loop(0, count) as part:
            row, head, source = self._first_row + query // heads.queries_per_kv, self._head_of(query), part
            if attention.latent_dim:
                source = part + (part // (count // 2) + 1) * ((heads.groups - count) // 2)
            output = (self._merged.output(query) + source * GROUP).load(GROUP)
            normalized = output * (1 / self._merged.total(query).load())
            if heads.rotated:
                normalized = hadamard(normalized) * GROUP**-0.5
            if self._gates and attention.output_gate == "head":
                normalized *= (self._step.row(self._gates, row) + head).load()
            elif self._gates:
                normalized *= (self._step.row(self._gates, row) + head * heads.size + part * GROUP).load(
                    GROUP
                )
            self._step.store_input(target, row, head * count + part, normalized)

    def _head_of(self, query: Value) -> Value:
        return self._head * self._heads.queries_per_kv + query % self._heads.queries_per_kv

    def _cached(self, page: Value) -> CachedHead:
        return CachedHead(self._k, self._heads, (self._table + page).index(), self._head)

    def _in_tiles(self, max_height: int, write: Callable[[Value, int], None]) -> None:
        """Covers the queries with the tallest tiles, then with tiles of one row's, then one by one."""
        done = self._k.lift(0)
        for height in sorted({max_height, min(self._heads.queries_per_kv, max_height), 1}, reverse=True):
            end = self._count - (self._count - done) % height
            with self._k.loop(done, end, height) as query:
                write(query, height)
            done = end

    def _score_pages(self, first_page: Value, page: Value, pages: Value) -> None:
        k, heads, count = self._k, self._heads, self._pages_at_once
        # Past the end the last page stands in, and its scores are never read.
        cached = [self._cached(first_page + (page + n).min(pages - 1)) for n in range(count)]
        positions = k.iota(count * PAGE) + ((first_page + page) * PAGE).to("i32")
        value_scales = join([each.value_scales.load(PAGE) for each in cached])
        (self._value_scales + page * PAGE).store(value_scales.where(positions < self._length.to("i32"), 0))
        key_scales = join([each.key_scales.load(PAGE) for each in cached])

        def score(first: Value, height: int) -> None:
            queries = [
                self._queries + first * heads.query_words + q * heads.query_words for q in range(height)
            ]
            for q, (query, dots) in enumerate(zip(queries, self._dots(queries, cached), strict=True)):
                scores = dots.to("f32") * key_scales * (query + heads.words).view("f32").load()
                if cap := self._attention.softcap:
                    scores = softcap(scores, cap * LOG2_E)
                seen = self._first_position + (first + q) // heads.queries_per_kv + 1
                if bias := self._attention.relative_bias:
                    table = k.view("relative_bias", "f32") + self._head_of(first + q) * bias.axis.padded
                    distances = (first_page + page) * PAGE + (bias.axis.reach + 1) - seen
                    scores = fma((table + distances).load(count * PAGE), LOG2_E, scores)
                if self._has_windows:
                    scores = scores.where(positions >= (seen - k.size("window")).to("i32"), -math.inf)
                if self._attention.image_blocks:
                    row = self._first_row + (first + q) // heads.queries_per_kv
                    seen = self._step.extra(row, Extra.VISIBLE_END)
                elif not self._attention.causal:
                    seen = self._length.min(seen - 1 + k.size("window"))
                at = self._scores + first * _SEGMENT + page * PAGE + q * _SEGMENT
                at.store(scores.where(positions < seen.to("i32"), -math.inf))

        self._in_tiles(self._ops.tuning.queries_at_once * count, score)

    def _dots(self, queries: list[Pointer], cached: list[CachedHead]) -> list[Value]:
        """Each query with every key of those pages."""
        k, lanes = self._k, self._ops.tuning.lanes
        totals = [
            [Variable(k.zeros("i32", lanes)) for _ in range(0, len(cached) * PAGE, lanes)] for _ in queries
        ]
        with k.loop(0, self._heads.words, 4) as start:
            self._prefetcher.step()
            for offset in range(4):
                keys = []
                for each in cached:
                    keys += load_pairs(each.keys + start * PAGE + offset * PAGE, PAGE).split(lanes)
                for query, row in zip(queries, totals, strict=True):
                    pair = (query + start + offset).load().splat(lanes)
                    for total, key in zip(row, keys, strict=True):
                        total.value = self._ops.word_dot(total.value, key, pair)
        return [join([total.value for total in row]) for row in totals]

    def _softmax(self, first: Value, height: int, pages: Value) -> None:
        """Turns queries' scores into integer weights, with the values' scales folded in."""
        k, end, tile = self._k, pages * PAGE, range(height)
        scores = [self._scores + first * _SEGMENT + q * _SEGMENT for q in tile]
        earlier = [self._running.peak(first + q).load() for q in tile]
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
                (self._weights + first * (_SEGMENT // 2) + page * (PAGE // 2) + q * _SEGMENT // 2).store(
                    pairs
                )
        for q in tile:
            decay, total = exp2((earlier[q] - peaks[q]).splat(4)).lane(0), self._running.total(first + q)
            total.store(total.load() * decay + totals[q].value.sum())
            self._running.peak(first + q).store(peaks[q])
            (self._decay + first + q).store(decay)
            (self._weight_scale + first + q).store(scales[q])

    def _accumulate_values(self, first: Value, height: int, first_page: Value, pages: Value) -> None:
        k, size, lanes = self._k, self._heads.size, self._ops.tuning.lanes
        fitting = max(1, self._ops.tuning.accumulators // height)
        vectors = max(count for count in range(1, fitting + 1) if size % (count * lanes) == 0)
        with k.loop(0, size, vectors * lanes) as dimension:
            totals = [[Variable(k.zeros("i32", lanes)) for _ in range(vectors)] for _ in range(height)]
            with k.loop(0, pages) as page:
                start = self._cached(first_page + page).values + dimension
                if self._transposed:
                    start = self._transposed + page * (PAGE * self._heads.words) + dimension
                weights = self._weights + first * (_SEGMENT // 2) + page * (PAGE // 2)
                for pair in range(PAGE // 2):
                    values = [load_pairs(start + (pair * size + v * lanes), lanes) for v in range(vectors)]
                    if (pair + 1) * vectors * 2 // PAGE > pair * vectors * 2 // PAGE:
                        self._prefetcher.step()
                    for q, row in enumerate(totals):
                        weight = (weights + (q * _SEGMENT // 2 + pair)).load().splat(lanes)
                        for total, value in zip(row, values, strict=True):
                            total.value = self._ops.word_dot(total.value, value, weight)
            for q, row in enumerate(totals):
                decay, scale = ((place + first + q).load() for place in (self._decay, self._weight_scale))
                for v, total in enumerate(row):
                    at = self._running.output(first + q) + dimension + v * lanes
                    at.store(fma(total.value.to("f32"), scale, at.load(lanes) * decay))


def _keys_as_values(k: Kernel, heads: Heads, keys: Pointer, values: Pointer) -> None:
    """Transposes a page of keys into the order that values have."""

    def interleaved(a: Value, b: Value) -> list[Value]:
        count = a.lanes
        return [
            a.shuffle((start + n // 2 + n % 2 * count for n in range(count)), b) for start in (0, count // 2)
        ]

    with k.loop(0, heads.words, PAGE) as word:
        rows = [load_pairs(keys + word * PAGE + n * PAGE, PAGE) for n in range(PAGE)]
        for _ in range(4):  # Four perfect shuffles transpose 16 by 16.
            rows = [row for pair in zip(rows[:8], rows[8:], strict=True) for row in interleaved(*pair)]
        for pair in range(PAGE // 2):
            halves = interleaved(rows[2 * pair].bitcast("i16"), rows[2 * pair + 1].bitcast("i16"))
            (values + word * 2 + pair * heads.size).store_all([half.bitcast("i32") for half in halves])
