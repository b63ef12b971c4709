"""LoRA's two products. The first is a kernel, and the second is fused into the base's matmul."""

from spurdog.compiler.backends.common.lora import RowAdapter
from spurdog.compiler.backends.common.plan import LINE
from spurdog.compiler.backends.common.workspace import Activations, Floats
from spurdog.compiler.backends.cpu.panel import ROW_BLOCK, PanelProduct, Panels, float_in
from spurdog.compiler.backends.cpu.work_stealing import work_items
from spurdog.compiler.backends.cpu.workspace import Step, Workspace
from spurdog.compiler.mlir.kernel import Kernel, Pointer, Variable
from spurdog.compiler.mlir.values import Value, fma
from spurdog.core.bundle import Extra
from spurdog.core.layouts import BF16, PackedMatrix
from spurdog.core.parameters import GROUP


def shrink(workspace: Workspace, x: Activations, matrix: PackedMatrix, target: Floats) -> Kernel:
    """A work item is every other panel of A, for a tile of one span's rows."""
    k = Kernel("lora_shrink")
    step, sums = Step(k, workspace), k.scratch("f32", ROW_BLOCK * GROUP)
    records = step.records(x)
    with work_items(k, k.size("tiles") * 2) as item:
        first, count = step.tile_rows(item // 2)
        adapter = RowAdapter(k, step, matrix, first)

        def record_of(group: Value, row: Value, more: int) -> Pointer:
            return step.record(x, first, group) + row * records.words + more * records.words

        a = PackedMatrix(((1, adapter.a_layout),), matrix.depth, biased=False, interleaved=False)
        product = PanelProduct(k, records, a, count, record_of, adapter.a)
        with k.loop(item % 2, adapter.a_panels, 2) as panel:
            product.write(Panels(panel, k.lift(1), k.lift(1), None), sums)
            with k.loop(0, count) as row:
                (step.row(target, first + row) + panel * GROUP).store((sums + row * GROUP).load(GROUP))
    return k


def prefetch_b(k: Kernel, step: Step, matrix: PackedMatrix, row: Value, before: Value, panel: Value) -> None:
    """Unless the row `before` has the same adapter."""
    adapter = RowAdapter(k, step, matrix, row)
    is_new = row.equals(before) | ~step.extra(row, Extra.ADAPTER).equals(step.extra(before, Extra.ADAPTER))
    b = adapter.b(panel)
    with k.loop(0, adapter.b_words.where(is_new, 0), LINE) as word:
        (b + word).prefetch()


def expand(
    k: Kernel, step: Step, matrix: PackedMatrix, low_rank: Floats, row: Value, panel: Value, sums: Pointer
) -> None:
    """Adds a row's product with a panel of B to its sums."""
    adapter = RowAdapter(k, step, matrix, row)
    with k.when(adapter.rank > 0):
        inputs, b = step.row(low_rank, row) + adapter.first_rank(panel), adapter.b(panel)
        totals = Variable(sums.load(GROUP)), Variable(k.zeros("f32", GROUP))
        with k.loop(0, adapter.rank, 4) as start:
            for pair in range(2):
                packed = (b + start * (GROUP // 2) + pair * GROUP).load(GROUP)
                for n, total in enumerate(totals):
                    given = (inputs + start + (2 * pair + n)).load()
                    total.value = fma(float_in(BF16, packed, n), given, total.value)
        sums.store(totals[0].value + totals[1].value)
