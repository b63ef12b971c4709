"""One kernel: its memory, its control flow, and the `stream.executable` that holds it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from spurdog.compiler.mlir.values import INDEX, Block, Operand, Type, Value
from spurdog.compiler.source import BODY_PREFIX, Body

# Bindings are flat and unbounded: a kernel does its own indexing.
_UNSIZED = 1 << 44


@dataclass(frozen=True, eq=False)
class Pointer:
    """A place in a binding or on the stack. Offsets count elements."""

    kernel: Kernel
    memref: str
    element: str
    size: int
    base: Value | None = None
    offset: int = 0
    """Kept apart from `base` so that it ends up in the instruction's displacement."""
    binding: str | None = None
    space: str | None = None

    def __add__(self, count: Operand) -> Pointer:
        if isinstance(count, Value):
            return replace(self, base=count if self.base is None else self.base + count)
        return replace(self, offset=self.offset + int(count))

    def view(self, element: str) -> Pointer:
        """The same place in a binding, as elements of the same size or a smaller one."""
        if self.binding is None:
            raise TypeError("Only a binding has views.")
        ratio = Type(self.element).bits // Type(element).bits
        start = self.kernel.view(self.binding, element) + self.offset * ratio
        return start if self.base is None else start + self.base * ratio

    @property
    def _type(self) -> str:
        return f"memref<{self.size}x{self.element}{f', {self.space}' if self.space else ''}>"

    def _place(self) -> str:
        at = self.kernel.lift(self.offset) if self.base is None else self.base + self.offset
        return f"{self.memref}[{at.name}]"

    def load(self, lanes: int = 0) -> Value:
        type_ = Type(self.element, lanes)
        if lanes:
            return self.kernel.op(f"vector.load {self._place()} : {self._type}, {type_}", type_)
        return self.kernel.op(f"memref.load {self._place()} : {self._type}", type_)

    def index(self) -> Value:
        return self.load().to("index")

    def store(self, value: Value) -> None:
        op, types = ("vector", f"{self._type}, {value.type}") if value.lanes else ("memref", self._type)
        self.kernel.emit(f"{op}.store {value.name}, {self._place()} : {types}")

    def store_all(self, vectors: Sequence[Value]) -> None:
        for number, vector in enumerate(vectors):
            (self + number * vector.lanes).store(vector)

    def increment(self) -> Value:
        """Adds one atomically, and gives what was there."""
        type_ = Type(self.element)
        one = self.kernel.constant(1, type_).name
        return self.kernel.op(
            f"memref.atomic_rmw addi {one}, {self._place()} : ({type_}, {self._type}) -> {type_}", type_
        )

    def load_volatile(self) -> Value:
        """Loads what another thread may be changing."""
        self.kernel.compiler_barrier()
        return self.load()

    def prefetch(self, locality: int = 3) -> None:
        """Never faults, so it may run past the end of a binding."""
        self.kernel.emit(f"memref.prefetch {self._place()}, read, locality<{locality}>, data : {self._type}")


class Variable:
    """A value that a loop or a branch may change. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        assert isinstance(initial.block, Kernel)
        self._lanes = initial.lanes
        self._slot = initial.block.scratch(initial.type.element, max(initial.lanes, 1))
        self.value = initial

    @property
    def value(self) -> Value:
        return self._slot.load(self._lanes)

    @value.setter
    def value(self, new: Value) -> None:
        self._slot.store(new)


class Kernel(Block):
    """Its bindings and sizes are those that its body names. Workgroups form an (x, y) grid."""

    _attributes = ""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.bindings: list[str] = []
        self.sizes: list[str] = []
        self._views: dict[tuple[str, str], Pointer] = {}
        self.x, self.y = (Value(self, self.fresh(), INDEX) for _ in range(2))

    def emit(self, line: str) -> None:
        self.lines.append(line)

    def compiler_barrier(self) -> None:
        """Keeps LLVM from moving a load of a binding above this point. It costs no instruction."""
        self.emit('llvm.inline_asm has_side_effects "", "~{memory}" : () -> ()')

    def size(self, name: str) -> Value:
        if name not in self.sizes:
            self.sizes.append(name)
        return Value(self, f"%{name}", INDEX)

    def view(self, binding: str, element: str) -> Pointer:
        if binding not in self.bindings:
            self.bindings.append(binding)
        if (binding, element) not in self._views:
            self._views[binding, element] = Pointer(self, self.fresh(), element, _UNSIZED, binding=binding)
        return self._views[binding, element]

    def scratch(self, element: str, size: int) -> Pointer:
        name = self.fresh()
        self.prologue.append(f"{name} = memref.alloca() alignment = 64 : memref<{size}x{element}>")
        return Pointer(self, name, element, size)

    def zeros(self, element: str, lanes: int = 0) -> Value:
        return self.constant(0, Type(element, lanes))

    def iota(self, lanes: int) -> Value:
        return self.constant(range(lanes), Type("i32", lanes))

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        counter = Value(self, self.fresh(), INDEX)
        first, last, stride = (self.lift(bound).name for bound in (start, stop, step))
        self.emit(f"scf.for {counter.name} = {first} to {last} step {stride} {{")
        yield counter
        self.emit("}")

    @contextmanager
    def loop_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        self.emit("scf.while : () -> () {")
        self.emit(f"scf.condition({condition().name})")
        self.emit("} do {")
        yield
        self.emit("scf.yield\n}")

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        self.emit(f"scf.if {condition.name} {{")
        yield
        self.emit("}")

    def body(self) -> Body:
        return Body(tuple(self._arguments()), "\n".join(self.prologue + self.lines))

    def _arguments(self) -> dict[str, str]:
        """The type of each value that the body takes from its executable."""
        indices = [self.x.name, self.y.name, *(f"%{name}" for name in self.sizes)]
        return {view.memref: view._type for view in self._views.values()} | dict.fromkeys(indices, "index")

    def executable(self, symbol: str) -> str:
        """It calls a function that stands for `body`."""
        parameters = [f"%{name}: !stream.binding" for name in self.bindings]
        parameters += [f"%{name}: index" for name in self.sizes]
        arguments, body = self._arguments(), f"@{BODY_PREFIX}{symbol}"
        types = ", ".join(arguments.values())
        views = "\n".join(
            f"{view.memref} = stream.binding.subspan %{view.binding}[%zero] : !stream.binding -> {view._type}"
            for view in self._views.values()
        )
        # `no_pipeline` hands the body to the backend as it is written.
        return f"""stream.executable private @{symbol} {{
stream.executable.export public @{symbol} workgroups(%x: index, %y: index) -> (index, index, index) {{
  %one = arith.constant 1 : index
  stream.return %x, %y, %one : index, index, index
}}
builtin.module {{
func.func private {body}({types})
func.func @{symbol}({", ".join(parameters)}) attributes {{translation_info =
  #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline{self._attributes}>}} {{
%zero = arith.constant 0 : index
{views}
{self.x.name} = stream.dispatch.workgroup.id[0] : index
{self.y.name} = stream.dispatch.workgroup.id[1] : index
func.call {body}({", ".join(arguments)}) : ({types}) -> ()
return
}}
}}
}}"""
