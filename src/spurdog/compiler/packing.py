"""Quantizes a checkpoint into the parameter archive that `layouts` describes, in little memory."""

import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from spurdog.compiler import archive, layouts
from spurdog.compiler.checkpoint import Checkpoint, Floats
from spurdog.compiler.layouts import GROUP
from spurdog.compiler.progress import progress
from spurdog.core.errors import ModelError

Bytes = NDArray[np.uint8]
_EMBEDDING_ROWS = 4096  # Read at a time.
_PIECE_VALUES = 1 << 16  # Quantized at a time, so that the temporaries stay in the CPU's cache.


@functools.cache
def hadamard() -> Floats:
    matrix = np.ones((1, 1), np.float32)
    while len(matrix) < GROUP:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix


def _pad(values: Floats) -> Floats:
    """Zeros at the end of each axis, up to whole groups."""
    extra = [(0, -size % GROUP) for size in values.shape]
    return np.pad(values, extra) if any(after for _, after in extra) else values


def pack_matrix(weights: Floats) -> Bytes:
    """[outputs, inputs] floats as blocks."""
    weights = _pad(weights)
    rows = GROUP * max(1, _PIECE_VALUES // (GROUP * weights.shape[1]))
    return np.concatenate([_pack_panels(weights[at : at + rows]) for at in range(0, len(weights), rows)])


def _pack_panels(weights: Floats) -> Bytes:
    depth = weights.shape[1] // GROUP
    # One group to a column, so that every reduction runs along contiguous rows.
    turned = hadamard() @ weights.reshape(-1, GROUP).T
    squares = np.square(turned).reshape(8, 2, 2, -1)
    # Rounding 16 values adds at most 2 to their norm.
    by_norm = np.sqrt(squares.sum(axis=(0, 2)).max(axis=0)) / (layouts.HALF_NORM - 2.01)
    least = np.maximum(by_norm, np.sqrt(squares.max(axis=(0, 1, 2))) / 127)
    if not least.max() < np.finfo(np.float16).max:
        raise ModelError(f"A weight is as large as {np.abs(weights).max():.3g}. The checkpoint is damaged.")
    scales = least.astype(np.float16)
    scales.view(np.uint16)[scales < least] += 1  # Rounded up, so that both limits hold.
    turned /= np.maximum(scales.astype(np.float32), 1e-30)
    values = (np.rint(turned, out=turned) + 128).astype(np.uint32).reshape(8, 4, -1, GROUP, depth)
    words = values[:, 0] | values[:, 1] << 8 | values[:, 2] << 16 | values[:, 3] << 24
    parts = (words.transpose(1, 3, 0, 2), scales.reshape(-1, GROUP, depth).transpose(0, 2, 1))
    blocks = len(weights) // GROUP * depth
    return np.hstack(
        [np.ascontiguousarray(part).reshape(blocks, -1).view(np.uint8) for part in parts]
    ).ravel()


class _Packer:
    """Rearranges the checkpoint's tensors into the parameters of `layouts.parameters`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._read, self._shape = checkpoint.read, checkpoint.shape

    def pieces(self, parameter: str) -> Iterator[Bytes]:
        *layer, role = parameter.removesuffix(".bias").split(".")
        number, width = int(layer[0]) if layer else 0, self._shape.width
        if role.endswith("norm"):
            yield _pad(self._read(role, (width,), layer=number)).view(np.uint8)
        elif role in ("embedding", "head"):
            for at in range(0, self._shape.vocab_size, _EMBEDDING_ROWS):
                rows = slice(at, at + _EMBEDDING_ROWS)
                yield pack_matrix(self._read(role, (self._shape.vocab_size, width), rows=rows))
        elif parameter.endswith(".bias"):
            yield _pad(self._linear(role, number, "bias")).view(np.uint8)
        else:
            yield pack_matrix(self._linear(role, number, "weight"))

    def _linear(self, role: str, layer: int, part: str) -> Floats:
        shape = self._shape

        def read(name: str, outputs: int, inputs: int) -> Floats:
            return self._read(
                name, (outputs, inputs) if part == "weight" else (outputs,), layer=layer, part=part
            )

        if role == "qkv":
            counts = {"query": shape.heads, "key": shape.kv_heads, "value": shape.kv_heads}
            heads = [read(name, count * shape.head_size, shape.width) for name, count in counts.items()]
            return self._pad_heads(np.concatenate(heads))
        if role == "output":
            values = read(role, shape.width, shape.heads * shape.head_size)
            return self._pad_heads(values.T).T if part == "weight" else values
        if role == "gate_up":
            pair = [_pad(read(name, shape.hidden, shape.width)) for name in ("gate", "up")]
            rest = pair[0].shape[1:]
            return np.stack([half.reshape(-1, GROUP, *rest) for half in pair], axis=1).reshape(-1, *rest)
        return read(role, shape.width, shape.hidden)

    def _pad_heads(self, values: Floats) -> Floats:
        half, rest = self._shape.head_size // 2, values.shape[1:]
        if half % 16 == 0:
            return values
        extra = [(0, 0), (0, -half % 16)] + [(0, 0)] * len(rest)
        return np.pad(values.reshape(-1, half, *rest), extra).reshape(-1, *rest)


def write_weights(checkpoint: Checkpoint, path: Path) -> None:
    sizes = dict(layouts.parameters(checkpoint.shape))
    packer = _Packer(checkpoint)
    with path.open("wb") as file, progress("Packing the weights", sum(sizes.values())) as advance:
        header, offsets = archive.header(sizes)
        file.write(header)
        for name, size in sizes.items():
            file.seek(offsets[name])
            for piece in packer.pieces(name):
                advance(file.write(piece.data))
            assert file.tell() == offsets[name] + size, name
