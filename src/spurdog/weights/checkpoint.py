"""Reads a Hugging Face checkpoint folder, a slice of a tensor at a time."""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spurdog.core.errors import ModelError
from spurdog.core.files import read_object
from spurdog.core.modules import apply_modules
from spurdog.core.parameters import Tensor
from spurdog.core.spec import LmHead, ModelSpec
from spurdog.models import identify
from spurdog.weights.dense import dense_paths, with_dense_sources
from spurdog.weights.files import weight_files
from spurdog.weights.formats.awq import AwqTensor
from spurdog.weights.formats.gptq import GptqTensor
from spurdog.weights.names import PREFIXES, locate, unread_keys, with_mtp_sources
from spurdog.weights.quantized import AnyTensor, folder_quantization, group_tensors
from spurdog.weights.reader import Floats, WeightReader
from spurdog.weights.stored import StoredTensor, stored_tensors

_log = logging.getLogger(__name__)
_OLDER_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
TOWER_NAMES = re.compile(
    r"(^|\.)(visual|(vision|audio)_(tower|embedder)|embed_(vision|audio)|multi_modal_projector)\."
    r"|(^|\.)(vision_model|connector)\."
)
# Buffers that older releases saved, vision and audio towers, and the heads that a model was pretrained with.
_HARMLESS = re.compile(
    r"(inv_freq|cos_cached|sin_cached|\.attn\.bias|masked_bias|position_ids|token_type_ids|_extra_state)$"
    rf"|{TOWER_NAMES.pattern}"
    r"|(^|\.)(mtp|pooler|cls|lm_head)\."
    r"|^(head\.(dense|norm)\.weight|decoder\.(weight|bias))$"
)
_TASK_HEADS = ("score.", "classifier.", "qa_outputs.")
_COMPARED_VALUES = 1 << 21


