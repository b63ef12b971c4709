"""Kernels that are written once for every backend, a group of 32 values at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from spurdog.compiler.backends.common.workspace import Activations, BaseStep
from spurdog.compiler.mlir.kernel import Kernel, Pointer
from spurdog.compiler.mlir.values import Operand, Value


class Variable(Protocol):
    value: Value


class GroupKernel(ABC):
    """On a CPU a group is a vector. On a GPU it is a scalar in each of 32 threads.

    So a value may depend on other lanes only through memory that an earlier kernel wrote.
    """

    k: Kernel
    step: BaseStep
    grid: tuple[str, int]
    """The arguments of `items`."""
    writes: Activations | None = None
    """The input that it stores, if any."""

    @abstractmethod
    def items(self, over: str, parts: int, batch: int = 1) -> AbstractContextManager[tuple[Value, Value]]:
        """Runs its body in parallel for each part of each of the step's "rows" or "spans".

        `batch` parts are about enough work to be worth handing to a CPU's worker.
        """

    @abstractmethod
    def load(self, group: Pointer) -> Value: ...

    @abstractmethod
    def store(self, group: Pointer, values: Value) -> None: ...

    @abstractmethod
    def input_reader(self, x: Activations, row: Value) -> Callable[[Value], Value]:
        """Gives the groups of a row of an input that isn't quantized."""

    @abstractmethod
    def store_input(self, target: Activations, row: Value, group: Value, values: Value) -> None: ...

    @abstractmethod
    def spread(self, scalar: Operand) -> Value:
        """A group with that f32 in every lane."""

    @abstractmethod
    def variable(self, initial: Value) -> Variable: ...

    @abstractmethod
    def dot(self, a: Pointer, b: Pointer, size: int) -> Value:
        """A scalar. `size` is whole groups."""


NewKernel = Callable[[str], GroupKernel]
