"""Writes an adapter in the form that a model's kernels read."""

from collections.abc import Mapping

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from spurdog.core.layouts import ActivationEncoding, PackedModel
from spurdog.core.lora import ALIGNMENT, ENTRY_WORDS, a_layout
from spurdog.core.parameters import GROUP, Matrix, Tensor
from spurdog.core.recording import INPUT_ORDER
from spurdog.weights.lora.modules import LowRank
from spurdog.weights.packing import pad_axis
from spurdog.weights.quantize import hadamard_matrix, pack_floats
from spurdog.weights.reader import Floats

Words = NDArray[np.int32]
_RANK_MULTIPLE, _TRITON_RANK_MULTIPLE = 4, 16


def pack_adapter(model: PackedModel, changes: Mapping[Tensor, LowRank], for_triton: bool) -> Words:
    matrices = model.spec.lora_matrices
    header = _aligned(np.zeros(len(matrices) * ENTRY_WORDS, np.int32))
    parts, end = [header], len(header)
    for matrix, entry in matrices.items():
        own = [changes.get(tensor) for tensor in matrix.weights]
        if not (rank := max(len(each.a) if each else 0 for each in own)):
            continue
        rank += -rank % (_TRITON_RANK_MULTIPLE if for_triton else _RANK_MULTIPLE)
        pack = _for_tensor_cores if for_triton else _for_step
        a, b = map(_aligned, pack(_fused(matrix, own, rank), model.packed(matrix).activations))
        header[entry * ENTRY_WORDS :][:3] = rank, end, end + len(a)
        parts, end = [*parts, a, b], end + len(a) + len(b)
    return np.concatenate(parts)


def _fused(matrix: Matrix, segments: list[LowRank | None], rank: int) -> LowRank:
    """A has `rank` rows for each segment, and B has the matrix's padded outputs in its order."""
    a, panels = np.zeros((len(segments), rank, matrix.inputs.padded), np.float32), []
    for number, (change, (_, outputs)) in enumerate(zip(segments, matrix.segments, strict=True)):
        b = np.zeros((outputs.padded, rank), np.float32)
        if change:
            # A's rows are brought near 1 by powers of two, since its f16 scales have little range.
            exponents = np.frexp(abs(change.a).max(1, keepdims=True))[1]
            a[number, : len(change.a)] = pad_axis(np.ldexp(change.a, -exponents), matrix.inputs)
            b[:, : len(change.a)] = pad_axis(np.ldexp(change.b.T, exponents), outputs).T
        panels.append(b.reshape(-1, GROUP, rank))
    b = np.concatenate(panels, axis=int(matrix.interleaved))
    return LowRank(a.reshape(-1, a.shape[-1]), b.reshape(-1, rank))


def _for_step(fused: LowRank, encoding: ActivationEncoding) -> tuple[Words, Words]:
    a = pack_floats(np.pad(fused.a, ((0, -len(fused.a) % GROUP), (0, 0))), a_layout(encoding))
    pairs = _bf16_pairs(fused.b)
    return a.view(np.int32), pairs.reshape(-1, GROUP, pairs.shape[1]).swapaxes(1, 2)


def _for_tensor_cores(fused: LowRank, encoding: ActivationEncoding) -> tuple[Words, Words]:
    groups = fused.a.reshape(-1, GROUP)
    groups = np.einsum("gi,ij->gj", groups, hadamard_matrix()) if encoding.rotated else groups
    ordered = groups.reshape(-1, 4, 2, 2, 2).transpose(0, *(1 + axis for axis in INPUT_ORDER))
    return _bf16_pairs(ordered.reshape(fused.a.shape)), _bf16_pairs(fused.b)


def _bf16_pairs(values: Floats) -> Words:
    return np.ascontiguousarray(values, ml_dtypes.bfloat16).view(np.int32)


def _aligned(words: Words) -> Words:
    return np.pad(words.ravel(), (0, -words.size % ALIGNMENT))
