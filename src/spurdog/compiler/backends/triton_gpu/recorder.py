"""Writes the MLIR of functions that record commands, with Triton's binaries as their executables."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from spurdog.compiler.backends.triton_gpu.binaries import Binary, compile_kernels
from spurdog.compiler.backends.triton_gpu.launch import (
    Address,
    Clear,
    Command,
    Copy,
    Kernel,
    Launch,
    Size,
    Symbol,
)
from spurdog.compiler.backends.triton_gpu.tiles import SHARED_KIB, Tiles
from spurdog.core.errors import ModelError

_COMMANDS = "%commands : !hal.command_buffer"
_SCRATCH_POINTERS = 2  # Triton appends them to every kernel's arguments. Ours never read them.
_PER_LAYER = re.compile(r"weights|adapters|pool\d+|states")


class Function(NamedTuple):
    name: str
    counts: Sequence[str]
    ops: Sequence[tuple[Command, ...]]

    @property
    def launches(self) -> list[Launch]:
        return [command for op in self.ops for command in op if isinstance(command, Launch)]


def write_module(functions: Sequence[Function], buffers: Sequence[str], tiles: Tiles) -> str:
    architecture = tiles.architecture
    launches = {launch.kernel: launch for function in functions for launch in function.launches}
    binaries = compile_kernels(list(launches), architecture)
    for kernel, binary in list(binaries.items()):
        if binary.shared_bytes <= SHARED_KIB[architecture] * 1024:
            continue
        del binaries[kernel]  # A trial that doesn't fit is left out, so tuning finds its results wrong.
        if not tiles.trials:
            raise ModelError(
                f"This model's {kernel.function} needs {binary.shared_bytes // 1024} KiB of shared memory, "
                f"and {architecture} has {SHARED_KIB[architecture]}. Use the slower target 'portable'."
            )
    # IREE would merge equal executables itself, and crash on the names that it left behind.
    distinct = {binary: launches[kernel] for kernel, binary in binaries.items()}
    symbols = {binary: f"@kernel{number}" for number, binary in enumerate(distinct)}
    names = {kernel: symbols[binary] for kernel, binary in binaries.items()}
    is_nvidia = architecture.startswith("sm_")
    driver, target = ("cuda", '"cuda", "cuda-nvptx-fb"') if is_nvidia else ("hip", '"rocm", "rocm-hsaco-fb"')
    return "\n".join(
        [
            f"#target = #hal.executable.target<{target}>",
            f'util.global private @device = #hal.device.target<"{driver}", [#target]> : !hal.device',
            *(_executable(symbols[binary], launch, binary) for binary, launch in distinct.items()),
            *(_function(function, buffers, names) for function in functions),
        ]
    )


def _executable(name: str, launch: Launch, binary: Binary) -> str:
    bindings = ", ".join(["#hal.pipeline.binding<storage_buffer>"] * len(launch.pointers))
    layout = f"constants = {len(launch.numbers) + _SCRATCH_POINTERS}, bindings = [{bindings}]"
    data = f'dense<"0x{binary.image.hex()}"> : vector<{len(binary.image)}xi8>'
    return f"""hal.executable private {name} {{
  hal.executable.variant public @only target(#target)
      objects([#hal.executable.object<{{path = "kernel", data = {data}}}>]) {{
    hal.executable.export public @{launch.kernel.function} ordinal(0) layout(#hal.pipeline.layout<{layout}>)
      <workgroup_size = [{binary.threads} : index, 1 : index, 1 : index],
       workgroup_local_memory = {binary.shared_bytes}>
  }}
}}"""


def _function(function: Function, buffers: Sequence[str], kernels: dict[Kernel, str]) -> str:
    """Each distinct op is a function of its own, so that the program hardly grows with the layers."""
    counts = {name: f"%count{number}" for number, name in enumerate(function.counts)}
    shared = {f"%{name}": "!hal.buffer" for name in buffers} | dict.fromkeys(counts.values(), "index")
    body, texts, names = _Body(counts, kernels), [], dict[tuple[Command, ...], str]()
    for op in function.ops:
        general, offsets = _without_offsets(op)
        own = {f"offset {number}": f"%offset{number}" for number in range(len(offsets))}
        arguments = {"%commands": "!hal.command_buffer"} | shared | dict.fromkeys(own.values(), "index")
        if general not in names:
            names[general], inner = f"@{function.name}_{len(names)}", _Body(counts | own, kernels)
            for command in general:
                inner.record(command)
            header = f"util.func private {names[general]}({_declared(arguments)})"
            texts.append(
                f"{header} attributes {{inlining_policy = #util.inline.never}} {{\n{inner}\nutil.return\n}}"
            )
        given = ", ".join(["%commands", *shared, *map(body.index, offsets)])
        body.lines.append(f"util.call {names[general]}({given}) : ({', '.join(arguments.values())}) -> ()")
    return f"""{chr(10).join(texts)}
util.func public @{function.name}({_declared(shared)}) -> !hal.command_buffer attributes {{iree.abi.stub}} {{
  %any = arith.constant -1 : i64
  %here = util.global.load @device : !hal.device
  %commands = hal.command_buffer.create device(%here : !hal.device) mode("None")
    categories("Transfer|Dispatch") affinity(%any) : !hal.command_buffer
{body}
  hal.command_buffer.finalize<{_COMMANDS}>
  util.return {_COMMANDS}
}}"""


def _declared(arguments: dict[str, str]) -> str:
    return ", ".join(f"{name}: {kind}" for name, kind in arguments.items())


def _without_offsets(op: tuple[Command, ...]) -> tuple[tuple[Command, ...], list[Size]]:
    """Makes arguments of the offsets that differ from layer to layer."""
    offsets: dict[Address, int] = {}

    def general(address: Address) -> Address:
        if not _PER_LAYER.fullmatch(address.buffer):
            return address
        return Address(address.buffer, Symbol(f"offset {offsets.setdefault(address, len(offsets))}"))

    commands = tuple(
        replace(each, pointers=tuple(map(general, each.pointers))) if isinstance(each, Launch) else each
        for each in op
    )
    return commands, [address.offset for address in offsets]


class _Body:
    def __init__(self, arguments: dict[str, str], kernels: dict[Kernel, str]) -> None:
        self.lines = ["%device = util.global.load @device : !hal.device"]
        self._kernels = kernels
        self._known: dict[Size, str] = {Symbol(name): value for name, value in arguments.items()}

    def __str__(self) -> str:
        return "\n".join(self.lines)

    def index(self, size: Size) -> str:
        if size not in self._known:
            if isinstance(size, int):
                self._known[size] = self._value(f"arith.constant {size} : index")
            else:
                operands = ", ".join(map(self.index, size.operands))
                self._known[size] = self._value(f"arith.{size.name} {operands} : index")
        return self._known[size]

    def record(self, command: Command) -> None:
        if isinstance(command, Copy):
            ends = f"source{self._range(command.source)} target{self._range(command.target)}"
            self._command("copy_buffer", f"{ends} length({self.index(command.size)})")
        elif isinstance(command, Clear):
            pattern = f"pattern({self._value('arith.constant 0 : i32')} : i32)"
            self._command("fill_buffer", f"target{self._range(command.target, command.size)} {pattern}")
        elif command.kernel in self._kernels:
            self._when(command.grid[0], lambda: self._dispatch(command))

    def _when(self, size: Size, write: Callable[[], None]) -> None:
        self.lines.append(
            f"scf.if {self._value(f'arith.cmpi sgt, {self.index(size)}, {self.index(0)} : index')} {{"
        )
        outside = dict(self._known)
        write()
        self._known = outside
        self.lines.append("}")

    def _dispatch(self, launch: Launch) -> None:
        name = self._kernels[launch.kernel]
        found = self._value(
            f"hal.executable.lookup device(%device : !hal.device) executable({name}) : !hal.executable"
        )
        target, symbol = f"target({found} : !hal.executable)", f"{name}::@only::@{launch.kernel.function}"
        function = self._value(f"hal.executable.lookup.function {target} function({symbol}) : i64")
        numbers = [
            self._value(f"arith.index_cast {self.index(number)} : index to i32")
            for number in (*launch.numbers, *[0] * _SCRATCH_POINTERS)
        ]
        # The kernels take bare pointers, so a binding's length doesn't matter.
        pointers = [self._range(address, 1) for address in launch.pointers]
        grid, constants, bindings = map(", ".join, (list(map(self.index, launch.grid)), numbers, pointers))
        self._command(
            "dispatch",
            f"{target}[{function}] workgroups([{grid}]) constants([{constants}]) bindings([{bindings}])",
        )

    def _range(self, address: Address, *length: Size) -> str:
        return f"(%{address.buffer} : !hal.buffer)[{', '.join(map(self.index, (address.offset, *length)))}]"

    def _command(self, name: str, operands: str) -> None:
        """A barrier follows each. In a CUDA graph that is only an edge."""
        stages = 'source("Dispatch|Transfer|CommandRetire") target("CommandIssue|Dispatch|Transfer")'
        for each, text in ((name, operands), ("execution_barrier", stages)):
            self.lines.append(f'hal.command_buffer.{each}<{_COMMANDS}> {text} flags("None")')

    def _value(self, text: str) -> str:
        self.lines.append(f"%v{len(self.lines)} = {text}")
        return f"%v{len(self.lines) - 1}"