class Checkpoint(WeightReader):
    """Constructing one checks every tensor's name, shape and type."""

    def __init__(self, folder: Path) -> None:
        self._folder, fields = folder, read_object(folder / "config.json")
        self._family, spec = identify(fields)
        self._position_offset = self._family.position_offset(self._family.with_defaults(fields))
        tensors = {
            _renamed(name): tensor
            for path in weight_files(folder)
            for name, tensor in stored_tensors(path).items()
        }
        self._tensors = group_tensors(tensors, folder_quantization(folder))
        spec = apply_modules(folder, spec)
        for path in dense_paths(folder, spec):
            self._tensors |= {
                f"{path.parent.name}.{name}": each for name, each in stored_tensors(path).items()
            }
        self._check_task(spec)
        self._sources = dict(with_dense_sources(self._family.tensors, spec))
        if isinstance(spec.head, LmHead) and spec.head.tied and self._find_role("head"):
            if not self._find_role("embedding"):  # Of two tied tensors, some savers keep this one.
                self._sources["embedding"] = self._sources["head"]
            else:
                # As in transformers, a head that differs from the embedding wins over the config.
                self._adopt(replace(spec, head=replace(spec.head, tied=False)))
                spec = spec if self._head_is_embedding() else self.spec
        self._adopt(spec)
        self._check_unused()
        names = self._family.mtp
        if (
            names
            and not spec.is_encoder
            and self._find(f"{names.projection}.weight".format(len(spec.layers)))
        ):
            try:
                whole = replace(spec, has_mtp=True)
                self._sources = dict(with_mtp_sources(self._sources, whole, names))
                self._adopt(whole)
            except (ModelError, ValueError) as error:  # The model is whole without it.
                _log.warning("Leaving out the layer for multi-token prediction. %s", error)
                self._adopt(spec)

    @property
    def spec(self) -> ModelSpec:
        return self._spec

    @property
    def tensors(self) -> Mapping[str, AnyTensor]:
        """All that its files have."""
        return self._tensors

    def absent_names(self, tensor: Tensor) -> list[str]:
        """Those of the stored tensors that it is read from which are not here."""
        place = self._places.get(tensor)
        return [name for name in place.names if not self._find(name)] if place else [tensor.name]

    def given_names(self, tensor: Tensor) -> list[str]:
        place = self._places.get(tensor)
        return list(filter(None, map(self._find, place.names))) if place else []

    def read(self, tensor: Tensor, rows: slice = slice(None)) -> Floats:
        values = super().read(tensor, rows)
        is_offset = tensor.role.endswith("norm") and tensor.role != "gated_norm" and tensor.part == "weight"
        return values + self._family.norm_offset if is_offset else values

    def read_bf16(self, tensor: Tensor, rows: slice) -> NDArray[Any] | None:
        if (source := self._places[tensor].source).convert or source.transposed_heads:
            return None
        name, wanted = self._rows(tensor, rows)
        stored, run = self._stored(name), slice(int(wanted[0]), int(wanted[-1]) + 1)
        is_one_run = len(stored.shape) > 1 and run.stop - run.start == len(wanted)
        if not (isinstance(stored, StoredTensor) and stored.dtype == "bfloat16" and is_one_run):
            return None
        values = stored.rows(run, self._is_transposed(tensor))
        # An exponent of all ones, with either sign. `isfinite` would convert each value.
        if values.view(np.int16).max() >= 0x7F80 or values.view(np.uint16).max() >= 0xFF80:
            raise self._not_finite(name)
        return values

    def _adopt(self, spec: ModelSpec) -> None:
        self._spec, self._places = spec, locate(self._sources, spec, lambda name: bool(self._find(name)))
        for name in self._used():
            if isinstance(stored := self._tensors[name], StoredTensor) and not stored.is_float:
                raise ModelError(
                    f"In {stored.path}, {name} is {stored.dtype}, which its config.json doesn't account for. "
                    "Correct its quantization_config, or use an unquantized checkpoint."
                )
        self._check_shapes()

    def _used(self) -> list[str]:
        return [self._locate(name) for place in self._places.values() for name in place.names]

    def _stored(self, name: str) -> AnyTensor:
        return self._tensors[self._locate(name)]

    def _wrong_shape(self, name: str, expected: list[int]) -> ModelError:
        stored = self._stored(name)
        return ModelError(
            f"In {stored.path}, {self._locate(name)} is {list(stored.shape[:8])}, "
            f"but config.json implies {expected}."
        )

    def _not_finite(self, name: str) -> ModelError:
        where = f"In {self._stored(name).path}, {self._locate(name)}"
        return ModelError(f"{where} holds NaN or infinity. The checkpoint is damaged.")

    def _rows(self, tensor: Tensor, rows: slice) -> tuple[str, NDArray[np.intp]]:
        name, wanted = super()._rows(tensor, rows)
        return name, wanted + self._skipped_rows(tensor)

    def _stored_shape(self, tensor: Tensor) -> tuple[int, ...]:
        height, *rest = super()._stored_shape(tensor)
        return height + self._skipped_rows(tensor), *rest

    def _skipped_rows(self, tensor: Tensor) -> int:
        return self._position_offset if tensor.role == "positions" else 0

    def _is_transposed(self, tensor: Tensor) -> bool:
        is_matrix = len(tensor.shape) == 2 and tensor.layer is not None
        if self._family.transposed and is_matrix:
            # These formats store every linear layer in the same way, however its floats were stored.
            return not isinstance(self._stored(self._places[tensor].names[0]), AwqTensor | GptqTensor)
        return super()._is_transposed(tensor)

    def _find(self, name: str) -> str | None:
        return next((prefix + name for prefix in PREFIXES if prefix + name in self._tensors), None)

    def _find_role(self, role: str) -> str | None:
        modules = self._family.tensors[role]
        found = (
            self._find(f"{each}.weight") for each in (modules if isinstance(modules, tuple) else [modules])
        )
        return next(filter(None, found), None)

    def _locate(self, name: str) -> str:
        if found := self._find(name):
            return found
        raise ModelError(f"No file in {self._folder} has the tensor {name}, which its config.json calls for.")

    def _head_is_embedding(self) -> bool:
        [embedding], [head] = self.spec.embedding_matrix.weights, self.spec.head_matrix.weights
        step = max(1, _COMPARED_VALUES // self.spec.hidden_size)
        slices = (slice(at, at + step) for at in range(0, self.spec.vocab_size, step))
        return all(np.array_equal(self.read(embedding, rows), self.read(head, rows)) for rows in slices)

    def _check_task(self, spec: ModelSpec) -> None:
        head = next((name for name in self._tensors if name.startswith(_TASK_HEADS)), None)
        if head and not spec.is_encoder and not self._find_role("head"):
            raise ModelError(
                f"{self._folder} has the classification head {head[:100]!r}, but its config.json "
                "names no sequence classifier. Correct its architectures, or use a causal LM."
            )

    def _check_unused(self) -> None:
        """A tensor in a layer or a module that we run would change its result, so it can't be left out."""
        used = {*self._used(), *filter(None, map(self._find, unread_keys(self._sources, self.spec)))}
        if not self.spec.is_encoder:
            used |= set(filter(None, [self._find_role("head")]))
        scopes = set(map(_scope, used))
        unused = [name for name in self._tensors if name not in used]
        for name in unused:
            if _scope(name) in scopes and not self._changes_nothing(name):
                raise ModelError(
                    f"{self._tensors[name].path} has the tensor {name[:200]!r}, which its config.json "
                    "doesn't call for. Correct the config (such as attention_bias), or use another model."
                )
        others = [name for name in unused if _scope(name) not in scopes and not self._is_in_mtp_layer(name)]
        if others := [name for name in others if not _HARMLESS.search(name)]:
            _log.warning(
                "Leaving out tensors of %s that its config.json doesn't call for: %r and %d more.",
                *(self._folder, others[0][:200], len(others) - 1),
            )

    def _is_in_mtp_layer(self, name: str) -> bool:
        """Some families keep their layers for multi-token prediction after the last."""
        return f"{_scope(name)}.eh_proj.weight" in self._tensors

    def _changes_nothing(self, name: str) -> bool:
        if _HARMLESS.search(name) and _scope(name).rpartition(".")[2] != "lm_head":
            return True
        return name.endswith(".bias") and _is_zero(self._tensors[name])


def _renamed(name: str) -> str:
    older = next((older for older in _OLDER_NAMES if name.endswith(older)), "")
    return name.removesuffix(older) + _OLDER_NAMES.get(older, "")


def _scope(name: str) -> str:
    """The layer that a tensor is in, or else its module."""
    layer = re.match(r".*?\.\d+(?=\.)", name)
    return layer[0] if layer else name.rpartition(".")[0]


def _is_zero(bias: AnyTensor) -> bool:
    if not isinstance(bias, StoredTensor):
        return False
    is_vector = bias.is_float and len(bias.shape) == 1 and 0 < bias.shape[0] <= _COMPARED_VALUES
    return is_vector and not np.asarray(bias.read((slice(None),))).tobytes().strip(b"\0")
