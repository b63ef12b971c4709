"""Scalars and vectors whose Python operators write `arith` and `vector` operations."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Type:
    element: str
    lanes: int = 0
    """0 for a scalar."""

    def __str__(self) -> str:
        return f"vector<{self.lanes}x{self.element}>" if self.lanes else self.element

    @property
    def is_float(self) -> bool:
        return self.element.startswith("f")

    @property
    def bits(self) -> int:
        return int(self.element[1:])


INDEX = Type("index")


class Block:
    """The lines of one function."""

    exact_floats = True
    """Whether floats are computed just as they are written. A GPU's driver may rearrange them."""

    def __init__(self) -> None:
        self.prologue: list[str] = []
        self.lines: list[str] = []
        self._names = itertools.count()
        self._constants: dict[str, Value] = {}

    def fresh(self) -> str:
        return f"%v{next(self._names)}"

    def op(self, text: str, type_: Type) -> Value:
        name = self.fresh()
        self.lines.append(f"{name} = {text}")
        return Value(self, name, type_)

    def constant(self, number: float | Sequence[float], type_: Type) -> Value:
        def literal(n: float) -> str:
            if not type_.is_float:
                return str(int(n))
            # Hexadecimal is exact, and covers the infinities.
            return "0x" + struct.pack(">d" if type_.element == "f64" else ">f", n).hex()

        text = f"[{', '.join(map(literal, number))}]" if isinstance(number, Sequence) else literal(number)
        text = f"arith.constant {f'dense<{text}>' if type_.lanes else text} : {type_}"
        if text not in self._constants:
            self._constants[text] = Value(self, self.fresh(), type_)
            self.prologue.append(f"{self._constants[text].name} = {text}")
        return self._constants[text]

    def lift(self, operand: Operand, type_: Type = INDEX) -> Value:
        """Makes a number a constant, and spreads a scalar over the lanes of `type_`."""
        if not isinstance(operand, Value):
            return self.constant(operand, type_)
        return operand.splat(type_.lanes) if type_.lanes and not operand.lanes else operand


