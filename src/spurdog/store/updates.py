"""Packs new weights for a loaded model, in memory, byte for byte as importing them would."""

import hashlib
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from spurdog.core.bundle import MANIFEST, VISION, WEIGHTS, Bundle
from spurdog.core.errors import ModelError
from spurdog.core.layouts import WEIGHT_FORMATS, PackedModel
from spurdog.core.parameters import Matrix, Tensor
from spurdog.core.spec import ModelSpec
from spurdog.models.vision import tower_of
from spurdog.store import checksums
from spurdog.store.manifest import read_whole, weights_size
from spurdog.store.towers import read_tower
from spurdog.weights import archive
from spurdog.weights.checkpoint import TOWER_NAMES, Checkpoint
from spurdog.weights.files import ADAPTER_FILE
from spurdog.weights.named_arrays import Arrays, NamedArrays
from spurdog.weights.packing import packed_pieces, stored_layouts
from spurdog.weights.quantize import Bytes
from spurdog.weights.reader import TensorReader
from spurdog.weights.tower import TowerReader

_Allocate = Callable[[int], Bytes]
_RESTART = "To serve it, load it as a new model."


class Packed(NamedTuple):
    archive: Bytes
    digest: str


def pack_update(
    bundle: Bundle,
    config: Mapping[str, object],
    weights: str | os.PathLike[str] | Arrays,
    allocate: _Allocate,
) -> tuple[Packed, Packed | None]:
    """The language model's archive, and the vision tower's if that changes too."""
    model = PackedModel(replace(bundle.model.spec, lora=False).with_images(None), bundle.model.layouts)
    if isinstance(weights, str | os.PathLike):
        folder = Path(os.path.expanduser(weights))  # noqa: PTH111  (leaves an unknown "~name" alone)
        if (folder / WEIGHTS).is_file():
            return _read_bundle(folder, model, bundle.vision, allocate)
        reader = _open_checkpoint(folder, model)
    elif isinstance(weights, Iterable):
        reader = NamedArrays(weights, config, model.spec)
    else:
        raise ModelError(f"The weights must be a folder or named arrays, not {type(weights).__name__}.")
    _check_layouts(reader, model)
    tower = bundle.vision if any(map(TOWER_NAMES.search, reader.tensors)) else None
    if not (names := _given_parameters(reader, model)) and not tower:
        raise ModelError("The update has none of this model's weights. Give at least one.")
    text = _pack(reader, bundle, names, allocate)
    return text, _pack_tower(reader, tower, config, allocate) if tower else None


def _open_checkpoint(folder: Path, model: PackedModel) -> Checkpoint:
    if not folder.is_dir():
        raise ModelError(f"There is no folder {folder}. Give a checkpoint or a bundle on this machine.")
    if (folder / ADAPTER_FILE).exists():
        raise ModelError(f"{folder} has a LoRA adapter. Merge it first, or load it as an adapter.")
    if not (folder / "config.json").is_file():
        raise ModelError(f"{folder} has no config.json or {MANIFEST}. Save the whole model there.")
    checkpoint = Checkpoint(folder)
    # transformers doesn't save a layer for multi-token prediction. The old one then stays, for drafts.
    _check_spec(folder, replace(checkpoint.spec, has_mtp=False), model.without_mtp.spec)
    return checkpoint


def _check_spec(folder: Path, new: ModelSpec, old: ModelSpec) -> None:
    differing = [each.name for each in fields(old) if getattr(new, each.name) != getattr(old, each.name)]
    if differing:
        raise ModelError(
            f"The model in {folder} differs from this one in its {', '.join(differing)}, so it needs another "
            f"program. {_RESTART}"
        )


