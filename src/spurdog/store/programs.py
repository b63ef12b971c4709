"""Finds or builds a model's program. It is cached apart from the weights, so new kernels cost seconds."""

import json
import platform
from collections.abc import Callable, Collection
from dataclasses import asdict, replace
from importlib import metadata
from pathlib import Path

from spurdog.compiler.build import compile_program
from spurdog.compiler.installed import has_compiler, require_compiler
from spurdog.compiler.targets import Target
from spurdog.core.bundle import INTERFACE_VERSION, MANIFEST, MORE_PROGRAMS, PROGRAM, Program
from spurdog.core.layouts import PackedModel
from spurdog.core.progress import progress
from spurdog.core.recording import triton_version
from spurdog.store import cache
from spurdog.store.checksums import checksum
from spurdog.store.manifest import layout_fields, read_program, spec_fields
from spurdog.store.sources import compiler_digest
from spurdog.store.tuned import with_tuned_tiles


def program_for(
    model: PackedModel, target: Target, bundle: Path, runnable: Collection[str] = ()
) -> tuple[Program, Path]:
    """The bundle's own program if it is the one that would be built here, else one from the cache.

    Without the compiler, the bundle's also serves if it is for that target or one of the `runnable`, and
    this version can call it.
    """
    iree_version, target = metadata.version("iree-base-runtime"), with_tuned_tiles(model, target)
    machine = (target.machine or platform.machine()) if target.kernel_set else ""
    model_key = cache.key_of(
        spec_fields(model.spec), layout_fields(model), target.kv_cache_dtype, INTERFACE_VERSION
    )
    key = cache.key_of(
        model_key,
        target.name,
        target.compiler_flags,
        machine,
        iree_version,
        compiler_digest(),
        *([asdict(target.tiles), triton_version()] if target.tiles else []),
    )

    def is_exact(program: Program) -> bool:
        return program.key == key

    def can_run(program: Program) -> bool:
        return (
            program.model_key == model_key
            and program.target in (target.name, *runnable)
            and program.machine == machine
            and program.iree_version.split(".")[:2] == iree_version.split(".")[:2]
        )

    is_wanted = is_exact if has_compiler() else can_run
    for folder in (bundle, *sorted((bundle / MORE_PROGRAMS).glob("*"))):
        if program := _recorded(folder, is_wanted):
            return program, folder / PROGRAM

    def build(folder: Path) -> None:
        with progress(
            f"Compiling the {'vision tower' if model.spec.projector else 'program'} for {target.name}"
        ):
            interface = compile_program(model, target, folder / PROGRAM)
        sha256 = checksum(folder / PROGRAM)
        built = Program(
            key, sha256, target.name, target.features, iree_version, interface, model_key, machine
        )
        write_program(folder, _sealed(built))

    entry = cache.root() / "programs" / key
    if not (program := _recorded(entry, is_exact)):
        require_compiler(_why_missing(model, target, bundle, runnable))
        cache.ensure(entry, lambda folder: bool(_recorded(folder, is_exact)), build)
        program = _recorded(entry, is_exact)
    assert program
    return program, entry / PROGRAM


def has_programs() -> bool:
    return any((cache.root() / "programs").glob(f"*/{PROGRAM}"))


def write_program(folder: Path, program: Program) -> None:
    (folder / MANIFEST).write_text(json.dumps({"program": asdict(program)}, indent=2))


def _why_missing(model: PackedModel, target: Target, bundle: Path, runnable: Collection[str]) -> str:
    if not (bundle / PROGRAM).exists():
        return f"This model must be compiled for {target.name}"
    if (own := read_program(bundle)) and own.target not in (target.name, *runnable):
        return f"The program in {bundle} is for {own.target}, so one must be compiled for {target.name}"
    flags = ["--enable-lora"] * model.spec.lora + ["--kv-cache-dtype int8"] * (
        target.kv_cache_dtype != "auto"
    )
    if flags:
        return f"{bundle} has no program that was compiled with {' and '.join(flags)}"
    return f"{bundle} has no program that this version of spurdog can run here with these settings"


def _recorded(folder: Path, is_wanted: Callable[[Program], bool]) -> Program | None:
    """The program in `folder`, if it is whole."""
    program = read_program(folder)
    if not program or not is_wanted(program) or program != _sealed(program):
        return None
    try:
        return program if program.sha256 == checksum(folder / PROGRAM) else None
    except OSError:
        return None


def _sealed(program: Program) -> Program:
    return replace(program, record_checksum=cache.key_of(asdict(replace(program, record_checksum=""))))
