"""The loops that produce a linear layer's outputs, so that the next op can be fused into them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Protocol

from spurdog.compiler.backends.common.workspace import Activations, Floats
from spurdog.compiler.backends.cpu.lora import expand, prefetch_b
from spurdog.compiler.backends.cpu.panel import ROW_BLOCK, PanelProduct
from spurdog.compiler.backends.cpu.streams import Streams
from spurdog.compiler.backends.cpu.work_stealing import (
    ENOUGH_ITEMS,
    ITEMS_PER_WORKER,
    last_to_finish,
    split_counter,
    work_items,
)
from spurdog.compiler.backends.cpu.workspace import Step, Workspace, is_fusable
from spurdog.compiler.mlir.kernel import Kernel, Pointer, Variable
from spurdog.compiler.mlir.values import Type, Value
from spurdog.core.layouts import PackedMatrix
from spurdog.core.parameters import GROUP, groups


class Producer(Protocol):
    """A strip is the panels that the fused op needs together."""

    step: Step

    def strips(self, panels: int) -> AbstractContextManager[Value]:
        """Loops over this worker's strips."""

    def rows(self) -> AbstractContextManager[tuple[Value, list[Value]]]:
        """Within that, loops over rows, giving each one's number and its outputs for each panel."""


class Source(Protocol):
    """Describes a result that is yet to be computed. Layers with equal ones share a kernel."""

    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int: ...

    def producer(self, k: Kernel, workspace: Workspace) -> Producer: ...


@dataclass(frozen=True)
class Linear:
    name: str
    input: Activations
    matrix: PackedMatrix
    low_rank: Floats | None = None
    """The input times each row's LoRA A, if adapters may change this matrix."""

    @property
    def size(self) -> int:
        return self.matrix.panels * GROUP * (self.matrix.count if self.matrix.per_head else 1)

    def producer(self, k: Kernel, workspace: Workspace) -> "Matmul":
        return Matmul(k, workspace, self, k.size("rows"))


class Matmul:
    """A work item is a strip, or a few, for one block of rows. If that gives too few, it is one panel."""

    _can_split = True

    def __init__(self, k: Kernel, workspace: Workspace, linear: Linear, rows: Value) -> None:
        self._k, self._workspace, self._linear, self._rows = k, workspace, linear, rows
        self._input, self._matrix, self.step = linear.input, linear.matrix, Step(k, workspace)
        self._records = self.step.records(linear.input)
        self._expert: Value | None = None
        self._norm = linear.input.norm if is_fusable(linear.input.norm) else None
        """An RMSNorm that has yet to divide by each row's RMS. That is done to the result."""
        self._factors = k.scratch("f32", ROW_BLOCK)

    @contextmanager
    def strips(self, panels: int, then: Callable[[], None] | None = None) -> Iterator[Value]:
        k, matrix, total = self._k, self._matrix, self._linear.size // GROUP // panels
        self._panels, sums = panels, k.scratch("f32", panels * ROW_BLOCK * GROUP)
        latest = Variable(k.constant(-1, Type("i32")))
        can_split = self._can_split and panels > 1 and total < ENOUGH_ITEMS
        is_split = self._num_blocks() * total < (k.size("workers") * ITEMS_PER_WORKER if can_split else 0)
        streams = Streams(
            k, total, k.lift(ROW_BLOCK).where(is_split, self._rows), self._records.ops.tuning.streams
        )
        parts = k.lift(panels).where(is_split, 1)
        with work_items(k, self._num_blocks() * streams.items * parts, then=then) as part:
            whole, own = part // parts, part % parts
            item, block = whole % streams.items, whole // streams.items
            self._start_block(block)
            if self._norm:
                with k.when(~latest.value.equals(block.to("i32"))):
                    self._find_norm_factors(self._norm.eps)
                    latest.value = block.to("i32")
            firsts = streams.panels(item, panels, self._expert)
            product = PanelProduct(k, self._records, matrix, self._count, self._record)
            with k.loop(own, (own + 1).where(is_split, panels)) as number:
                product.write(
                    firsts._replace(first=firsts.first + number),
                    sums + number * (ROW_BLOCK * GROUP),
                    prefetch=self._prefetch_adapters if self._linear.low_rank else None,
                )
            with k.loop(0, firsts.streams) as stream:
                self._strip, self._sums = firsts.of(stream) // panels, sums + stream * self._count * GROUP
                with self._once_whole(whole, own, is_split) if can_split else nullcontext():
                    yield self._strip

    @contextmanager
    def _once_whole(self, item: Value, own: Value, is_split: Value) -> Iterator[None]:
        """If the strip is split, this worker has only panel `own`, and the last to finish collects them."""
        k, shared = self._k, self._workspace.floats("split strips", self._linear.size)

        def places(panel: Value) -> Iterator[tuple[Pointer, Pointer]]:
            with k.loop(0, self._count) as row:
                start = self.step.row(shared, self._first + row) + self._strip * (self._panels * GROUP)
                yield self._sums + (panel * ROW_BLOCK + row) * GROUP, start + panel * GROUP

        is_whole = Variable((~is_split).to("i32", unsigned=True))
        with k.when(is_split):
            for sums, copy in places(own):
                copy.store(sums.load(GROUP))
            with last_to_finish(k, split_counter(k, item), self._panels):
                is_whole.value = k.constant(1, Type("i32"))
                with k.loop(0, self._panels) as panel:
                    for sums, copy in places(panel):
                        sums.store(copy.load(GROUP))
        with k.when(is_whole.value > 0):
            yield

    @contextmanager
    def rows(self) -> Iterator[tuple[Value, list[Value]]]:
        if low_rank := self._linear.low_rank:
            with self._k.loop(0, self._panels) as p, self._k.loop(0, self._count) as row:
                sums, panel = self._sums + (p * ROW_BLOCK + row) * GROUP, self._strip * self._panels + p
                expand(self._k, self.step, self._matrix, low_rank, self._first + row, panel, sums)
        with self._k.loop(0, self._count) as row:
            outputs = [(self._sums + (row + p * ROW_BLOCK) * GROUP).load(GROUP) for p in range(self._panels)]
            if self._norm:
                factor = (self._factors + row).load()
                outputs = [values * factor for values in outputs]
            if self._matrix.biased:
                bias = self._k.view("bias", "f32") + self._strip * (self._panels * GROUP)
                bias += 0 if self._expert is None else self._expert * (self._matrix.panels * GROUP)
                outputs = [values + (bias + p * GROUP).load(GROUP) for p, values in enumerate(outputs)]
            yield self._first + row, outputs

    def _prefetch_adapters(self, panel: Value, group: Value) -> None:
        with self._k.loop(self._first + group, self._first + self._count, self._matrix.depth) as row:
            prefetch_b(self._k, self.step, self._matrix, row, (row - 1).max(self._first), panel)

    def _num_blocks(self) -> Value:
        return self._rows.ceil_div(self._k.size("block"))

    def _start_block(self, block: Value) -> None:
        size = self._k.size("block")
        self._first = block * size
        self._count = (self._rows - self._first).min(size)

    def _record(self, group: Value, row: Value, more: int) -> Pointer:
        words = self._records.words
        return self.step.record(self._input, self._first, group) + row * words + more * words

    def _find_norm_factors(self, eps: float) -> None:
        with self._k.loop(0, self._count) as row:
            factor = self.step.norm_factor(self._input, lambda group: self._record(group, row, 0), eps)
            (self._factors + row).store(factor)


