"""LoRA's two products. The first is a kernel, and the second is fused into the base's matmul."""

from spurdog.compiler.backends.common.blocks import Block
from spurdog.compiler.backends.common.lora import RowAdapter
from spurdog.compiler.backends.common.workspace import Activations, Floats
from spurdog.compiler.backends.portable_gpu.unpacking import column_weights
from spurdog.compiler.backends.portable_gpu.workspace import Step, Workspace
from spurdog.compiler.mlir.gpu import THREADS, GpuKernel
from spurdog.compiler.mlir.values import Value, fma
from spurdog.core.layouts import PackedMatrix
from spurdog.core.parameters import GROUP

_SLICES = THREADS // GROUP


def shrink(workspace: Workspace, x: Activations, matrix: PackedMatrix, target: Floats) -> GpuKernel:
    """Row `x`, and the panels of A from `y` on, one in as many as there are segments."""
    k = GpuKernel("lora_shrink")
    step, sums, column = Step(k, workspace), k.shared(THREADS), k.thread % GROUP
    adapter = RowAdapter(k, step, matrix, k.x)
    with k.loop(k.y, adapter.a_panels, len(matrix.segments)) as panel:
        start, total = adapter.a + panel * adapter.a_layout.panel_words(matrix.depth), k.register(0)
        with k.loop(k.thread // GROUP, matrix.depth, _SLICES) as group:
            weights, scale = column_weights(Block(adapter.a_layout, start, group), column)
            dot = k.zeros("f32")
            for n, weight in enumerate(weights):
                dot = fma(weight, (step.input(x, k.x) + group * GROUP + n).load(), dot)
            total.value = fma(dot, scale or 1, total.value)
        (sums + k.thread).store(total.value)
        k.barrier()
        with k.when(k.thread < GROUP):
            parts = [(sums + column + n * GROUP).load() for n in range(_SLICES)]
            (step.row(target, k.x) + panel * GROUP + column).store(sum(parts[1:], parts[0]))
        k.barrier()
    return k


def expand(
    k: GpuKernel, step: Step, matrix: PackedMatrix, low_rank: Floats, row: Value, output: Value, base: Value
) -> Value:
    """One output of a row, with its product with B added."""
    adapter, panel, total = RowAdapter(k, step, matrix, row), output // GROUP, k.register(base)
    inputs = step.row(low_rank, row) + adapter.first_rank(panel)
    with k.loop(0, adapter.rank, 2) as at:
        word = (adapter.b(panel) + at * (GROUP // 2) + output % GROUP).load()
        for n, half in enumerate((word << 16, word & -0x10000)):
            total.value = fma(half.bitcast("f32"), (inputs + at + n).load(), total.value)
    return total.value
