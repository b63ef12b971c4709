"""Group kernels on a CPU, where a group is a vector."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from spurdog.compiler.backends.common.group_kernel import GroupKernel
from spurdog.compiler.backends.common.workspace import Activations
from spurdog.compiler.backends.cpu.work_stealing import work_items
from spurdog.compiler.backends.cpu.workspace import Step, Workspace, is_fusable
from spurdog.compiler.mlir.kernel import Kernel, Pointer, Variable
from spurdog.compiler.mlir.values import Operand, Type, Value, fma
from spurdog.core.parameters import GROUP


class VectorKernel(GroupKernel):
    step: Step

    def __init__(self, workspace: Workspace, name: str) -> None:
        self.k = Kernel(name)
        self.step = Step(self.k, workspace)

    @contextmanager
    def items(self, over: str, parts: int, batch: int = 1) -> Iterator[tuple[Value, Value]]:
        k, batches = self.k, -(-parts // batch)
        self.grid = over, parts
        # Spans differ in length, so each worker's share is the same parts of them all.
        with work_items(k, k.size(over) * batches) as item:
            number, first = item % k.size(over), item // k.size(over) * batch
            with k.loop(first, (first + batch).min(parts)) as part:
                yield number, part

    def load(self, group: Pointer) -> Value:
        return group.load(GROUP)

    def store(self, group: Pointer, values: Value) -> None:
        group.store(values)

    def input_reader(self, x: Activations, row: Value) -> Callable[[Value], Value]:
        record_of = partial(self.step.record, x, row)
        factor = self.step.norm_factor(x, record_of, x.norm.eps) if x.norm and is_fusable(x.norm) else 1
        return lambda group: record_of(group).view("f32").load(GROUP) * factor

    def store_input(self, target: Activations, row: Value, group: Value, values: Value) -> None:
        self.step.store_input(target, row, group, values)

    def spread(self, scalar: Operand) -> Value:
        return self.k.lift(scalar, Type("f32", GROUP))

    def variable(self, initial: Value) -> Variable:
        return Variable(initial)

    def dot(self, a: Pointer, b: Pointer, size: int) -> Value:
        total = Variable(self.spread(0))
        with self.k.loop(0, size, GROUP) as at:
            total.value = fma(self.load(a + at), self.load(b + at), total.value)
        return total.value.sum()
