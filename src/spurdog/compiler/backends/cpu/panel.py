"""One panel of weights times some rows. Every matmul is made of these."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

from spurdog.compiler.backends.common.blocks import STEPS, Block, e8m0
from spurdog.compiler.backends.common.plan import LINE
from spurdog.compiler.backends.common.segments import panel_weights
from spurdog.compiler.backends.cpu.records import SCALE, Records, dot_bits, dot_offset
from spurdog.compiler.mlir.kernel import Kernel, Pointer, Variable
from spurdog.compiler.mlir.values import Value, fma
from spurdog.core.layouts import Factor, Layout, PackedMatrix
from spurdog.core.parameters import GROUP

ROW_BLOCK = 64
"""The most rows that it takes."""
E4M3_SCALE = 256.0
_PREFETCH_WORDS, _STREAM_PREFETCH_WORDS = 1632, 256
"""How far ahead weights are fetched, when there is one stream and when there are several."""
_LINES_PER_TILE = 3

RecordOf = Callable[[Value, Value, int], Pointer]
"""From a group, a row, and a constant to add to that row."""


class Panels(NamedTuple):
    """Some panels of a matrix that are read side by side."""

    first: Value
    stride: Value
    streams: Value
    expert: Value | None

    def of(self, stream: Value) -> Value:
        return self.first + stream * self.stride


class _Unpacked(NamedTuple):
    """A block, with the functions that give a tile its weights and their factors."""

    block: Block
    weights: Callable[[int, int], Value]
    """From a step and a column."""
    factors: Callable[[int], tuple[Value | None, Value | None]]
    """From a part: its scale and its minimum."""


class PanelProduct:
    """Each block of weights is applied to all the rows before the next is read.

    So memory is read once, at an even pace, whatever the batch. Every output adds its groups in order,
    which makes it batch invariant.
    """

    def __init__(
        self,
        k: Kernel,
        records: Records,
        matrix: PackedMatrix,
        count: Value,
        record_of: RecordOf,
        weights: Pointer | None = None,
    ) -> None:
        self._weights = weights
        self._k, self._records, self._matrix, self._count = k, records, matrix, count
        self._record_of, self._lanes = record_of, records.ops.tuning.lanes

    def write(
        self,
        panels: Panels,
        sums: Pointer,
        jump: Value | None = None,
        prefetch: Callable[[Value, Value], None] | None = None,
    ) -> None:
        """`sums` gets [streams][rows][32]. `jump` is the words to the next panel, if there is a gap.

        `prefetch` is given each panel and group, to fetch what is needed next a little at a time.
        """
        k, matrix = self._k, self._matrix
        with k.loop(0, panels.streams * self._count) as row:
            (sums + row * GROUP).store(k.zeros("f32", GROUP))
        distance = k.lift(_STREAM_PREFETCH_WORDS).where(panels.streams > 1, _PREFETCH_WORDS)
        with k.loop(0, matrix.depth) as group, k.loop(0, panels.streams) as stream:
            number = panels.of(stream)
            if prefetch:
                prefetch(number, group)
            inputs = group + number // matrix.panels * matrix.depth if matrix.per_head else group
            for layout, panel in panel_weights(k, matrix, number, panels.expert, self._weights):
                block, words = Block(layout, panel, group), layout.panel_words(matrix.depth)
                ahead = block.offset + distance.min(words)
                if jump is not None:
                    ahead = ahead.where(ahead < words, ahead + jump - words)
                self._add_block(block, inputs, panel + ahead, sums + stream * (self._count * GROUP))

    def _add_block(self, block: Block, group: Value, ahead: Pointer, sums: Pointer) -> None:
        k, layout, height = self._k, block.layout, self._records.ops.tuning.rows_at_once
        tiles, span = (
            self._count // height,
            layout.panel_words(layout.superblock_blocks) // layout.superblock_blocks,
        )
        lazily = _Unpacked(block, partial(self._bytes, block), partial(block.scale_and_minimum, load_factors))
        # A burst of prefetches stalls on the few miss buffers, so each tile issues some.
        with k.when(tiles.equals(0)):
            for word in range(0, span, LINE):
                (ahead + word).prefetch()
        with k.when(tiles > 0):
            with k.loop(tiles * (_LINES_PER_TILE * LINE), span, LINE) as at:
                (ahead + at).prefetch()
            unpacked = self._unpack(lazily)
            with k.loop(0, tiles) as number:
                for line in range(_LINES_PER_TILE):
                    (ahead + number * (_LINES_PER_TILE * LINE) + line * LINE).prefetch()
                self._tile(unpacked, group, sums, number * height, height)
        with k.loop(tiles * height, self._count) as row:
            self._tile(lazily, group, sums, row, 1)

    def _unpack(self, lazily: _Unpacked) -> _Unpacked:
        """Does once what would otherwise be done for each tile."""
        layout = lazily.block.layout
        factors = [lazily.factors(part) for part in range(layout.parts)].__getitem__
        is_ready = layout.bits == 8 and not self._records.is_signed(layout)
        fits_registers = STEPS * GROUP // self._lanes <= self._records.ops.tuning.accumulators
        if layout.is_float or (is_ready and not fits_registers):
            return lazily._replace(factors=factors)
        weights = {at: lazily.weights(*at) for at in product(range(STEPS), range(0, GROUP, self._lanes))}
        return _Unpacked(lazily.block, lambda *at: weights[at], factors)

    def _tile(self, unpacked: _Unpacked, group: Value, sums: Pointer, first: Value, height: int) -> None:
        # Or LLVM would copy the whole block to the stack before the loop.
        self._k.compiler_barrier()
        rows, sums = [self._record_of(group, first, r) for r in range(height)], sums + first * GROUP
        # Every load comes before the first store, which might alias them for all that LLVM knows.
        tile = self._float_tile if unpacked.block.layout.is_float else self._integer_tile
        sums.store_all(tile(unpacked, rows, sums))

    def _integer_tile(self, unpacked: _Unpacked, rows: list[Pointer], sums: Pointer) -> list[Value]:
        layout, records, lanes = unpacked.block.layout, self._records, self._lanes
        ops, columns = records.ops_for(dot_bits(layout)), range(0, GROUP, lanes)
        places = [(r, c) for r in range(len(rows)) for c in range(len(columns))]
        results: dict[tuple[int, int], Value] = {}
        for part in range(layout.parts):
            terms = (records.offset_term(record, layout, part) for record in rows)
            starts = [(term.load() if term else self._k.zeros("i32")).splat(lanes) for term in terms]
            totals = {(r, c): starts[r] for r, c in places}
            for step in range(part * STEPS // layout.parts, (part + 1) * STEPS // layout.parts):
                inputs = [(record + step).load().splat(lanes) for record in rows]
                for c, column in enumerate(columns):
                    weights = unpacked.weights(step, column)
                    for r, given in enumerate(inputs):
                        totals[r, c] = ops.byte_dot(totals[r, c], weights, given)
            scale, minimum = unpacked.factors(part)
            assert scale
            scales, input_scales = (
                scale.split(lanes),
                [(record + SCALE).view("f32").load() for record in rows],
            )
            for r, c in places:
                before = results.get((r, c)) or (sums + (r * GROUP + columns[c])).load(lanes)
                results[r, c] = fma(
                    ops.byte_total(totals[r, c]).to("f32") * scales[c], input_scales[r], before
                )
            if minimum:
                minimums = (fma(scale, offset, minimum) if (offset := dot_offset(layout)) else minimum).split(
                    lanes
                )
                input_totals = [records.total(record).load() for record in rows]
                results = {(r, c): fma(minimums[c], input_totals[r], results[r, c]) for r, c in places}
        return [results[place] for place in places]

    def _bytes(self, block: Block, step: int, column: int) -> Value:
        """The weights as the dot product takes them."""
        layout, is_signed = block.layout, self._records.is_signed(block.layout)
        codes = block.codes(lambda words: (words + column).load(self._lanes), step)
        if layout.table:
            offset = 0 if is_signed else dot_offset(layout)
            return self._records.ops.lookup([as_i8(entry + offset) for entry in layout.table], codes)
        return codes ^ -0x7F7F7F80 if is_signed else codes

    def _float_tile(self, unpacked: _Unpacked, rows: list[Pointer], sums: Pointer) -> list[Value]:
        block = unpacked.block
        k, lanes, per_word = self._k, self._lanes, 32 // block.layout.bits
        totals = [[Variable(k.zeros("f32", lanes)) for _ in range(0, GROUP, lanes)] for _ in rows]
        # A loop, or LLVM would widen the whole block once and spill it.
        with k.loop(0, GROUP, 4) as start:
            for word in range(4 // per_word):
                packed = (block.values + start * (GROUP // per_word) + word * GROUP).load(GROUP).split(lanes)
                for n in range(per_word):
                    inputs = [(record.view("f32") + start + (per_word * word + n)).load() for record in rows]
                    for c, words in enumerate(packed):
                        weights = float_in(block.layout, words, n)
                        for row, given in zip(totals, inputs, strict=True):
                            row[c].value = fma(weights, given, row[c].value)
        flat: Sequence[Value] = [total.value for row in totals for total in row]
        if scale := unpacked.factors(0)[0]:
            scales = (scale * E4M3_SCALE).split(lanes) * len(rows)
            flat = [total * each for total, each in zip(flat, scales, strict=True)]
        return [(sums + n * lanes).load(lanes) + total for n, total in enumerate(flat)]


def float_in(layout: Layout, words: Value, n: int) -> Value:
    """The nth float of each word. An e4m3 is moved into an f16, which divides it by `E4M3_SCALE`."""
    if layout.bits == 16:
        return (words & -0x10000 if n else words << 16).bitcast("f32")
    halves = words.bitcast("i16").shuffle(range(n // 2, 2 * words.lanes, 2))
    return (halves << 8 - 8 * (n % 2) >> 1 & -0x4080).bitcast("f16").to("f32")


def load_factors(factor: Factor, row: Pointer) -> Value:
    return widened(factor, row.load(GROUP * factor.bytes // 4).bitcast(f"i{8 * factor.bytes}"))


def widened(factor: Factor, stored: Value) -> Value:
    """Factors as f32, from integers that have their bits."""
    if factor.type == "f16":
        return stored.bitcast("f16").to("f32")
    if factor.type == "f32":
        return stored.bitcast("f32")
    wide = stored.to("i32", unsigned=factor.type != "i8")
    if factor.type == "bf16":
        return (wide << 16).bitcast("f32")
    return e8m0(wide) if factor.type == "e8m0" else wide.to("f32")


def as_i8(byte: int) -> int:
    return (byte + 128) % 256 - 128
