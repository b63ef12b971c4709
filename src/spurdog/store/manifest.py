"""Reads and writes `manifest.json`, in a bundle or in an entry of the cache."""

import functools
import json
import struct
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ConfigDict, TypeAdapter, ValidationError

from spurdog.core.bundle import MANIFEST, WEIGHTS, Program
from spurdog.core.errors import ModelError
from spurdog.core.files import read_object
from spurdog.core.layouts import LAYOUTS, PackedModel
from spurdog.core.spec import ModelSpec
from spurdog.store import checksums, manifest_v1
from spurdog.weights import archive
from spurdog.weights.files import text_files

FORMAT_VERSION = 2
_AGAIN = "Copy or compile the bundle again."
T = TypeVar("T")


@dataclass(frozen=True)
class Manifest:
    model: PackedModel
    fields: Mapping[str, Any]
    """All that the file has, such as `source` and `pinned_target`."""


def write_manifest(folder: Path, model: PackedModel, **more: object) -> None:
    """Write it last, since it has the checksums of the files beside it."""
    fields = {
        "format_version": FORMAT_VERSION,
        **more,
        **layout_fields(model),
        "spec": spec_fields(model.spec),
    }
    fields[checksums.FIELD] = checksums.checksums_of(folder, fields)
    (folder / MANIFEST).write_text(json.dumps(fields, indent=2) + "\n")


def layout_fields(model: PackedModel) -> dict[str, Any]:
    """The commonest layout, and the tensors that have another."""
    [(usual, _)] = Counter(model.layouts.values()).most_common(1)
    others = {name: layout.name for name, layout in model.layouts.items() if layout != usual}
    return {"layout": usual.name, "tensor_layouts": others}


def spec_fields(spec: ModelSpec) -> dict[str, Any]:
    """Each distinct layer is written once, and `layer_order` has its number for each of the model's."""
    numbers = {layer: number for number, layer in enumerate(dict.fromkeys(spec.layers))}
    return {
        **asdict(replace(spec, layers=tuple(numbers))),
        "layer_order": [numbers[layer] for layer in spec.layers],
    }


def read_manifest(folder: Path) -> Manifest:
    """Of any format version."""
    path = folder / MANIFEST
    fields = read_object(path)
    version, layout = fields.get("format_version"), fields.get("layout")
    if type(version) is not int or version < 1 or not isinstance(layout, str):
        raise ModelError(f"{path} is not a spurdog manifest. {_AGAIN}")
    if version > FORMAT_VERSION:
        raise ModelError(f"{folder} has format {version}, which is too new. Upgrade spurdog.")
    try:
        model = manifest_v1.read_model(fields) if version == 1 else _read_model(folder, fields)
        weights_size(model)  # Its sizes must fit an archive.
        return Manifest(model, fields)
    except ValidationError as error:
        # A branch is tried as each kind, and only the right kind gets as far as checking its values.
        first = min(error.errors(), key=lambda each: each["type"] != "value_error")
        cause = f"{'.'.join(map(str, first['loc'][1:]))}: {first['msg']}"
        raise ModelError(f"The model in {path} is damaged ({cause:.300}). {_AGAIN}") from error
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, struct.error) as error:
        raise ModelError(f"The model in {path} is damaged ({error!s:.300}). {_AGAIN}") from error


def read_whole(folder: Path) -> Manifest:
    """`read_manifest`, after checking that the files beside it are complete."""
    manifest = read_manifest(folder)
    if manifest.model.spec.projector:
        raise ModelError(f"{folder} is a vision tower. Give the folder that it is in.")
    check_weights(folder, manifest.model)
    text_files(folder)
    return manifest


def check_weights(folder: Path, model: PackedModel) -> None:
    weights = folder / WEIGHTS
    found, expected = weights.stat().st_size if weights.is_file() else 0, weights_size(model)
    if found != expected:
        raise ModelError(f"{weights} has {found:,} bytes but should have {expected:,}. {_AGAIN}")


def read_program(folder: Path) -> Program | None:
    """What the manifest says of the VMFB beside it, if this version can use that."""
    try:
        return _parse(Program, read_object(folder / MANIFEST).get("program"))
    except (ModelError, ValidationError):
        return None


def weights_size(model: PackedModel) -> int:
    return archive.file_size(model.parameter_sizes)


def _read_model(folder: Path, fields: Mapping[str, Any]) -> PackedModel:
    stored = dict(fields["spec"])
    order, spec = stored.pop("layer_order"), _parse(ModelSpec, stored)
    layers = dict(enumerate(spec.layers))
    spec = replace(spec, layers=tuple(layers[number] for number in order))
    if spec.first_layer:
        raise ValueError("its layers don't start from 0")
    if spec.lora or spec.images or (not spec.projector and spec != spec.with_images(None)):
        raise ValueError("it has settings that are chosen at start-up")
    tensors = (tensor.name for matrix in spec.matrices for tensor in matrix.weights)
    names = {tensor: fields["tensor_layouts"].get(tensor, fields["layout"]) for tensor in tensors}
    if unknown := set(names.values()) - LAYOUTS.keys():
        raise ModelError(f"{folder} has the layout {unknown.pop()!r:.80}, which is too new. Upgrade spurdog.")
    return PackedModel(spec, {tensor: LAYOUTS[name] for tensor, name in names.items()})


def _parse(kind: type[T], value: object) -> T:
    # Strict mode takes a list for a tuple, and an object for a dataclass, only from JSON text.
    parsed: tuple[T] = _adapter(kind).validate_json(json.dumps([value]))  # type: ignore[arg-type]
    return parsed[0]


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    # A dataclass can't be given a config, but inherits its container's.
    return TypeAdapter(tuple[kind], config=ConfigDict(strict=True, extra="forbid"))
