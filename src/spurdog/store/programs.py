"""Finds or builds a model's program. It is cached apart from the weights, so new kernels cost seconds."""

import json
import platform
from dataclasses import asdict, replace
from importlib import metadata
from pathlib import Path

from spurdog.compiler.build import compile_program
from spurdog.compiler.targets import Target
from spurdog.core.bundle import MANIFEST, PROGRAM, Program
from spurdog.core.layouts import PackedModel
from spurdog.core.progress import progress
from spurdog.core.recording import triton_version
from spurdog.store import cache
from spurdog.store.checksums import checksum
from spurdog.store.manifest import layout_fields, read_program, spec_fields
from spurdog.store.sources import compiler_digest
from spurdog.store.tuned import with_tuned_tiles


def program_for(model: PackedModel, target: Target, bundle: Path) -> tuple[Program, Path]:
    """The bundle's own program if it suits this machine and this version, else one from the cache."""
    iree_version, target = metadata.version("iree-base-runtime"), with_tuned_tiles(model, target)
    key = cache.key_of(
        spec_fields(model.spec),
        layout_fields(model),
        target.name,
        target.kv_cache_dtype,
        target.compiler_flags,
        target.machine or platform.machine(),
        iree_version,
        compiler_digest(),
        *([asdict(target.tiles), triton_version()] if target.tiles else []),
    )
    if program := _recorded(bundle, key):
        return program, bundle / PROGRAM

    def build(folder: Path) -> None:
        with progress(f"Compiling the program for {target.name}"):
            interface = compile_program(model, target, folder / PROGRAM)
        built = _sealed(
            Program(key, checksum(folder / PROGRAM), target.name, target.features, iree_version, interface)
        )
        (folder / MANIFEST).write_text(json.dumps({"program": asdict(built)}, indent=2))

    entry = cache.ensure(cache.root() / "programs" / key, lambda folder: bool(_recorded(folder, key)), build)
    program = _recorded(entry, key)
    assert program
    return program, entry / PROGRAM


def _recorded(folder: Path, key: str) -> Program | None:
    """The program in `folder`, if it is whole and is the one that would be built here."""
    program = read_program(folder)
    if not program or program.key != key or program != _sealed(program):
        return None
    try:
        return program if program.sha256 == checksum(folder / PROGRAM) else None
    except OSError:
        return None


def _sealed(program: Program) -> Program:
    return replace(program, record_checksum=cache.key_of(asdict(replace(program, record_checksum=""))))
