"""A GGUF's tensors, as the packer's `Weights`."""

import math
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
from gguf.constants import GGML_QUANT_SIZES
from gguf.constants import GGMLQuantizationType as Kind
from gguf.quants import dequantize
from numpy.typing import NDArray

from spurdog.compiler.gguf.architectures import read_shape
from spurdog.compiler.gguf.header import Header, Tensor
from spurdog.compiler.layouts import GROUP, INT8, Layout
from spurdog.compiler.packing import exact_layout
from spurdog.compiler.weights import Floats, Stored, place_in_stack
from spurdog.core.errors import ModelError
from spurdog.core.shape import Shape

_STORED_BITS = {Kind.Q4_0: 4, Kind.Q8_0: 8}
# llama.cpp puts these architectures' rotary partners side by side.
_INTERLEAVED = ("llama", "smollm3")
_FACTORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")


class GgufWeights:
    """Making one checks all that the header can tell. Only `shape` and reading need the files."""

    def __init__(self, header: Header) -> None:
        self._header, self.outline = header, read_shape(header)
        """The shape without RoPE's factors."""
        self._architecture = header.get("general.architecture", str)
        self._modules = _modules(header, self.outline)
        self._check_tensors()

    @cached_property
    def shape(self) -> Shape:
        shape = self.outline
        if not shape.ropes:
            return shape
        rope, prefix = shape.ropes[0], f"{self._architecture}.rope.scaling"

        def divided(name: str) -> tuple[float, ...]:
            size = (shape.rotary_pairs,)
            factors = self._floats(name, self._rows(name, size, 0, size[0]))
            if factors.min() <= 0:
                raise self._header.damaged(f"{name} is not positive")
            return tuple((np.array(rope.frequencies, np.float32) / factors).tolist())

        fixed, short, long = _FACTORS
        if fixed in self._header.tensors:
            rope = replace(rope, frequencies=divided(fixed))
        elif short in self._header.tensors or long in self._header.tensors:
            trained = self._header.get(f"{prefix}.original_context_length", int)
            rope = replace(
                rope, frequencies=divided(short), long_frequencies=divided(long), long_after=trained
            )
        gain = rope.gain * self._header.get(f"{prefix}.attn_factor", float, 1.0)
        if not (0 < gain < math.inf and 0 < shape.attention_scale < math.inf):
            raise self._header.damaged("its attention's scale is not a positive number")
        return replace(shape, ropes=(replace(rope, gain=gain), *shape.ropes[1:]))

    def own_layout(self) -> Layout:
        """The one that keeps Q8_0 and Q4_0 as they are. With neither, the transform's accuracy is free."""
        if any(tensor.kind in _STORED_BITS for tensor in self._header.tensors.values()):
            return exact_layout(self.outline, self.stored_bits)
        return INT8

    def read(
        self,
        role: str,
        size: tuple[int, ...],
        *,
        layer: int = 0,
        part: str = "weight",
        rows: slice = slice(None),
    ) -> Floats:
        # The converter has already added Gemma's 1 to its norms, and transposed GPT-2's matrices.
        name = self._name(role, layer, part)
        return self._floats(name, self._role_rows(name, role, size, rows))

    def stored_bits(self, role: str, layer: int = 0) -> int | None:
        return _STORED_BITS.get(self._tensor(self._name(role, layer)).kind)

    def read_stored(self, role: str, size: tuple[int, ...], *, layer: int, rows: slice) -> Stored:
        name = self._name(role, layer)
        data = self._role_rows(name, role, size, rows)
        blocks = data.reshape(len(data), size[1] // GROUP, -1)
        scales, values = np.ascontiguousarray(blocks[..., :2]).view(np.float16)[..., 0], blocks[..., 2:]
        if self._tensor(name).kind == Kind.Q4_0:
            values = np.concatenate([values & 15, values >> 4], axis=-1) - np.uint8(8)
        self._check_finite(name, scales)
        return Stored(values.view(np.int8).reshape(len(data), -1), scales)

    def _name(self, role: str, layer: int, part: str = "weight") -> str:
        return f"{self._modules[role].format(layer)}.{part}"

    def _tensor(self, name: str) -> Tensor:
        if name not in self._header.tensors:
            raise self._header.damaged(f"it has no tensor {name}")
        return self._header.tensors[name]

    def _role_rows(self, name: str, role: str, size: tuple[int, ...], rows: slice) -> NDArray[np.uint8]:
        offset, height = place_in_stack(self._modules, role, self.outline, size[0])
        wanted = np.arange(size[0])[rows]
        if role in ("query", "key") and self._architecture in _INTERLEAVED:
            wanted = (
                np.arange(size[0]).reshape(-1, self.outline.head_size // 2, 2).swapaxes(1, 2).ravel()[rows]
            )
        first, last = int(wanted.min()), int(wanted.max()) + 1
        return self._rows(name, (height, *size[1:]), offset + first, offset + last)[wanted - first]

    def _rows(self, name: str, size: tuple[int, ...], first: int, last: int) -> NDArray[np.uint8]:
        tensor = self._tensor(name)
        if tensor.size != size:
            raise self._header.damaged(
                f"{name} is {list(tensor.size)}, but its metadata implies {list(size)}"
            )
        data = np.empty((last - first, tensor.row_bytes), np.uint8)
        # Not mapped, so that the pages already read don't stay in this process.
        with Path(tensor.file).open("rb") as file:
            file.seek(tensor.start + first * tensor.row_bytes)
            if file.readinto(data.data) != data.size:
                raise self._header.damaged(f"{name} is cut short")
        return data

    def _floats(self, name: str, data: NDArray[np.uint8]) -> Floats:
        tensor = self._tensor(name)
        with np.errstate(all="ignore"):
            values = np.asarray(dequantize(data, tensor.kind), np.float32).reshape(-1, *tensor.size[1:])
        self._check_finite(name, values)
        return values

    def _check_finite(self, name: str, values: Floats | NDArray[np.float16]) -> None:
        if not np.isfinite(values).all():
            raise self._header.damaged(f"{name} holds NaN or infinity")

    def _check_tensors(self) -> None:
        shape, needed = self.outline, set()
        biased = {"output": shape.output_bias}
        biased |= dict.fromkeys(("query", "key", "value"), shape.qkv_bias)
        biased |= dict.fromkeys(("gate", "up", "down"), shape.mlp_bias)
        for role in self._modules:
            parts = ("weight", "bias")[: 1 + biased.get(role, shape.layer_norm and role.endswith("norm"))]
            needed |= {self._name(role, layer, part) for layer in range(shape.layers) for part in parts}
        for name in sorted(needed):
            self._tensor(name)
        for name, tensor in self._header.tensors.items():
            if name not in needed and name not in _FACTORS:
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


def _modules(header: Header, shape: Shape) -> dict[str, str]:
    """For each role that the model has. `{}` is the layer. Roles that share one are stacked."""
    fused = "blk.0.attn_qkv.weight" in header.tensors
    layer = {role: "attn_qkv" if fused else f"attn_{role[0]}" for role in ("query", "key", "value")}
    if shape.gated:
        layer["gate"] = "ffn_gate" if "blk.0.ffn_gate.weight" in header.tensors else "ffn_up"
    layer |= {"up": "ffn_up", "down": "ffn_down", "output": "attn_output"}
    layer |= {"attention_norm": "attn_norm", "mlp_norm": "ffn_norm"}
    if shape.head_norms:
        layer |= {"query_norm": "attn_q_norm", "key_norm": "attn_k_norm"}
    if shape.output_norms:
        layer |= {"attention_output_norm": "post_attention_norm", "mlp_output_norm": "post_ffw_norm"}
    modules = {"embedding": "token_embd", "final_norm": "output_norm"}
    if shape.learned_positions:
        modules["positions"] = "position_embd"
    if not shape.tied_embedding:
        modules["head"] = "output"
    return modules | {role: f"blk.{{}}.{name}" for role, name in layer.items()}
