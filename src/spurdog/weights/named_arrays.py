"""Reads a trainer's arrays, which have a checkpoint's names, as some or all of a model's tensors."""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from reprlib import repr as brief
from typing import Any

from spurdog.core.errors import ModelError
from spurdog.core.spec import LmHead, ModelSpec
from spurdog.models import family_of
from spurdog.weights.checkpoint import Checkpoint
from spurdog.weights.dense import with_dense_sources
from spurdog.weights.dlpack import to_numpy
from spurdog.weights.names import locate, unread_keys, with_mtp_sources
from spurdog.weights.stored import StoredTensor

Arrays = Mapping[str, Any] | Iterable[tuple[str, Any]]


class NamedArrays(Checkpoint):
    """Constructing one checks every array's name, shape and type."""

    def __init__(self, arrays: Arrays, config: Mapping[str, Any], spec: ModelSpec) -> None:
        self._family, self._tensors = family_of(config), {**_tensors_of(arrays)}
        self._position_offset = self._family.position_offset(self._family.with_defaults(config))
        self._sources = dict(with_dense_sources(self._family.tensors, spec))
        if spec.has_mtp and self._family.mtp:
            self._sources = dict(with_mtp_sources(self._sources, spec, self._family.mtp))
        else:
            spec = replace(spec, has_mtp=False)
        tied_head = isinstance(spec.head, LmHead) and spec.head.tied and self._find_role("head")
        if tied_head and not self._find_role("embedding"):
            self._sources["embedding"] = self._sources["head"]
        elif tied_head:
            assert isinstance(spec.head, LmHead)
            self._adopt(replace(spec, head=replace(spec.head, tied=False)))
            if not self._head_is_embedding():
                raise ModelError(
                    f"{tied_head} differs from the embedding, but this model ties the two. Give only one."
                )
        self._adopt(spec)
        used = {*self._used(), tied_head, *map(self._find, unread_keys(self._sources, spec))}
        for name in self._tensors:
            if name not in used and not (self._changes_nothing(name) or self._is_in_mtp_layer(name)):
                known = [each for place in self._places.values() for each in place.names]
                [example] = difflib.get_close_matches(name[-200:], known, n=1, cutoff=0)
                raise ModelError(
                    f"This model has no tensor named {name[:200]!r}. Use its checkpoint's names, such as "
                    f"{example!r}, and merge any LoRA adapter first."
                )

    def _adopt(self, spec: ModelSpec) -> None:
        self._spec, self._places = spec, locate(self._sources, spec, lambda name: bool(self._find(name)))
        for name in self._used():
            if isinstance(stored := self._tensors[name], StoredTensor) and not stored.is_float:
                raise ModelError(f"{name} is {stored.dtype}. Give bfloat16, float16, float32 or float64.")
        self._check_shapes(tensor for tensor in self._places if not self.absent_names(tensor))

    def _used(self) -> list[str]:
        return [name for tensor in self._places for name in self.given_names(tensor)]

    def _wrong_shape(self, name: str, expected: list[int]) -> ModelError:
        shape = list(self._stored(name).shape[:8])
        return ModelError(f"{self._locate(name)} is {shape}, but this model's is {expected}.")

    def _not_finite(self, name: str) -> ModelError:
        return ModelError(f"{self._locate(name)} holds NaN or infinity. Training may have diverged.")


def _tensors_of(arrays: Arrays) -> dict[str, StoredTensor]:
    tensors = {}
    for pair in arrays.items() if isinstance(arrays, Mapping) else arrays:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise ModelError(f"Each of the weights must be a name and an array, not {brief(pair)}.")
        name, value = pair
        if name in tensors:
            raise ModelError(f"{name[:200]} is given twice. Keep one.")
        if not hasattr(value, "__dlpack__"):
            raise ModelError(f"{name[:200]} is a {type(value).__name__}. Give a numpy or DLPack array.")
        try:
            array = to_numpy(value)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise ModelError(
                f"{name[:200]} can't be read ({error}). Give it as floats on the CPU."
            ) from error
        array = array.reshape(array.shape or 1)
        tensors[name] = StoredTensor(Path(name), array.shape, array.dtype.name, array.__getitem__)
    return tensors
