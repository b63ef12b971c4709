"""Reads a GGUF's tensors for the packer."""

import logging
import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from gguf.constants import GGML_QUANT_SIZES
from gguf.constants import GGMLQuantizationType as Kind
from gguf.quants import dequantize
from numpy.typing import NDArray

from spurdog.core.errors import ModelError
from spurdog.core.layouts import Layout, PackedModel
from spurdog.core.parameters import Tensor, qualified
from spurdog.core.spec import Attention, Branch, ModelSpec, Rope
from spurdog.weights.formats import GGUF_FORMATS
from spurdog.weights.gguf.header import Header, StoredTensor
from spurdog.weights.gguf.metadata import read_spec
from spurdog.weights.gguf.names import SOURCES
from spurdog.weights.gguf.pooling import head_sources
from spurdog.weights.names import locate, unread_keys
from spurdog.weights.packing import stored_layouts
from spurdog.weights.reader import Floats, Quantized, WeightReader

_log = logging.getLogger(__name__)
_ROPE_FACTORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")


@dataclass(frozen=True)
class GgufTensor:
    header: Header
    name: str
    tensor: StoredTensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.size

    @property
    def layout(self) -> Layout | None:
        found = GGUF_FORMATS.get(self.tensor.kind.name)
        return found.layout if found else None

    @property
    def quantization(self) -> str | None:
        return self.tensor.kind.name if GGML_QUANT_SIZES[self.tensor.kind][0] > 1 else None

    def floats(self, rows: slice, transposed: bool = False) -> Floats:
        assert not transposed, "The converter has transposed what needs it."
        return np.asarray(dequantize(self._bytes(rows), self.tensor.kind), np.float32).reshape(
            -1, self.shape[-1]
        )

    def quantized(self, rows: slice) -> Quantized:
        return GGUF_FORMATS[self.tensor.kind.name].unpack(self._bytes(rows))

    def _bytes(self, rows: slice) -> NDArray[np.uint8]:
        tensor = self.tensor
        data = np.empty((rows.stop - rows.start, tensor.row_bytes), np.uint8)
        # Not mapped, so that the pages already read don't stay in this process.
        with Path(tensor.file).open("rb") as file:
            file.seek(tensor.start + int(rows.start) * tensor.row_bytes)
            if file.readinto(data.data) != data.size:
                raise self.header.damaged(f"{self.name} is cut short")
        return data


