"""A kernel's launch, with sizes that may be known only when a step is recorded."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Symbol:
    """An argument of the function that records a step, or an `arith` operation on two sizes."""

    name: str
    operands: tuple["Size", ...] = ()

    def __add__(self, other: "Size") -> "Symbol":
        return self if other == 0 else Symbol("addi", (self, other))

    def __mul__(self, other: "Size") -> "Symbol":
        return self if other == 1 else Symbol("muli", (self, other))

    def __floordiv__(self, other: int) -> "Symbol":
        return self if other == 1 else Symbol("divsi", (self, other))

    __radd__, __rmul__ = __add__, __mul__

    def at_most(self, other: "Size") -> "Symbol":
        return Symbol("minsi", (self, other))

    def within(self, least: int, most: int) -> "Symbol":
        """1 if it is in that range, ends included, and otherwise 0."""
        margin = (self + (1 - least)).at_most(self * -1 + (most + 1))
        return Symbol("maxsi", (margin.at_most(1), 0))


Size = int | Symbol


def ceil_div(size: Size, by: int) -> Size:
    return (size + (by - 1)) // by


class Address(NamedTuple):
    buffer: str
    offset: Size = 0
    """In bytes. It is a multiple of 16."""

    def plus(self, offset: Size) -> "Address":
        return Address(self.buffer, self.offset + offset)


UNUSED = Address("plan")
"""For a pointer that a kernel's constants leave unread."""


@dataclass(frozen=True)
class Kernel:
    name: str
    """Its module in `kernels`, a dot, and its function."""
    constants: tuple[tuple[str, object], ...]
    warps: int
    stages: int

    @property
    def function(self) -> str:
        return self.name.partition(".")[2]


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    grid: tuple[Size, ...]
    """It is skipped if this is empty."""
    pointers: tuple[Address, ...]
    numbers: tuple[Size, ...]


def launch(
    name: str,
    grid: tuple[Size, ...],
    pointers: tuple[Address, ...],
    numbers: tuple[Size, ...] = (),
    warps: int = 4,
    stages: int = 1,
    **constants: object,
) -> Launch:
    return Launch(Kernel(name, tuple(constants.items()), warps, stages), (*grid, 1, 1)[:3], pointers, numbers)


@dataclass(frozen=True)
class Copy:
    source: Address
    target: Address
    size: Size


@dataclass(frozen=True)
class Clear:
    target: Address
    size: Size


Command = Launch | Copy | Clear
