"""Finds the VMFB to run for a sharktank export: the user's own if it suits this machine, or one compiled."""

import hashlib
import platform
import re
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

from spurdog.compiler.installed import require_compiler
from spurdog.compiler.targets import Target, host_target, missing_features
from spurdog.core.bundle import PROGRAM
from spurdog.core.errors import ModelError
from spurdog.core.export import USE_MLIR, Export, ExportConfig
from spurdog.core.progress import progress
from spurdog.store import cache
from spurdog.store.vmfb import Needs, record_most_pages

# It halves the work of a matmul, but IREE leaves it off and can't apply it to every program.
_TILED = ("--iree-opt-data-tiling",)
_PAGE_TABLE_WIDTH = re.compile(rb'torch\.symbolic_int "\w+" \{min_val = 2, max_val = (\d{1,9})\}')
_ARCHITECTURES = {"amd64": "x86_64", "aarch64": "arm_64", "arm64": "arm_64", "riscv64": "riscv_64"}


def is_mlir(path: Path) -> bool:
    return path.suffix in (".mlir", ".mlirbc")


def prepare_export(source: Path, config: ExportConfig) -> Export:
    vmfb = _compiled(source, host_target()) if is_mlir(source) else source
    needs = Needs.of(vmfb)
    _check_machine(source, needs)
    most_pages = min(config.most_pages, needs.most_pages or config.most_pages)
    return Export(source, vmfb, config, needs.parameter_bytes, most_pages)


def compile_export(source: Path, out: Path, target: Target | None) -> None:
    """Writes the VMFB to `out`, which must be new."""
    if out.exists():
        raise ModelError(f"{out} exists. Remove it, or choose another name.")
    vmfb, partial = _compiled(source, target or host_target()), out.with_name(f".{out.name}.partial")
    out.parent.mkdir(parents=True, exist_ok=True)
    try:
        shutil.copyfile(vmfb, partial)
        partial.rename(out)
    finally:
        partial.unlink(missing_ok=True)


def _check_machine(source: Path, needs: Needs) -> None:
    if needs.devices and "local" not in needs.devices:
        devices = ", ".join(sorted(needs.devices))
        raise ModelError(f"{source} was compiled for the device {devices}, not the CPU. {USE_MLIR}")
    machine = platform.machine().lower()
    machine = _ARCHITECTURES.get(machine, machine)
    if needs.formats and not any(name.endswith(machine) for name in needs.formats):
        formats = ", ".join(sorted(needs.formats))
        raise ModelError(f"{source} was compiled for {formats}, but this CPU is {machine}. {USE_MLIR}")
    if missing := missing_features(needs.cpu_features):
        raise ModelError(f"{source} needs {', '.join(missing)}, which this CPU lacks. {USE_MLIR}")


def _compiled(source: Path, target: Target) -> Path:
    mlir, flags = source.read_bytes(), target.compiler_flags
    # The kernels assume this bound. A sliding window makes it lower than the config suggests.
    most_pages = max(map(int, _PAGE_TABLE_WIDTH.findall(mlir)), default=0)
    versions = platform.machine(), metadata.version("iree-base-runtime")
    key = cache.key_of(hashlib.sha256(mlir).hexdigest(), flags, _TILED, *versions, most_pages)

    def build(folder: Path) -> None:
        from iree.compiler.tools.binaries import find_tool

        command = [find_tool("iree-compile"), str(source.absolute()), *flags, "-o", str(folder / PROGRAM)]
        with progress(f"Compiling {source} for {target.name}, which can take minutes"):
            for extra in (_TILED, ()):
                # `run`, unlike IREE's own wrapper, ends the compiler when this process is interrupted.
                done = subprocess.run([*command, *extra], capture_output=True, text=True, errors="replace")
                if not done.returncode:
                    break
        if done.returncode:
            cause = done.stderr.strip().partition("\n")[0][:300] or f"exit status {done.returncode}"
            raise ModelError(
                f"IREE could not compile {source} for {target.name}: {cause}. "
                "Export it again without kernels for a GPU, or serve the checkpoint itself."
            )
        record_most_pages(folder / PROGRAM, most_pages)

    entry = cache.root() / "exports" / key
    if not _is_whole(entry):
        require_compiler(f"{source} must be compiled")
        cache.ensure(entry, _is_whole, build)
    return entry / PROGRAM


def _is_whole(folder: Path) -> bool:
    try:
        Needs.of(folder / PROGRAM)
    except (ModelError, OSError):
        return False
    return True
