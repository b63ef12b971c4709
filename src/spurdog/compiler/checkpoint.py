"""Reads a Hugging Face checkpoint folder, a slice of a tensor at a time."""

from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches numpy bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from spurdog.compiler.families import identify
from spurdog.compiler.sources import weight_files
from spurdog.compiler.weights import Floats, Stored, place_in_stack
from spurdog.core.errors import ModelError
from spurdog.core.files import read_object

_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")
# What comes before a module's name depends on the class that the model was saved from.
_PREFIXES = (
    "model.",
    "",
    "transformer.",
    "bert.",
    "roberta.",
    "language_model.",
    "language_model.model.",
    "model.language_model.",
)


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._family, self.shape = identify(read_object(folder / "config.json"))
        self._homes: dict[str, Path] = {}
        for path in weight_files(folder):
            try:
                with safe_open(path, "numpy") as file:
                    self._homes |= dict.fromkeys(file.keys(), path)
            except (SafetensorError, OSError) as error:
                raise ModelError(f"{path} is truncated or damaged ({error}). Fetch it again.") from error

    def read(
        self,
        role: str,
        size: tuple[int, ...],
        *,
        layer: int = 0,
        part: str = "weight",
        rows: slice = slice(None),
    ) -> Floats:
        if self.shape.encoder and role in ("attention_norm", "final_norm"):
            layer = self.shape.layers if role == "final_norm" else layer
            role = "attention_norm" if layer else "first_norm"
        module = self._family.tensors[role]
        name = self._find(f"{module.format(layer, before=layer - 1)}.{part}")
        offset, height = place_in_stack(self._family.tensors, role, self.shape, size[0])
        if role == "positions":
            offset, height = self._family.unused_positions, height + self._family.unused_positions
        first, last = (offset + bound for bound in rows.indices(size[0])[:2])
        transposed = self._family.transposed and len(size) == 2 and "{}" in module
        expected, path = [height, *size[1:]][:: -1 if transposed else 1], self._homes[name]
        # Opened each time, so that the pages already read don't stay in this process.
        with safe_open(path, "numpy") as file:
            tensor = file.get_slice(name)
            if tensor.get_shape() != expected:
                raise ModelError(
                    f"In {path}, {name} is {tensor.get_shape()}, but config.json implies {expected}."
                )
            if tensor.get_dtype() not in _FLOAT_TYPES:
                raise ModelError(f"In {path}, {name} is {tensor.get_dtype()}. Use an unquantized checkpoint.")
            found = tensor[:, first:last].T if transposed else tensor[first:last]
        values = np.ascontiguousarray(found, np.float32)
        if not np.isfinite(values).all():
            raise ModelError(f"In {path}, {name} holds NaN or infinity. The checkpoint is damaged.")
        return values + self._family.gain_offset if role.endswith("norm") and part == "weight" else values

    def stored_bits(self, role: str, layer: int = 0) -> None:
        return None

    def read_stored(self, role: str, size: tuple[int, ...], *, layer: int, rows: slice) -> Stored:
        raise TypeError("A checkpoint's tensors are floats.")

    def _find(self, name: str) -> str:
        for prefix in _PREFIXES:
            if prefix + name in self._homes:
                return prefix + name
        raise ModelError(f"No file in {self._folder} has the tensor {name}, which its config.json calls for.")
