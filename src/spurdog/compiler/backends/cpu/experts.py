"""A mixture of experts, in three kernels. Rows are grouped by expert, and only those in use are read.

A slot is one row's use of one expert. The slots are sorted by expert and cut into tiles, each for one expert.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from spurdog.compiler.backends.common.numerics import mlp_activation, sigmoid
from spurdog.compiler.backends.common.routing import LOWEST, Routing, RowRouter, as_index
from spurdog.compiler.backends.common.workspace import Activations, Floats, Section
from spurdog.compiler.backends.cpu.matmul import Linear, Matmul, Producer, even_block
from spurdog.compiler.backends.cpu.panel import ROW_BLOCK, PanelProduct
from spurdog.compiler.backends.cpu.streams import Streams
from spurdog.compiler.backends.cpu.work_stealing import work_items
from spurdog.compiler.backends.cpu.workspace import Step, Workspace
from spurdog.compiler.mlir.kernel import Kernel, Pointer, Variable
from spurdog.compiler.mlir.values import Type, Value, fma
from spurdog.core.parameters import GROUP, Axis
from spurdog.core.spec import Mlp

_LANES = 16


class _Slots:
    def __init__(self, step: Step, routing: Routing) -> None:
        self._step, top_k = step, routing.router.top_k
        self.rows = step.section(Section("slot rows", top_k), "i32")
        self.weights = step.section(Section("slot weights", top_k))
        self.num_tiles = step.section(Section("expert tiles", 1 + 3 * top_k), "i32")

    def fields(self, tile: Value) -> Pointer:
        return self.num_tiles + 1 + tile * 3

    def tile(self, number: Value) -> tuple[Value, Value, Value]:
        """Its expert, its first slot and its count of slots."""
        at = self.fields(number)
        return at.index(), (at + 1).index(), (at + 2).index()

    def records(self, inner: Activations, depth: int, first: Value, count: Value, group: Value) -> Pointer:
        """A tile's activations lie together, in the order in which they are read."""
        return self._step.record(inner, first * depth + group * count, 0)


def route(workspace: Workspace, linear: Linear, routing: Routing) -> Kernel:
    """The router's matmul. Then one worker chooses the experts and sorts the slots."""
    k = Kernel(linear.name)
    matmul = linear.producer(k, workspace)

    def choose_and_sort() -> None:
        with k.loop(0, k.size("rows")) as row:
            _VectorRouter(k, matmul.step, routing).route(row)
        _sort_slots(k, matmul.step, routing)

    with matmul.strips(1, choose_and_sort) as group, matmul.rows() as (row, (values,)):
        (matmul.step.row(routing.logits, row) + group * GROUP).store(values)
    return k


def _sort_slots(k: Kernel, step: Step, routing: Routing) -> None:
    """A counting sort, which keeps each expert's rows in order."""
    router, slots = routing.router, _Slots(step, routing)
    counts = k.scratch("i32", Axis(router.num_experts).padded)

    @contextmanager
    def choices() -> Iterator[tuple[Value, Value, Value]]:
        """Gives each row and rank, and its expert's count, which then goes up by one."""
        with k.loop(0, k.size("rows")) as row, k.loop(0, router.top_k) as rank:
            count = counts + as_index((step.row(routing.experts, row) + rank).load())
            yield row, rank, count.index()
            count.store(count.load() + 1)

    with k.loop(0, router.num_experts, GROUP) as at:
        (counts + at).store(k.zeros("i32", GROUP))
    with choices():
        pass
    used, tiles = Variable(k.zeros("i32")), Variable(k.zeros("i32"))
    with k.loop(0, router.num_experts) as expert, k.when((counts + expert).load() > 0):
        first, count = used.value.to("index"), (counts + expert).index()
        (counts + expert).store(used.value)
        used.value += count.to("i32")
        size = even_block(count)
        with k.loop(0, count, size) as start:
            for n, field in enumerate((expert, first + start, (count - start).min(size))):
                (slots.fields(tiles.value.to("index")) + n).store(field.to("i32"))
            tiles.value += 1
    slots.num_tiles.store(tiles.value)
    with choices() as (row, rank, slot):
        (slots.rows + slot).store(row.to("i32"))
        (slots.weights + slot).store((step.row(routing.weights, row) + rank).load())


class _VectorRouter(RowRouter):
    def _load(self, values: Pointer, at: Value, count: int, padding: float) -> Value:
        return (values + at).load(_LANES).where(self.k.iota(_LANES) + at.to("i32") < count, padding)

    def highest(self, values: Pointer, count: int) -> tuple[Value, Value]:
        k = self.k
        peaks, first = (
            Variable(k.constant(LOWEST, Type("f32", _LANES))),
            Variable(k.zeros("i32", _LANES) + count - 1),
        )
        with k.loop(0, count, _LANES) as at:
            peaks.value = self._load(values, at, count, LOWEST).max(peaks.value)
        peak = peaks.value.highest()
        with k.loop(0, count, _LANES) as at:
            places = (k.iota(_LANES) + at.to("i32")).where((values + at).load(_LANES).equals(peak), count)
            first.value = first.value.min(places)
        return first.value.fold(Value.min).lane(0).to("index"), peak

    def total(self, values: Pointer, count: int) -> Value:
        sums = Variable(self.k.zeros("f32", _LANES))
        with self.k.loop(0, count, _LANES) as at:
            sums.value += self._load(values, at, count, 0)
        return sums.value.sum()

    def assign(self, target: Pointer, count: int, function: Callable[..., Value], *sources: Pointer) -> None:
        with self.k.loop(0, count, _LANES) as at:
            (target + at).store(function(*((source + at).load(_LANES) for source in sources)))


