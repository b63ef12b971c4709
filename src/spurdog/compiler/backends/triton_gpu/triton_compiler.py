"""Compiles kernels in a process of its own, which keeps Triton's memory and settings out of the server.

It reads a pickled architecture and kernels from its input, and writes their binaries to the file named.
"""

import pickle
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from spurdog.compiler.backends.triton_gpu.binaries import Binary
from spurdog.compiler.backends.triton_gpu.launch import Kernel

# Every other argument is promised to be a multiple of 16.
UNALIGNED = {"rows", "parts", "vocab", "shares"}


def function_of(kernel: Kernel) -> Any:
    module = import_module(f"{__package__}.kernels.{kernel.name.partition('.')[0]}")
    return getattr(module, kernel.function)


def compile_kernel(kernel: Kernel, architecture: str) -> Any:
    triton.knobs.compilation.disable_line_info = True  # Or the code would hold this machine's paths.
    function = function_of(kernel)
    types = {each.name: "constexpr" if each.is_constexpr else each.annotation for each in function.params}
    hints = {
        (number,): [["tt.divisibility", 16]]
        for number, (name, kind) in enumerate(types.items())
        if kind != "constexpr" and name not in UNALIGNED
    }
    options = {"num_warps": kernel.warps, "num_stages": kernel.stages, "enable_fp_fusion": False}
    if architecture.startswith("sm_"):
        target = GPUTarget("cuda", int(architecture[3:]), 32)
    else:
        target = GPUTarget("hip", architecture, 64 if architecture.startswith("gfx9") else 32)
        options["matrix_instr_nonkdim"] = 16  # Or the instruction, and so the bits, would follow the tile.
    constants = {name: triton.language.constexpr(value) for name, value in kernel.constants}
    return triton.compile(triton.compiler.ASTSource(function, types, constants, hints), target, options)


def binary_of(compiled: Any) -> Binary:
    facts = compiled.metadata
    return Binary(compiled.kernel, facts.num_warps * facts.target.warp_size, facts.shared)


def main() -> None:
    architecture, kernels = pickle.load(sys.stdin.buffer)
    binaries = [binary_of(compile_kernel(kernel, architecture)) for kernel in kernels]
    Path(sys.argv[1]).write_bytes(pickle.dumps(binaries))


if __name__ == "__main__":
    main()
