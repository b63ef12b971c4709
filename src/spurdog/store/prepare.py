"""From what a user calls a model (a Hub id, a checkpoint, a GGUF or a bundle) to a bundle."""

import logging
import math
import os
import re
import shutil
from collections.abc import Collection
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path

from spurdog.compiler.installed import require_compiler
from spurdog.compiler.targets import Target, host_targets, target_named
from spurdog.core.bundle import IMAGE_PROCESSOR, MANIFEST, MORE_PROGRAMS, PROGRAM, VISION, WEIGHTS, Bundle
from spurdog.core.errors import ConfigError, ModelError
from spurdog.core.layouts import PackedModel, check_weight_format
from spurdog.store import cache, importing
from spurdog.store.importing import LoadOptions
from spurdog.store.inventory import hub_id
from spurdog.store.manifest import Manifest, read_manifest, read_whole, write_manifest
from spurdog.store.programs import has_programs, program_for, write_program
from spurdog.store.towers import read_tower
from spurdog.weights.files import copy_text_files

_log = logging.getLogger(__name__)


def prepare(
    model: str | Path,
    weights: str | None = None,
    target: Target | None = None,
    *,
    memory: int | None = None,
    kv_cache_dtype: str = "auto",
    lora: bool = False,
    images: bool = True,
    runnable: Collection[str] = (),
) -> Bundle:
    """Downloads, packs and compiles whatever isn't cached. A user's own folder is never written to.

    Weights of more than `memory` bytes are refused as soon as their size is known. `lora` and `images`
    say what the program must take, the latter if the model has a vision tower. Without the compiler, a
    bundle's program for one of the `runnable` targets will do.
    """
    if weights is not None:
        check_weight_format(weights)
    options = LoadOptions(weights, memory, target and target.with_kv_cache(kv_cache_dtype))
    folder = packed_folder(model, options)
    manifest = read_whole(folder)
    if weights not in (None, manifest.model.weight_format):
        raise ConfigError(
            f"{folder} has {manifest.model.weight_format} weights. "
            f"Leave out --weights, or for {weights} compile its checkpoint again."
        )
    options.check(manifest.model)
    _report_widening(manifest)
    target = options.target or _default_target(manifest).with_kv_cache(kv_cache_dtype)
    spec, vision = replace(manifest.model.spec, lora=lora), None
    if images and (tower := read_tower(folder, manifest.model)):
        assert tower.spec.projector
        spec = spec.with_images(tower.spec.projector.inputs)
        # Its keys and values last only for one layer, so fewer bits would save nothing.
        own = target_named(target.name, to_run=False) if target.kernel_set else target
        vision = _bundle(tower, own, folder / VISION, runnable)
    return replace(_bundle(replace(manifest.model, spec=spec), target, folder, runnable), vision=vision)


def _bundle(model: PackedModel, target: Target, folder: Path, runnable: Collection[str]) -> Bundle:
    return Bundle(model, *program_for(model, target, folder, runnable), folder / WEIGHTS, folder)


def prepare_mtp(bundle: Bundle) -> Bundle:
    """The layer for multi-token prediction of a bundle that is ready for the CPU. They share a file."""
    model = bundle.model.mtp
    assert model
    program, vmfb = program_for(model, target_named(bundle.program.target, to_run=False), bundle.text)
    return replace(bundle, model=model, program=program, vmfb=vmfb)


def export(
    model: str | Path,
    out: Path,
    weights: str | None = None,
    target: Target | None = None,
    *,
    kv_cache_dtype: str = "auto",
    lora: bool = False,
) -> Bundle:
    """Writes a bundle that stands alone into `out`, which must be new or empty.

    It can be served without the compiler, with or without that `kv_cache_dtype` and `lora`.
    """
    out = out.resolve()
    try:
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise ModelError(f"{out} exists and is not an empty folder. Remove it, or choose another.")
        settings = product(dict.fromkeys([kv_cache_dtype, "auto"]), dict.fromkeys([lora, False]))
        *others, bundle = [prepare(model, weights, target, kv_cache_dtype=a, lora=b) for a, b in settings]
        others += [prepare_mtp(each) for each in (*others, bundle) if each.program.interface.hidden_words]
        with cache.staged(out, out.with_name(f".{out.name}.{os.getpid()}.partial")) as folder:
            if bundle.vision:
                (folder / VISION).mkdir()
                shutil.copyfile(bundle.vision.text / IMAGE_PROCESSOR, folder / VISION / IMAGE_PROCESSOR)
                _copy(bundle.vision, folder / VISION)
            for other in others:
                (home := folder / MORE_PROGRAMS / other.program.key).mkdir(parents=True, exist_ok=True)
                shutil.copyfile(other.vmfb, home / PROGRAM)
                write_program(home, other.program)
            copy_text_files(bundle.text, folder)
            _copy(bundle, folder, pinned_target=target.name if target else None)
    except OSError as error:
        raise ModelError(
            f"Can't write {out}: {error.strerror or error}. Make room, or choose another folder."
        ) from error
    return replace(bundle, vmfb=out / PROGRAM, weights=out / WEIGHTS, text=out)


def _copy(bundle: Bundle, folder: Path, **fields: object) -> None:
    cache.require_space(folder, bundle.weights.stat().st_size)
    for path in (bundle.vmfb, bundle.weights):
        shutil.copyfile(path, folder / path.name)
    write_manifest(folder, read_manifest(bundle.text).model, **fields, program=asdict(bundle.program))


def _report_widening(manifest: Manifest) -> None:
    widened = manifest.fields.get("widened")
    if widened and isinstance(widened, dict) and all(type(count) is int for count in widened.values()):
        total = sum(
            math.prod(tensor.shape) for matrix in manifest.model.spec.matrices for tensor in matrix.weights
        )
        _log.warning(
            "%.3g%% of this model's weights (%s) can't be kept as they are stored, so they were widened.",
            100 * sum(widened.values()) / total,
            ", ".join(widened),
        )


def _default_target(manifest: Manifest) -> Target:
    """The kernel set that the bundle's maker asked for, if it runs here. Otherwise the fastest."""
    pinned, targets = manifest.fields.get("pinned_target"), host_targets()
    return next((target for target in targets if target.name == pinned), targets[0])


def packed_folder(model: str | Path, options: LoadOptions) -> Path:
    """A folder with the model's manifest, packed weights and text files."""
    path = Path(os.path.expanduser(model))  # noqa: PTH111  (leaves an unknown "~name" alone)
    try:
        if (path / WEIGHTS).is_file() or ((path / MANIFEST).is_file() and (path / PROGRAM).is_file()):
            return path
        if model and path.exists():
            _check_compiler(model)
        if model and path.is_dir():
            return importing.from_folder(path, options)
        if path.is_file():
            return importing.from_gguf_file(path, options)
    except OSError as error:
        raise ModelError(f"Can't read {error.filename or path}: {error.strerror}.") from error
    if path.suffix == ".gguf" and not re.match(r"[\w.-]+/[\w.-]+:", hub_id(str(model))):
        raise ModelError(f"There is no file {path}. Check the path, or for the Hub write owner/name:Q4_K_M.")
    if isinstance(model, Path) or model.startswith((".", "/", "~")):
        raise ModelError(f"There is no folder {path}. Check the path.")
    _check_compiler(model)
    return importing.from_hub(hub_id(model), options)


def _check_compiler(model: str | Path) -> None:
    """It precedes any download. If the cache has programs, one of them may do."""
    if not has_programs():
        require_compiler(f"{model} is not a bundle, so it must be compiled")