@dataclass(frozen=True, eq=False)
class Value:
    """On a CPU floats are never fused or reordered, so an expression's bits are those that it spells out."""

    block: Block
    name: str
    type: Type

    @property
    def lanes(self) -> int:
        return self.type.lanes

    def _pair(self, other: Operand) -> tuple[Value, Value]:
        right = self.block.lift(other, self.type)
        return self.block.lift(self, right.type), right

    def _binary(self, other: Operand, float_op: str, integer_op: str) -> Value:
        a, b = self._pair(other)
        op = float_op if a.type.is_float else integer_op
        return self.block.op(f"arith.{op} {a.name}, {b.name} : {a.type}", a.type)

    def _compare(self, other: Operand, float_test: str, integer_test: str) -> Value:
        a, b = self._pair(other)
        op = f"cmpf {float_test}" if a.type.is_float else f"cmpi {integer_test}"
        return self.block.op(f"arith.{op}, {a.name}, {b.name} : {a.type}", Type("i1", a.lanes))

    def _cast(self, op: str, to: Type) -> Value:
        return self.block.op(f"{op} {self.name} : {self.type} to {to}", to)

    def __add__(self, other: Operand) -> Value:
        return self._binary(other, "addf", "addi")

    def __sub__(self, other: Operand) -> Value:
        return self._binary(other, "subf", "subi")

    def __mul__(self, other: Operand) -> Value:
        return self._binary(other, "mulf", "muli")

    def __truediv__(self, other: Operand) -> Value:
        return self._binary(other, "divf", "")

    def __rtruediv__(self, other: float) -> Value:
        return self.block.lift(other, self.type) / self

    def __floordiv__(self, other: Operand) -> Value:
        return self._binary(other, "", "divui")

    def __mod__(self, other: Operand) -> Value:
        return self._binary(other, "", "remui")

    def __lshift__(self, other: Operand) -> Value:
        return self._binary(other, "", "shli")

    def __rshift__(self, other: Operand) -> Value:
        return self._binary(other, "", "shrsi")

    def __or__(self, other: Operand) -> Value:
        return self._binary(other, "", "ori")

    def __invert__(self) -> Value:
        return self ^ 1 if self.type.element == "i1" else self ^ -1

    def __xor__(self, other: Operand) -> Value:
        return self._binary(other, "", "xori")

    def __and__(self, other: Operand) -> Value:
        return self._binary(other, "", "andi")

    def __lt__(self, other: Operand) -> Value:
        return self._compare(other, "olt", "slt")

    def __gt__(self, other: Operand) -> Value:
        return self._compare(other, "ogt", "sgt")

    def __ge__(self, other: Operand) -> Value:
        return self._compare(other, "oge", "sge")

    def equals(self, other: Operand) -> Value:
        return self._compare(other, "oeq", "eq")

    def __abs__(self) -> Value:
        return self.math("absf")

    def math(self, function: str) -> Value:
        return self.block.op(f"math.{function} {self.name} : {self.type}", self.type)

    def where(self, condition: Value, otherwise: Operand) -> Value:
        a, b = self._pair(otherwise)
        types = f"{condition.type}, {a.type}"
        return self.block.op(f"arith.select {condition.name}, {a.name}, {b.name} : {types}", a.type)

    # A compare and a select make one x86 instruction; `maxnumf` makes three.
    def max(self, other: Operand) -> Value:
        return self.where(self > other, other)

    def min(self, other: Operand) -> Value:
        return self.where(self < other, other)

    def ceil_div(self, other: Operand) -> Value:
        return (self + other - 1) // other

    def to(self, element: str, *, unsigned: bool = False) -> Value:
        """Converts each lane's value. Floats round toward zero."""
        source, target = self.type, Type(element, self.lanes)
        if "index" in (source.element, element):
            op = "index_cast"
        elif source.is_float != target.is_float:
            op = "fptosi" if source.is_float else "sitofp"
        elif target.bits < source.bits:
            op = "truncf" if source.is_float else "trunci"
        else:
            op = "extf" if source.is_float else "extui" if unsigned else "extsi"
        return self._cast(f"arith.{op}", target)

    def bitcast(self, element: str) -> Value:
        if not self.lanes:
            return self._cast("arith.bitcast", Type(element))
        return self._cast("vector.bitcast", Type(element, self.lanes * self.type.bits // Type(element).bits))

    def splat(self, lanes: int) -> Value:
        return self._cast("vector.broadcast", Type(self.type.element, lanes))

    def lane(self, index: int) -> Value:
        scalar = Type(self.type.element)
        return self.block.op(f"vector.extract {self.name}[{index}] : {scalar} from {self.type}", scalar)

    def shuffle(self, lanes: Iterable[int], other: Value | None = None) -> Value:
        """The given lanes of this vector followed by `other`."""
        picked, other = list(lanes), other or self
        text = f"vector.shuffle {self.name}, {other.name} {picked} : {self.type}, {other.type}"
        return self.block.op(text, Type(self.type.element, len(picked)))

    def split(self, lanes: int) -> list[Value]:
        return [self.shuffle(range(first, first + lanes)) for first in range(0, self.lanes, lanes)]

    def fold(self, combine: Callable[[Value, Value], Value], lanes: int = 1) -> Value:
        """Combines halves until `lanes` are left, so the order is the same on every target."""
        value = self
        while value.lanes > lanes:
            value = combine(*value.split(value.lanes // 2))
        return value

    def sum(self) -> Value:
        return self.fold(Value.__add__).lane(0)

    def highest(self) -> Value:
        return self.fold(Value.max).lane(0)


Operand = Value | int | float


def join(parts: Sequence[Value]) -> Value:
    """One vector from a power-of-two count of equal ones."""
    if len(parts) == 1:
        return parts[0]
    low, high = join(parts[: len(parts) // 2]), join(parts[len(parts) // 2 :])
    return low.shuffle(range(2 * low.lanes), high)


def fma(a: Value, b: Operand, c: Operand) -> Value:
    """a * b + c, rounded once on a processor that can."""
    names = ", ".join(a.block.lift(operand, a.type).name for operand in (a, b, c))
    return a.block.op(f"{'vector' if a.lanes else 'math'}.fma {names} : {a.type}", a.type)


def intrinsic(name: str, result: Type, *arguments: Value) -> Value:
    names, types = ", ".join(a.name for a in arguments), ", ".join(str(a.type) for a in arguments)
    return arguments[0].block.op(f'llvm.call_intrinsic "{name}"({names}) : ({types}) -> {result}', result)