def _check_layouts(reader: Checkpoint, model: PackedModel) -> None:
    """Loading the source with the same `weights` must give the same layouts."""
    spec, weight_format = model.without_mtp.spec, model.weight_format
    fresh = None
    if not isinstance(reader, NamedArrays):
        fresh = stored_layouts(spec, reader.stored_layout)
    if (not fresh or fresh.weight_format != weight_format) and weight_format in WEIGHT_FORMATS:
        fresh = PackedModel.preset(spec, weight_format)
    if not fresh or any(layout != model.layouts[name] for name, layout in fresh.layouts.items()):
        raise ModelError(
            f"This model's {weight_format} weights have layouts that the new ones would not get. To update "
            "a model, load it from its unquantized checkpoint."
        )


def _given_parameters(reader: Checkpoint, model: PackedModel) -> set[str]:
    names = set()
    for name, tensors in _parameters(model.spec):
        absent = [each for tensor in tensors for each in reader.absent_names(tensor)]
        if not absent:
            names.add(name)
        elif given := [each for tensor in tensors for each in reader.given_names(tensor)]:
            raise ModelError(f"{given[0]} is packed together with {absent[0]}. Give that too.")
    return names


def _parameters(spec: ModelSpec) -> Iterator[tuple[str, list[Tensor]]]:
    for parameter in spec.parameters:
        yield parameter.name, parameter.weights if isinstance(parameter, Matrix) else parameter.tensors
        if isinstance(parameter, Matrix) and parameter.biased:
            yield parameter.bias_name, parameter.biases


def _pack(reader: TensorReader, old: Bundle, names: Collection[str], allocate: _Allocate) -> Packed:
    """The parameters that aren't among `names` keep their bytes."""
    sizes, memory = old.model.parameter_sizes, allocate(weights_size(old.model))
    header, offsets = archive.header(sizes)
    memory[: len(header)] = np.frombuffer(header, np.uint8)
    for name in sizes.keys() - names:
        memory[offsets[name] :][: sizes[name]] = old.read_weights(offsets[name], sizes[name])
    # It is hashed piece by piece, while that is in the CPU's cache and others are being packed.
    digest, hashed = hashlib.sha256(), 0
    for start, data in packed_pieces(reader, old.model, names):
        memory[start : start + len(data)] = data
        digest.update(memory[hashed : start + len(data)].data)
        hashed = start + len(data)
    digest.update(memory[hashed:].data)
    return Packed(memory, digest.hexdigest())


def _pack_tower(
    reader: Checkpoint, tower: Bundle, config: Mapping[str, object], allocate: _Allocate
) -> Packed:
    if not (family := tower_of(config.get("model_type"))):
        raise ModelError(f"This vision tower came from a GGUF, so it can't be updated. {_RESTART}")
    source = TowerReader(tower.model.spec, family.tensors, reader.tensors, family.prefixes)
    try:
        return _pack(source, tower, tower.model.parameter_sizes, allocate)
    except ModelError as error:
        raise ModelError(f"The new vision tower can't be used. {error} Give all of it, or none.") from error


def _read_bundle(
    folder: Path, model: PackedModel, vision: Bundle | None, allocate: _Allocate
) -> tuple[Packed, Packed | None]:
    manifest = read_whole(folder)
    _check_spec(folder, manifest.model.spec, model.spec)
    tower = read_tower(folder, manifest.model) if vision else None
    if manifest.model.layouts != model.layouts or (vision and tower and tower != vision.model):
        raise ModelError(f"The weights in {folder} have other layouts than this model's. {_RESTART}")

    def read(name: str) -> Packed:
        memory = allocate((folder / name).stat().st_size)
        with (folder / name).open("rb") as file:
            file.readinto(memory.data)
        digest = hashlib.sha256(memory.data).hexdigest()
        if checksums.recorded(manifest.fields).get(name, digest) != digest:
            raise ModelError(f"{folder / name} fails its checksum. Copy or compile the bundle again.")
        return Packed(memory, digest)

    return read(WEIGHTS), read(f"{VISION}/{WEIGHTS}") if tower else None
