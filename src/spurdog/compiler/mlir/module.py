"""A module with one public function, which dispatches kernels over buffers that its caller owns."""

from collections.abc import Mapping, Sequence

from spurdog.compiler.mlir.kernel import Kernel
from spurdog.compiler.mlir.values import INDEX, Block, Operand, Value

_BUFFER = "tensor<?xi32>"


class Module(Block):
    """The function takes its buffers, then its sizes as i32, and updates the buffers in place."""

    def __init__(self, function: str, buffers: Sequence[str], sizes: Sequence[str], scope: str) -> None:
        super().__init__()
        self._function, self._sizes, self._scope = function, sizes, scope
        self._kernels: dict[str, Kernel] = {}
        self._globals: dict[str, str] = {}
        self._latest = {name: f"%{name}" for name in buffers}
        zero = self.lift(0).name
        self._lengths = {name: self.op(f"tensor.dim %{name}, {zero} : {_BUFFER}", INDEX) for name in buffers}
        self.sizes = {name: self.op(f"arith.index_cast %{name} : i32 to index", INDEX) for name in sizes}

    def parameter(self, name: str, size: int) -> tuple[str, str]:
        """Loads `size` bytes from the parameter archive. Returns the value and its type."""
        symbol, type_ = f'@"parameter.{name}"', f"tensor<{size}xi8>"
        source = f'#flow.parameter.named<"{self._scope}"::"{name}">'
        self._globals[name] = f"util.global private {symbol} = {source} : {type_}"
        return self.op(f"util.global.load {symbol} : {type_}", INDEX).name, type_

    def dispatch(
        self,
        kernel: Kernel,
        grid: tuple[Operand, Operand],
        parameters: Mapping[str, tuple[str, str]],
        **sizes: Operand,
    ) -> None:
        """Bindings and sizes that aren't given are the function's own, of the same name."""
        self._kernels[kernel.name] = kernel
        known: dict[str, Operand] = {**self.sizes, **sizes}
        buffers = [name for name in kernel.bindings if name not in parameters]
        operands = [parameters.get(name) or self._buffer(name) for name in kernel.bindings]
        operands += [(self.lift(known[name]).name, "index") for name in kernel.sizes]
        values, types = (", ".join(column) for column in zip(*operands, strict=True))
        # A result tied to its operand is written in place, and orders the dispatches.
        tied = ", ".join("{} as {}".format(*self._buffer(name)) for name in buffers)
        x, y = (self.lift(count).name for count in grid)
        result = self.fresh()
        self.lines.append(
            f"{result}:{len(buffers)} = flow.dispatch @{kernel.name}::@{kernel.name}[{x}, {y}]({values})"
            f" : ({types}) -> ({tied})"
        )
        self._latest |= {name: f"{result}#{number}" for number, name in enumerate(buffers)}

    def _buffer(self, name: str) -> tuple[str, str]:
        length: Value = self._lengths[name]
        return self._latest[name], f"{_BUFFER}{{{length.name}}}"

    def text(self) -> str:
        # A buffer that isn't returned as its own output is silently copied, and the writes are lost.
        arguments = [
            f"%{name}: {_BUFFER} {{iree.abi.output = {n} : index}}" for n, name in enumerate(self._latest)
        ]
        arguments += [f"%{name}: i32" for name in self._sizes]
        results = ", ".join([_BUFFER] * len(self._latest))
        return "\n".join(
            [
                *(kernel.executable() for kernel in self._kernels.values()),
                *self._globals.values(),
                f"util.func public @{self._function}({', '.join(arguments)}) -> ({results}) {{",
                *self.prologue,
                *self.lines,
                f"util.return {', '.join(self._latest.values())} : {results}",
                "}\n",
            ]
        )
