"""The matrix product under every linear layer."""

import math
from collections.abc import Callable

from spurdog.compiler.gpu_kernels.formats import block_scale, weight_in
from spurdog.compiler.gpu_kernels.memory import GpuGeometry, Step
from spurdog.compiler.kernels.numerics import capped
from spurdog.compiler.layouts import GROUP, Matrix
from spurdog.compiler.mlir.gpu import THREADS, GpuKernel
from spurdog.compiler.mlir.kernel import Pointer
from spurdog.compiler.mlir.values import Value, fma

ROW_TILE = 16
"""Rows that share each load of a weight."""
_SLICES = THREADS // GROUP


def linear(name: str, geometry: GpuGeometry) -> GpuKernel:
    """Panel `x` for tile `y` of the rows: from their inputs to their products."""
    matrix = geometry.matrices[name]
    k = GpuKernel(name, ["work", "weights", *["bias"] * matrix.biased], ["rows"])
    step = Step(k, geometry)

    def store(row: Value, column: Value, value: Value) -> None:
        if matrix.biased:
            value += (k.view("bias", "f32") + column).load()
        (step.work("product", row) + column).store(value)

    _multiply(k, matrix, k.size("rows"), lambda row: step.work("input", row), store)
    return k


def head(geometry: GpuGeometry) -> GpuKernel:
    """Panel `x` of the logits, for tile `y` of the outputs."""
    k = GpuKernel("head", ["work", "weights", "plan", "logits"], ["rows", "outputs"])
    shape, step = geometry.shape, Step(k, geometry)

    def store(output: Value, token: Value, value: Value) -> None:
        logit = capped(value, shape.logit_cap) if shape.logit_cap else value
        at = k.view("logits", "f32") + output * geometry.logits_words + token
        at.store(logit.where(token < shape.vocab_size, -math.inf))

    def source(output: Value) -> Pointer:
        return step.work("input", step.output_row(output))

    with k.when(k.size("outputs") > 0):
        _multiply(k, geometry.matrices["head"], k.size("outputs"), source, store)
    return k


def _multiply(
    k: GpuKernel,
    matrix: Matrix,
    rows: Value,
    source: Callable[[Value], Pointer],
    store: Callable[[Value, Value, Value], None],
) -> None:
    """A thread has one column and every fourth block, so 32 threads read 32 words side by side.

    It unpacks its weights into registers once for all the rows, whose inputs are staged in shared
    memory. Every row runs the same instructions, so its bits don't depend on its place in the tile.
    """
    inputs, sums = k.shared(ROW_TILE * THREADS), k.shared(ROW_TILE * THREADS)
    column, part, first = k.thread % GROUP, k.thread // GROUP, k.y * ROW_TILE
    count = (rows - first).min(ROW_TILE)
    with k.loop(0, count) as row:
        (sums + row * THREADS + k.thread).store(k.zeros("f32"))

    with k.loop(0, matrix.depth, _SLICES) as start:
        with k.loop(0, count) as row:
            (inputs + row * THREADS + k.thread).store((source(first + row) + start * GROUP + k.thread).load())
        k.barrier()
        with k.when(start + part < matrix.depth):
            block = k.view("weights", "i32") + (k.x * matrix.depth + start + part) * matrix.block_words
            words = [(block + column + n * GROUP).load() for n in range(matrix.bits)]
            weights = [weight_in(matrix, words[n * matrix.bits // GROUP], n) for n in range(GROUP)]
            scale = 1 if matrix.bits == 16 else block_scale(matrix, block, column)
            with k.loop(0, count) as row:
                given, dot = inputs + row * THREADS + part * GROUP, k.zeros("f32")
                for n, weight in enumerate(weights):
                    dot = fma(weight, (given + n).load(), dot)
                total = sums + row * THREADS + k.thread
                total.store(fma(dot, scale, total.load()))
        k.barrier()

    with k.loop(part, count, _SLICES) as row:
        parts = [(sums + row * THREADS + column + n * GROUP).load() for n in range(_SLICES)]
        store(first + row, k.x * GROUP + column, sum(parts[1:], parts[0]))