class _GatheringMatmul(Matmul):
    """A block of rows is a tile, and `rows` gives slots."""

    _can_split = False

    def __init__(self, k: Kernel, workspace: Workspace, linear: Linear, routing: Routing) -> None:
        super().__init__(k, workspace, linear, k.size("rows"))
        self._slots = _Slots(self.step, routing)

    def store(self, inner: Activations, depth: int, slot: Value, group: Value, values: Value) -> None:
        records = self.step.records(inner)
        start = self._slots.records(inner, depth, self._first, self._count, group)
        records.store(start + (slot - self._first) * records.words, values)

    def _num_blocks(self) -> Value:
        return self._slots.num_tiles.index()

    def _start_block(self, block: Value) -> None:
        self._expert, self._first, self._count = self._slots.tile(block)

    def _record(self, group: Value, row: Value, more: int) -> Pointer:
        return self.step.record(self._input, (self._slots.rows + self._first + row + more).index(), group)


def gate_up(workspace: Workspace, linear: Linear, mlp: Mlp, routing: Routing, inner: Activations) -> Kernel:
    k = Kernel(linear.name)
    matmul, panels = _GatheringMatmul(k, workspace, linear, routing), 1 + mlp.gated
    with matmul.strips(panels) as group, matmul.rows() as (slot, outputs):
        matmul.store(inner, linear.matrix.panels // panels, slot, group, mlp_activation(mlp, *outputs))
    return k


@dataclass(frozen=True)
class ExpertSum:
    """The experts' down projections, weighted and added up for each row."""

    linear: Linear
    routing: Routing
    total: Floats
    starts_with_shared: bool
    """Whether `total` holds the shared expert's result."""
    shared_gate: bool

    @property
    def name(self) -> str:
        return self.linear.name

    @property
    def size(self) -> int:
        return self.linear.size

    def producer(self, k: Kernel, workspace: Workspace) -> Producer:
        return _Combiner(k, workspace, self)


class _Combiner:
    """A work item is a few panels of every expert in use. So a row adds its experts in the order of their
    numbers, whatever the batch, and the residual add can be fused."""

    def __init__(self, k: Kernel, workspace: Workspace, source: ExpertSum) -> None:
        self._k, self._source, self.step = k, source, Step(k, workspace)
        self._streams = workspace.ops.tuning.streams
        self._slots, self._sums = _Slots(self.step, source.routing), k.scratch("f32", ROW_BLOCK * GROUP)

    @contextmanager
    def strips(self, panels: int) -> Iterator[Value]:
        assert panels == 1
        k = self._k
        streams = Streams(k, self._source.linear.matrix.panels, k.size("rows"), self._streams)
        with work_items(k, streams.items) as item:
            self._own = streams.panels(item, 1)
            with self._panels(), k.loop(0, k.size("rows")) as row:
                self._total(row).store(self._initial(row))
            with k.loop(0, self._slots.num_tiles.index()) as tile:
                self._add_tile(tile)
            with self._panels():
                yield self._panel

    @contextmanager
    def _panels(self) -> Iterator[Value]:
        """Loops over the work item's streams."""
        with self._k.loop(0, self._own.streams) as stream:
            self._panel = self._own.of(stream)
            yield stream

    @contextmanager
    def rows(self) -> Iterator[tuple[Value, list[Value]]]:
        with self._k.loop(0, self._k.size("rows")) as row:
            yield row, [self._total(row).load(GROUP)]

    def _total(self, row: Value) -> Pointer:
        return self.step.row(self._source.total, row) + self._panel * GROUP

    def _initial(self, row: Value) -> Value:
        source, routing = self._source, self._source.routing
        if not source.starts_with_shared:
            return self._k.zeros("f32", GROUP)
        if not source.shared_gate:
            return self._total(row).load(GROUP)
        logit = (self.step.row(routing.logits, row) + Axis(routing.router.num_experts).padded).load()
        return self._total(row).load(GROUP) * sigmoid(logit.splat(GROUP))

    def _add_tile(self, tile: Value) -> None:
        k, slots, inner, matrix = self._k, self._slots, self._source.linear.input, self._source.linear.matrix
        (expert, first, count), records = slots.tile(tile), self.step.records(inner)

        def record_of(group: Value, row: Value, more: int) -> Pointer:
            start = slots.records(inner, matrix.depth, first, count, group)
            return start + row * records.words + more * records.words

        # After the last tile comes the first again, for the next panel.
        is_last = (tile + 1).equals(slots.num_tiles.index())
        upcoming, _, _ = slots.tile(k.lift(0).where(is_last, tile + 1))
        jump = (upcoming - expert) * matrix.words + k.lift(matrix.words // matrix.panels).where(is_last, 0)
        product = PanelProduct(k, records, matrix, count, record_of)
        product.write(self._own._replace(expert=expert), self._sums, jump)
        with self._panels() as stream, k.loop(0, count) as n:
            values, total = (
                (self._sums + (stream * count + n) * GROUP).load(GROUP),
                self._total((slots.rows + first + n).index()),
            )
            if matrix.biased:
                values += (k.view("bias", "f32") + (expert * matrix.panels + self._panel) * GROUP).load(GROUP)
            total.store(fma(values, (slots.weights + first + n).load(), total.load(GROUP)))
