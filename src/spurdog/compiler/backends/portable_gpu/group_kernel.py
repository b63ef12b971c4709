"""Group kernels on a GPU, where a group is 32 threads."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from spurdog.compiler.backends.common.group_kernel import GroupKernel
from spurdog.compiler.backends.common.workspace import Activations
from spurdog.compiler.backends.portable_gpu.workspace import Step, Workspace, encode
from spurdog.compiler.mlir.gpu import THREADS, GpuKernel, Register
from spurdog.compiler.mlir.kernel import Pointer
from spurdog.compiler.mlir.values import Operand, Type, Value, fma
from spurdog.core.parameters import GROUP

GROUPS_PER_WORKGROUP = THREADS // GROUP


class ThreadKernel(GroupKernel):
    """It has no barriers, so it leaves any rotation of the input that it stores to `rotate`."""

    k: GpuKernel
    step: Step

    def __init__(self, workspace: Workspace, name: str) -> None:
        self.k = GpuKernel(name)
        self.step, self._lane = Step(self.k, workspace), self.k.thread % GROUP

    @contextmanager
    def items(self, over: str, parts: int, batch: int = 1) -> Iterator[tuple[Value, Value]]:
        k, self.grid = self.k, (over, parts)
        part = k.y * GROUPS_PER_WORKGROUP + k.thread // GROUP
        with k.when(part < parts):
            yield k.x, part

    def load(self, group: Pointer) -> Value:
        return (group + self._lane).load()

    def store(self, group: Pointer, values: Value) -> None:
        (group + self._lane).store(values)

    def input_reader(self, x: Activations, row: Value) -> Callable[[Value], Value]:
        return lambda group: self.load(self.step.input(x, row) + group * GROUP)

    def store_input(self, target: Activations, row: Value, group: Value, values: Value) -> None:
        self.writes = target
        self.store(self.step.input(target, row) + group * GROUP, values)

    def spread(self, scalar: Operand) -> Value:
        return self.k.lift(scalar, Type("f32"))

    def variable(self, initial: Value) -> Register:
        return self.k.register(initial)

    def dot(self, a: Pointer, b: Pointer, size: int) -> Value:
        total = self.k.register(0)
        with self.k.loop(0, size) as at:
            total.value = fma((a + at).load(), (b + at).load(), total.value)
        return total.value


def rotate(workspace: Workspace, x: Activations) -> GpuKernel:
    """Part `y` of row `x`, in place."""
    k = GpuKernel("rotate")
    place = Step(k, workspace).input(x, k.x) + k.y * THREADS + k.thread
    place.store(encode(k, place.load(), True))
    return k
