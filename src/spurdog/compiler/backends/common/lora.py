"""A kernel's view of a row's LoRA adapter, which `core.lora` describes."""

from itertools import accumulate

from spurdog.compiler.backends.common.plan import Plan
from spurdog.compiler.backends.common.workspace import BaseWorkspace, Floats
from spurdog.compiler.mlir.kernel import Kernel, Pointer
from spurdog.compiler.mlir.values import Value
from spurdog.core.bundle import Extra
from spurdog.core.layouts import PackedMatrix
from spurdog.core.lora import ENTRY_WORDS, MAX_RANK, a_layout
from spurdog.core.parameters import GROUP


class RowAdapter:
    """For the matrix whose entry is the size "lora"."""

    def __init__(self, k: Kernel, plan: Plan, matrix: PackedMatrix, row: Value) -> None:
        self._k, self._matrix = k, matrix
        self._start = k.view("adapters", "i32") + plan.extra(row, Extra.ADAPTER)
        self._entry = self._start + k.size("lora") * ENTRY_WORDS
        self.rank = self._entry.index()
        self.a_layout = a_layout(matrix.activations)

    @property
    def a_panels(self) -> Value:
        return (self.rank * len(self._matrix.segments)).ceil_div(GROUP)

    @property
    def a(self) -> Pointer:
        return self._start + (self._entry + 1).index()

    @property
    def b_words(self) -> Value:
        """For each panel."""
        return self.rank * (GROUP // 2)

    def b(self, panel: Value) -> Pointer:
        return self._start + ((self._entry + 2).index() + panel * self.b_words)

    def first_rank(self, panel: Value) -> Value:
        """Where the outputs of A that a panel takes start."""
        segments = self._matrix.segments
        if self._matrix.interleaved:
            return panel % len(segments) * self.rank
        first = self._k.lift(0)
        for end in accumulate(panels for panels, _ in segments[:-1]):
            first = (first + self.rank).where(panel >= end, first)
        return first


def low_rank(workspace: BaseWorkspace, role: str, matrix: PackedMatrix) -> Floats:
    """Room for the outputs of A."""
    return workspace.floats(f"low rank of {role}", MAX_RANK * len(matrix.segments))
