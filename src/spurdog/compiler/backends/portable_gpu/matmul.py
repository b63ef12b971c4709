"""The matmul under every linear layer."""

from collections.abc import Callable

from spurdog.compiler.backends.common.blocks import Block
from spurdog.compiler.backends.common.segments import panel_weights
from spurdog.compiler.backends.common.workspace import Activations, Floats
from spurdog.compiler.backends.portable_gpu.lora import expand
from spurdog.compiler.backends.portable_gpu.unpacking import column_weights
from spurdog.compiler.backends.portable_gpu.workspace import Step, Workspace
from spurdog.compiler.mlir.gpu import THREADS, GpuKernel
from spurdog.compiler.mlir.kernel import Pointer
from spurdog.compiler.mlir.values import Value, fma
from spurdog.core.layouts import PackedMatrix
from spurdog.core.parameters import GROUP

ROW_TILE = 16
"""Rows that share each load of a weight."""
_SLICES = THREADS // GROUP


def linear(
    workspace: Workspace, name: str, matrix: PackedMatrix, x: Activations, y: Floats, low_rank: Floats | None
) -> GpuKernel:
    """Panel `x` for tile `y` of the rows."""
    k = GpuKernel(name)
    step, start = Step(k, workspace), k.x // matrix.panels * (matrix.depth * GROUP) if matrix.per_head else 0

    def store(row: Value, column: Value, value: Value) -> None:
        if low_rank:
            value = expand(k, step, matrix, low_rank, row, column, value)
        (step.row(y, row) + column).store(value)

    multiply(k, matrix, k.y * ROW_TILE, k.size("rows"), lambda row: step.input(x, row) + start, store)
    return k


def multiply(
    k: GpuKernel,
    matrix: PackedMatrix,
    first: Value,
    rows: Value,
    source: Callable[[Value], Pointer],
    store: Callable[[Value, Value, Value], None],
    expert: Value | None = None,
) -> None:
    """A thread has one column and every fourth block, so 32 threads read 32 words side by side.

    It unpacks its weights into registers once for all the rows, whose inputs are staged in shared
    memory. Every row runs the same instructions, which makes it batch invariant.
    """
    inputs, sums = k.shared(ROW_TILE * THREADS), k.shared(ROW_TILE * THREADS)
    column, part = k.thread % GROUP, k.thread // GROUP
    count = (rows - first).min(ROW_TILE)
    with k.loop(0, count) as row:
        (sums + row * THREADS + k.thread).store(k.zeros("f32"))

    def accumulate(block: Block) -> None:
        weights, scale = column_weights(block, column)
        with k.loop(0, count) as row:
            given, dot = inputs + row * THREADS + part * GROUP, k.zeros("f32")
            for n, weight in enumerate(weights):
                dot = fma(weight, (given + n).load(), dot)
            total = sums + row * THREADS + k.thread
            total.store(fma(dot, scale or 1, total.load()))

    with k.loop(0, matrix.depth, _SLICES) as start:
        with k.loop(0, count) as row:
            (inputs + row * THREADS + k.thread).store((source(first + row) + start * GROUP + k.thread).load())
        k.barrier()
        with k.when(start + part < matrix.depth):
            for layout, panel in panel_weights(k, matrix, k.x, expert):
                accumulate(Block(layout, panel, start + part))
        k.barrier()

    with k.loop(part, count, _SLICES) as row:
        parts = [(sums + row * THREADS + column + n * GROUP).load() for n in range(_SLICES)]
        value, output = sum(parts[1:], parts[0]), k.x * GROUP + column
        if matrix.biased:
            start = k.lift(0) if expert is None else expert * (matrix.panels * GROUP)
            value += (k.view("bias", "f32") + start + output).load()
        store(first + row, output, value)
