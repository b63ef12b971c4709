"""Runs the forward pass over a target's backend, and compiles the result with IREE."""

from pathlib import Path

from spurdog.compiler.forward import forward
from spurdog.compiler.installed import require_compiler
from spurdog.compiler.source import ModuleSource
from spurdog.compiler.targets import Target
from spurdog.core.bundle import ProgramInterface
from spurdog.core.errors import ModelError
from spurdog.core.layouts import PackedModel

_STACK_BYTES = 512 * 1024  # Half of what the runtime gives a worker.
_KERNEL_PHASE = "executable-sources"  # The last before IREE starts on the kernels.


def generate(model: PackedModel, target: Target) -> tuple[ModuleSource, ProgramInterface]:
    backend = target.backend(model)
    forward(backend)
    return backend.finish()


def compile_program(model: PackedModel, target: Target, path: Path) -> ProgramInterface:
    source, interface = generate(model, target)
    path.write_bytes(compile_source(source, target))
    return interface


def compile_source(source: ModuleSource, target: Target) -> bytes:
    if not source.bodies:
        return _run_compiler(source.text, target)
    lowered = _run_compiler(source.text, target, f"--compile-to={_KERNEL_PHASE}").decode()
    return _run_compiler(source.inline_bodies(lowered), target, f"--compile-from={_KERNEL_PHASE}")


def _run_compiler(mlir: str, target: Target, *phases: str) -> bytes:
    require_compiler("This needs a program to be compiled")
    from iree.compiler import tools

    flags = [
        f"--iree-llvmcpu-stack-allocation-limit={_STACK_BYTES}",
        "--iree-input-demote-f64-to-f32=false",
        "--verify=false",  # Verifying after every pass takes a third of the time, and changes no byte.
        *target.compiler_flags,
        *phases,
    ]
    try:
        return bytes(tools.compile_str(mlir, extra_args=flags))
    except tools.CompilerToolError as error:
        cause = str(error).split("Diagnostics:")[-1].strip().partition("\n")[0][:300]
        raise ModelError(f"IREE could not compile this model for {target.name}: {cause}") from error
