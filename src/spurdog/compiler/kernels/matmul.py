"""The int8 matrix product under every linear layer."""

from collections.abc import Iterator
from contextlib import contextmanager

from spurdog.compiler.kernels.memory import FIRST_TOTAL, LINE, RECORD, SCALE, SQUARES, Geometry, Step
from spurdog.compiler.layouts import BLOCK_BYTES, BLOCK_VALUES, GROUP, Matrix
from spurdog.compiler.mlir.kernel import Kernel, Pointer, Variable
from spurdog.compiler.mlir.values import Value, fma

ROW_BLOCK = 64
"""The most rows in one workgroup."""
BLOCK_WORDS = BLOCK_BYTES // 4
_BLOCK_LINES = BLOCK_WORDS // LINE
_PREFETCH_BLOCKS = 3


class Product:
    """A workgroup's share of activations times weights: part `x` of the strips, part `y` of the rows.

    A strip is the panels that an epilogue needs together. Each block of weights meets all the rows
    before the next is read, so memory is read once, at an even pace, whatever the batch. Every
    output adds its groups in order, so its bits don't depend on the batch or on the split.
    """

    def __init__(
        self, k: Kernel, geometry: Geometry, matrix: Matrix, source: str, count: Value, *, normed: bool
    ) -> None:
        self._k, self._geometry, self._matrix, self._source = k, geometry, matrix, source
        self.step = Step(k, geometry)
        self._first = k.y * k.size("block")
        self._count = (count - self._first).min(k.size("block"))
        self._factors = self._norm_factors() if normed else None

    def _norm_factors(self) -> Pointer:
        k, shape = self._k, self._geometry.shape
        factors = k.scratch("f32", ROW_BLOCK)
        with k.loop(0, self._count) as row:
            total = Variable(k.zeros("f32"))
            with k.loop(0, self._matrix.depth) as group:
                record = self.step.record(self._source, self._first + row, group)
                total.value += (record + SQUARES).view("f32").load()
            (factors + row).store(1 / (total.value / shape.width + shape.norm_eps).math("sqrt"))
        return factors

    @contextmanager
    def strips(self, panels: int) -> Iterator[Value]:
        """Loops over this workgroup's strips. Within the loop, `rows` gives the strip's results."""
        k, total = self._k, self._matrix.panels // panels
        self._panels, self._sums = panels, k.scratch("f32", panels * ROW_BLOCK * GROUP)
        first, last = ((k.x + end) * total // k.size("splits") for end in (0, 1))
        with k.when(self._count > 0), k.loop(first, last) as self._strip:
            with k.loop(0, panels) as panel:
                self._multiply(self._strip * panels + panel, self._sums + panel * (ROW_BLOCK * GROUP))
            yield self._strip

    @contextmanager
    def rows(self) -> Iterator[tuple[Value, list[Value]]]:
        """Loops over the rows, giving each one's number and its outputs for each panel of the strip."""
        with self._k.loop(0, self._count) as row:
            outputs = [(self._sums + (row + p * ROW_BLOCK) * GROUP).load(GROUP) for p in range(self._panels)]
            if self._factors:
                factor = (self._factors + row).load()
                outputs = [values * factor for values in outputs]
            if self._matrix.biased:
                bias = self._k.view("bias", "f32") + self._strip * (self._panels * GROUP)
                outputs = [values + (bias + p * GROUP).load(GROUP) for p, values in enumerate(outputs)]
            yield self._first + row, outputs

    def _multiply(self, panel: Value, sums: Pointer) -> None:
        k, depth, height = self._k, self._matrix.depth, self._geometry.ops.tuning.rows_at_once
        with k.loop(0, self._count) as row:
            (sums + row * GROUP).store(k.zeros("f32", GROUP))
        tiled = self._count - self._count % height
        # A burst of prefetches would stall on the few miss buffers, so each tile issues its share.
        share = k.lift(_BLOCK_LINES).ceil_div((self._count // height).max(1))
        with k.loop(0, depth) as group:
            block = k.view("weights", "i32") + (panel * depth + group) * BLOCK_WORDS
            ahead = block + _PREFETCH_BLOCKS * BLOCK_WORDS
            records = self.step.record(self._source, self._first, group)
            scales = (block + BLOCK_VALUES // 4).load(GROUP // 2).bitcast("f16").to("f32")
            with k.when(tiled.equals(0)):
                for line in range(_BLOCK_LINES):
                    (ahead + line * LINE).prefetch()
            with k.loop(0, tiled, height) as row:
                done = row // height * share
                with k.loop(done, (done + share).min(_BLOCK_LINES)) as number:
                    (ahead + number * LINE).prefetch()
                self._tile(block, scales, records + row * RECORD, sums + row * GROUP, height)
            with k.loop(tiled, self._count) as row:
                self._tile(block, scales, records + row * RECORD, sums + row * GROUP, 1)

    def _tile(self, block: Pointer, scales: Value, records: Pointer, sums: Pointer, height: int) -> None:
        ops = self._geometry.ops
        lanes = ops.tuning.lanes
        columns, rows = range(0, GROUP, lanes), [records + r * RECORD for r in range(height)]
        totals = [[(record + FIRST_TOTAL).load().splat(lanes)] * len(columns) for record in rows]
        for step in range(GROUP // 4):
            inputs = [(record + step).load().splat(lanes) for record in rows]
            for c, column in enumerate(columns):
                weights = (block + (step * GROUP + column)).load(lanes)
                for r in range(height):
                    totals[r][c] = ops.byte_dot(totals[r][c], weights, inputs[r])
        for r, record in enumerate(rows):
            scale = (record + SCALE).view("f32").load()
            for column, total, weight_scale in zip(columns, totals[r], scales.split(lanes), strict=True):
                at = sums + (r * GROUP + column)
                at.store(fma(ops.byte_total(total).to("f32") * weight_scale, scale, at.load(lanes)))
