"""Finds or builds the program for a shape. It is cached apart from weights, so an upgrade costs seconds."""

import hashlib
import json
import platform
from dataclasses import asdict
from importlib import metadata, resources
from pathlib import Path

from spurdog.compiler import cache
from spurdog.compiler.generator import compile_program
from spurdog.compiler.gpu_kernels.memory import GpuGeometry
from spurdog.compiler.kernels.memory import PAGE, Geometry
from spurdog.compiler.layouts import Layout
from spurdog.compiler.progress import progress
from spurdog.compiler.targets import Target
from spurdog.core.bundle import MANIFEST, PROGRAM, Program
from spurdog.core.errors import ModelError
from spurdog.core.files import read_object
from spurdog.core.shape import Shape

_GPU_PRODUCTS_PER_SECOND = 2e12  # An estimate. It sets only how many rows a step takes.


def _generator_digest() -> str:
    package = resources.files("spurdog.compiler")
    files = [package / "generator.py", package / "layouts.py"]
    for folder in ("kernels", "gpu_kernels", "mlir"):
        files += sorted(
            (f for f in (package / folder).iterdir() if f.name.endswith(".py")), key=lambda f: f.name
        )
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _recorded(folder: Path, key: str) -> Program | None:
    """The program in `folder`, if it is whole and is the one that would be built here."""
    try:
        fields = read_object(folder / MANIFEST)["program"]
        if (
            fields["key"] == key
            and fields["sha256"] == hashlib.sha256((folder / PROGRAM).read_bytes()).hexdigest()
        ):
            return Program(**{**fields, "cpu_features": tuple(fields["cpu_features"])})
    except (ModelError, OSError, KeyError, TypeError):
        pass
    return None


def program_for(shape: Shape, layout: Layout, target: Target, bundle: Path) -> tuple[Program, Path]:
    """The bundle's own program if it suits this machine and this version, else one from the cache."""
    iree_version = metadata.version("iree-base-runtime")
    key = cache.key_of(
        asdict(shape),
        layout.name,
        repr(target),
        target.compiler_flags,
        target.machine or platform.machine(),
        iree_version,
        _generator_digest(),
    )
    if program := _recorded(bundle, key):
        return program, bundle / PROGRAM

    def build(folder: Path) -> None:
        with progress(f"Compiling the program for {target.name}"):
            compile_program(shape, layout, target, folder / PROGRAM)
        geometry: Geometry | GpuGeometry
        if target.ops:
            geometry = Geometry(shape, layout, target.ops)
            speed = target.ops.tuning.products_per_second / (1 if geometry.quantized else 3)
        else:
            geometry, speed = GpuGeometry(shape, layout), _GPU_PRODUCTS_PER_SECOND
        built = Program(
            key=key,
            sha256=hashlib.sha256((folder / PROGRAM).read_bytes()).hexdigest(),
            target=target.name,
            cpu_features=target.features,
            iree_version=iree_version,
            page_tokens=PAGE,
            page_bytes=4 * geometry.page_words,
            tile_rows=geometry.tile_rows,
            work_words=sum(geometry.sections.values()),
            logits_words=geometry.logits_words,
            products_per_second=speed,
            draws=target.ops is not None,
        )
        (folder / MANIFEST).write_text(json.dumps({"program": asdict(built)}, indent=2))

    entry = cache.ensure(cache.root() / "programs" / key, lambda folder: bool(_recorded(folder, key)), build)
    program = _recorded(entry, key)
    assert program
    return program, entry / PROGRAM