class GgufReader(WeightReader):
    """Constructing one checks all that the header can tell. Only `spec` and reading need the files.

    The converter has already added any 1 to the norms, and worked out the recurrent layers' decay rates.
    """

    def __init__(self, header: Header) -> None:
        self._header, self._architecture = header, header.get("general.architecture", str)
        self._gguf, self._header_spec = read_spec(header)
        """The spec without RoPE's factors."""
        self._sources = {**SOURCES, **self._gguf.tensors, **head_sources(header, self._header_spec)}
        self._adopt(spec := self._header_spec)
        layer = len(spec.layers)
        if f"blk.{layer}.nextn.eh_proj.weight" in header.tensors and not spec.is_encoder:
            # It has two norms, even in a family whose other layers have one.
            self._sources |= {qualified(role, layer): SOURCES[role] for role in ("mlp_norm", "experts_norm")}
            try:
                self._adopt(replace(spec, has_mtp=True))
            except (ModelError, ValueError) as error:  # The model is whole without it.
                _log.warning("Leaving out the layer for multi-token prediction. %s", error)
                self._adopt(spec)

    def _adopt(self, spec: ModelSpec) -> None:
        self._header_spec, self._places = spec, locate(self._sources, spec, self._header.tensors.__contains__)
        self._check_shapes()
        self._check_tensors()

    @cached_property
    def spec(self) -> ModelSpec:
        def scaled(branch: Branch) -> Branch:
            if not (isinstance(branch, Attention) and branch.rope and any(branch.rope.frequencies)):
                return branch
            if self._gguf.local_rope and branch.sliding_window:
                return branch
            return replace(branch, rope=self._with_factors(branch.rope))

        try:
            return self._header_spec.map_branches(scaled)
        except ValueError as error:
            raise self._header.damaged(f"its RoPE's {error}") from error

    def default_layouts(self) -> PackedModel:
        return stored_layouts(self._header_spec, self.stored_layout)

    def _with_factors(self, rope: Rope) -> Rope:
        def divided(name: str) -> tuple[float, ...]:
            count = len(rope.frequencies)
            if self._stored(name).shape != (count,):
                raise self._wrong_shape(name, [count])
            factors = self._stored(name).floats(slice(0, 1))[0]
            if not factors.min() > 0:
                raise self._header.damaged(f"{name} is not positive")
            with np.errstate(over="ignore"):
                frequencies = np.array(rope.frequencies, np.float32) / factors
            if not np.isfinite([factors, frequencies]).all():
                raise self._not_finite(name)
            return tuple(frequencies.tolist())

        header, prefix, (fixed, short, long) = (
            self._header,
            f"{self._architecture}.rope.scaling",
            _ROPE_FACTORS,
        )
        factor = rope.attention_factor * header.get(f"{prefix}.attn_factor", float, 1.0)
        if fixed in header.tensors:
            return Rope(divided(fixed), factor)
        if short in header.tensors or long in header.tensors:
            return Rope(
                divided(short), factor, divided(long), header.get(f"{prefix}.original_context_length", int)
            )
        return replace(rope, attention_factor=factor)

    def _stored(self, name: str) -> GgufTensor:
        if name not in self._header.tensors:
            raise self._header.damaged(f"it has no tensor {name}")
        return GgufTensor(self._header, name, self._header.tensors[name])

    def _wrong_shape(self, name: str, expected: list[int]) -> ModelError:
        return self._header.damaged(
            f"{name} is {list(self._stored(name).shape)}, but its metadata implies {expected}"
        )

    def _not_finite(self, name: str) -> ModelError:
        return self._header.damaged(f"{name} holds NaN or infinity")

    def _rows(self, tensor: Tensor, rows: slice) -> tuple[str, NDArray[np.intp]]:
        if not (self._gguf.interleaved_rope and tensor.role in ("query", "key")):
            return super()._rows(tensor, rows)
        name, every = super()._rows(tensor, slice(0, tensor.shape[0]))
        spec = self._header_spec
        head_dim = dict(spec.attentions + (spec.mtp.attentions if spec.mtp else []))[
            tensor.layer or 0
        ].head_dim
        return name, every.reshape(-1, head_dim // 2, 2).swapaxes(1, 2).ravel()[rows]

    def _check_tensors(self) -> None:
        known = {name for place in self._places.values() for name in place.names}
        known |= {*_ROPE_FACTORS, *unread_keys(self._sources, self._header_spec)}
        known |= {"output.weight"} if self._header_spec.is_encoder else set()
        layers = len(self._header_spec.layers)
        # Layers for multi-token prediction follow the last.
        unused = range(
            layers, layers + self._header.get(f"{self._architecture}.nextn_predict_layers", int, 0)
        )
        for name, tensor in self._header.tensors.items():
            if (layer := re.match(r"blk\.(\d+)\.", name)) and int(layer[1]) in unused and name not in known:
                continue
            if name not in known:
                raise ModelError(
                    f"{self._header.name} has the tensor {name}, which {self._architecture} models don't. "
                    "This variant is not supported."
                )
            values, length = GGML_QUANT_SIZES[tensor.kind]
            if not _can_dequantize(tensor.kind, length) or (values > 1 and len(tensor.size) == 1):
                raise ModelError(
                    f"In {tensor.file}, {name} is {tensor.kind.name}, which is not supported there. "
                    "Use another quantization, such as Q8_0, Q4_0 or Q4_K_M."
                )


def _can_dequantize(kind: Kind, block_bytes: int) -> bool:
    try:
        dequantize(np.zeros((1, block_bytes), np.uint8), kind)
    except NotImplementedError:
        return False
    return True
