"""Reads a vision tower for the packer, from a checkpoint or from llama.cpp's mmproj file."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from spurdog.core.errors import ModelError
from spurdog.core.files import read_object, read_optional_object
from spurdog.core.parameters import Tensor
from spurdog.core.spec import ModelSpec
from spurdog.models.common.config import Config
from spurdog.models.vision import TOWERS, tower_of
from spurdog.models.vision.tower import Tensors, Tower, stored
from spurdog.weights.files import PROCESSOR_FILES
from spurdog.weights.gguf.header import Header
from spurdog.weights.gguf.tensors import GgufTensor
from spurdog.weights.reader import Floats, Quantized, Stored
from spurdog.weights.stored import StoredTensor


class TowerReader:
    """Its tensors are small, so each is read whole, as floats."""

    def __init__(
        self, spec: ModelSpec, sources: Tensors, files: Mapping[str, Stored], prefixes: tuple[str, ...]
    ) -> None:
        self.spec, self._sources, self._files, self._prefixes = spec, sources, files, prefixes

    def read(self, tensor: Tensor, rows: slice = slice(None)) -> Floats:
        source = self._sources[tensor.role]
        try:
            values = (
                stored(self._get, source, tensor)
                if isinstance(source, str)
                else source(self._get, tensor, self.spec)
            )
        except ValueError as error:
            raise ModelError(f"Its {tensor.name} can't be used: {error}.") from error
        # A patch's weights and a table of positions have more axes in a file.
        if values.size != math.prod(tensor.shape) or (values.ndim == 2 and values.shape != tensor.shape):
            raise ModelError(
                f"Its {tensor.name} is {list(values.shape)}, but its config implies {list(tensor.shape)}."
            )
        values = np.ascontiguousarray(values.reshape(tensor.shape)[rows])
        if not np.isfinite(values).all():
            raise ModelError(f"Its {tensor.name} holds NaN or infinity.")
        return values

    def read_bf16(self, tensor: Tensor, rows: slice) -> None:
        return None

    def stored_layout(self, tensor: Tensor) -> None:
        return None

    def read_quantized(self, tensor: Tensor, rows: slice) -> Quantized:
        raise TypeError("It keeps no tensor as it is stored.")

    def _get(self, name: str) -> Floats:
        found = next(
            (self._files[each + name] for each in self._prefixes if each + name in self._files), None
        )
        if found is None:
            raise ModelError(f"It lacks the tensor {name}.")
        if isinstance(found, StoredTensor):
            if not found.is_float:
                raise ModelError(f"Its {name} is {found.dtype}.")
            return np.asarray(found.read(()), np.float32)
        return found.floats(slice(0, math.prod(found.shape[:-1]))).reshape(found.shape)


class FoundTower(NamedTuple):
    family: Tower
    reader: TowerReader
    processor: dict[str, Any]
    """The image processor's settings, by transformers' names."""


def checkpoint_tower(folder: Path, text: ModelSpec, tensors: Mapping[str, Stored]) -> FoundTower | None:
    config = Config(read_object(folder / "config.json"))
    family = tower_of(config.get("model_type"))
    if not family or config.get("vision_config") is None:
        return None
    older, newer = (read_optional_object(folder / name) for name in PROCESSOR_FILES)
    reader = TowerReader(_read_spec(family, config, text), family.tensors, tensors, family.prefixes)
    return FoundTower(family, reader, dict(Config(newer).section("image_processor").fields) or older)


def gguf_tower(header: Header, text_header: Header, text: ModelSpec) -> FoundTower | None:
    """None if it is another model's."""
    architecture = text_header.get("general.architecture", str)
    fields = {
        name.removeprefix("clip.").removeprefix("vision."): each for name, each in header.fields.items()
    }
    if fields.get("projection_dim") != text.hidden_size:
        return None
    kind = header.fields.get("clip.vision.projector_type", fields.get("projector_type"))
    if not (family := next((each for each in TOWERS if each.projector_type == kind), None)):
        raise ModelError(f"{header.name} has the projector type {kind!r:.80}, which is not supported.")
    tensors = {name: GgufTensor(header, name, each) for name, each in header.tensors.items()}
    hidden, up = fields.get("embedding_length"), tensors.get("v.blk.0.ffn_up.weight")
    if up and up.shape[0] == hidden != up.shape[-1]:  # Early converters swapped the two names.
        swapped = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
        tensors = {
            ".".join(swapped.get(word, word) for word in name.split(".")): each
            for name, each in tensors.items()
        }
    shapes = {name: list(each.shape) for name, each in tensors.items()}
    usual = {
        "hidden_size": hidden,
        "intermediate_size": shapes.get("v.blk.0.ffn_up.weight", [None])[0],
        "num_hidden_layers": fields.get("block_count"),
        "num_attention_heads": fields.get("attention.head_count"),
        "layer_norm_eps": fields.get("attention.layer_norm_epsilon"),
        **{name: fields.get(name) for name in ("image_size", "patch_size")},
    }
    of_text = {
        "rope.dimension_sections": text_header.fields.get(f"{architecture}.rope.dimension_sections"),
        "has_per_layer_embedding": bool(text.embedding.per_layer),
    }
    try:
        config = Config(family.from_gguf(Config(fields | shapes | of_text), usual))
    except (LookupError, TypeError, ArithmeticError) as error:
        raise header.damaged("its metadata doesn't describe a vision tower") from error
    processor: dict[str, Any] = {name: fields[name] for name in ("image_mean", "image_std") if name in fields}
    if "preproc_image_size" in fields:
        processor["size"] = {"longest_edge": fields["preproc_image_size"]}
    return FoundTower(
        family, TowerReader(_read_spec(family, config, text), family.gguf_tensors, tensors, ("",)), processor
    )


def _read_spec(family: Tower, config: Config, text: ModelSpec) -> ModelSpec:
    try:
        return family.read_spec(config, text)
    except (ValueError, ArithmeticError) as error:
        raise ModelError(f"Its config is out of range: {error}.") from error
