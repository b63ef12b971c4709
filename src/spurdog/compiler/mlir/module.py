"""A module of public functions, which dispatch kernels over buffers that its caller owns."""

from collections import Counter
from collections.abc import Mapping, Sequence
from types import MappingProxyType

from spurdog.compiler.mlir.kernel import Kernel
from spurdog.compiler.mlir.values import INDEX, Block, Operand
from spurdog.compiler.source import Body, ModuleSource

_BUFFER = "tensor<?xi32>"
_NONE: Mapping[str, str] = MappingProxyType({})


class Module(Block):
    """Each function takes its buffers, then its sizes as i32, and updates the buffers in place."""

    def __init__(
        self,
        function: str,
        buffers: Sequence[str],
        sizes: Sequence[str],
        scope: str = "",
        parameters: Mapping[str, int] | None = None,
    ) -> None:
        """`parameters` has the size in bytes of each that the archive holds under `scope`."""
        super().__init__()
        self._scope, self._parameters = scope, parameters or {}
        self._buffer_names, self._size_names = buffers, sizes
        self._symbols: dict[Kernel, str] = {}
        self._executables: dict[tuple[str, Body], tuple[str, Kernel]] = {}
        """By their text, so that equal kernels are compiled once and unequal ones never share a symbol."""
        self._variants: Counter[str] = Counter()
        self._globals: dict[str, str] = {}
        self._finished: list[str] = []
        self._start(function)

    def next_function(self, function: str) -> None:
        """No value of the last one may be used after this."""
        self._finished.append(self._function_text())
        super().__init__()
        self._start(function)

    def _start(self, function: str) -> None:
        self._function, buffers, sizes = function, self._buffer_names, self._size_names
        self._latest = {name: f"%{name}" for name in buffers}
        zero = self.lift(0).name
        self._lengths = {name: self.op(f"tensor.dim %{name}, {zero} : {_BUFFER}", INDEX) for name in buffers}
        self.sizes = {name: self.op(f"arith.index_cast %{name} : i32 to index", INDEX) for name in sizes}

    def dispatch(
        self,
        kernel: Kernel,
        grid: tuple[Operand, Operand],
        bindings: Mapping[str, str] = _NONE,
        **sizes: Operand,
    ) -> None:
        """`bindings` names a parameter or a buffer for each of the kernel's. It may name more than it needs.

        Bindings and sizes that aren't given are the function's own, of the same name.
        """
        symbol = self._symbol(kernel)
        known: dict[str, Operand] = {**self.sizes, **sizes}
        names = [bindings.get(name, name) for name in kernel.bindings]
        buffers = [name for name in names if name in self._latest]
        operands = [self._buffer(name) if name in buffers else self._parameter(name) for name in names]
        operands += [(self.lift(known[name]).name, "index") for name in kernel.sizes]
        values, types = (", ".join(column) for column in zip(*operands, strict=True))
        # A result tied to its operand is written in place, and orders the dispatches.
        tied = ", ".join("{} as {}".format(*self._buffer(name)) for name in buffers)
        x, y = (self.lift(count).name for count in grid)
        result = self.fresh()
        self.lines.append(
            f"{result}:{len(buffers)} = flow.dispatch @{symbol}::@{symbol}[{x}, {y}]({values})"
            f" : ({types}) -> ({tied})"
        )
        self._latest |= {name: f"{result}#{number}" for number, name in enumerate(buffers)}

    def source(self) -> ModuleSource:
        kernels = (kernel.executable(symbol) for symbol, kernel in self._executables.values())
        text = "\n".join([*kernels, *self._globals.values(), *self._finished, self._function_text()])
        return ModuleSource(text, {symbol: body for (_, body), (symbol, _) in self._executables.items()})

    def _function_text(self) -> str:
        used = {name: value for name, value in self._latest.items() if value != f"%{name}"}
        # A buffer that isn't returned as its own output is silently copied, and the writes are lost.
        outputs = {name: f" {{iree.abi.output = {n} : index}}" for n, name in enumerate(used)}
        arguments = [f"%{name}: {_BUFFER}{outputs.get(name, '')}" for name in self._latest]
        arguments += [f"%{name}: i32" for name in self.sizes]
        results = ", ".join([_BUFFER] * len(used))
        return "\n".join(
            [
                f"util.func public @{self._function}({', '.join(arguments)}) -> ({results}) {{",
                *self.prologue,
                *self.lines,
                f"util.return {', '.join(used.values())} : {results}",
                "}\n",
            ]
        )

    def _symbol(self, kernel: Kernel) -> str:
        """The kernel's name, with a number after it from its second variant on."""
        if kernel not in self._symbols:
            if (text := (kernel.executable(kernel.name), kernel.body())) not in self._executables:
                self._variants[kernel.name] += 1
                variant = self._variants[kernel.name]
                self._executables[text] = kernel.name if variant == 1 else f"{kernel.name}_{variant}", kernel
            self._symbols[kernel] = self._executables[text][0]
        return self._symbols[kernel]

    def _parameter(self, name: str) -> tuple[str, str]:
        """Loads it from the archive. Returns the value and its type."""
        symbol, type_ = f'@"parameter.{name}"', f"tensor<{self._parameters[name]}xi8>"
        source = f'#flow.parameter.named<"{self._scope}"::"{name}">'
        self._globals[name] = f"util.global private {symbol} = {source} : {type_}"
        return self.op(f"util.global.load {symbol} : {type_}", INDEX).name, type_

    def _buffer(self, name: str) -> tuple[str, str]:
        return self._latest[name], f"{_BUFFER}{{{self._lengths[name].name}}}"