@dataclass(frozen=True)
class Stored:
    """A result that is in the workspace already."""

    floats: Floats
    name: str = "stored"

    @property
    def size(self) -> int:
        return self.floats.size

    def producer(self, k: Kernel, workspace: Workspace) -> Producer:
        return _Reader(k, workspace, self.floats)


class _Reader:
    def __init__(self, k: Kernel, workspace: Workspace, floats: Floats) -> None:
        self._k, self._floats, self.step = k, floats, Step(k, workspace)

    @contextmanager
    def strips(self, panels: int) -> Iterator[Value]:
        k, total = self._k, groups(self._floats.size) // panels
        with work_items(k, k.size("rows").ceil_div(k.size("block")) * total) as item:
            self._panels, self._strip, self._first = panels, item % total, item // total * k.size("block")
            yield self._strip

    @contextmanager
    def rows(self) -> Iterator[tuple[Value, list[Value]]]:
        k = self._k
        with k.loop(self._first, (self._first + k.size("block")).min(k.size("rows"))) as row:
            start = self.step.row(self._floats, row) + self._strip * (self._panels * GROUP)
            yield row, [(start + p * GROUP).load(GROUP) for p in range(self._panels)]


def store_floats(workspace: Workspace, source: Source, target: Floats) -> Kernel:
    k = Kernel(source.name)
    producer = source.producer(k, workspace)
    with producer.strips(1) as group, producer.rows() as (row, (values,)):
        (producer.step.row(target, row) + group * GROUP).store(values)
    return k


def store_input(workspace: Workspace, source: Source, target: Activations) -> Kernel:
    k = Kernel(source.name)
    producer = source.producer(k, workspace)
    with producer.strips(1) as group, producer.rows() as (row, (values,)):
        producer.step.store_input(target, row, group, values)
    return k


def even_block(rows: Value) -> Value:
    """The rows are split evenly, so that no block reads all the weights for just a few."""
    return rows.ceil_div(rows.ceil_div(ROW_BLOCK) * 4) * 4
