"""Quantizes whole panels of a matrix, and writes them as the blocks that `core.layouts` describes."""

import functools
import math
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from spurdog.core.errors import ModelError
from spurdog.core.layouts import HALF_NORM, Layout
from spurdog.core.parameters import GROUP
from spurdog.weights.reader import Floats, Quantized

Bytes = NDArray[np.uint8]
Scales = NDArray[np.float16]
_PEAK_LEVELS = {4: (-35.2, -37.6, -40, -42.4, 33.7, 36.3), 5: (-15, -15.6, -16.2), 6: (-31, -31.6, -32.2)}
"""By the bits: where a group's largest value is put in turn. Past the last level it is clipped."""
_STEPS = 1024


@functools.cache
def hadamard_matrix() -> Floats:
    matrix = np.ones((1, 1), np.float32)
    while len(matrix) < GROUP:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix


def pack_floats(weights: Floats, layout: Layout) -> Bytes:
    bits, rotated, depth = layout.bits, layout.rotated, weights.shape[1] // GROUP
    if bits == 16:
        return pack_bf16(weights)
    # One group to a column, so that every reduction runs along contiguous rows.
    columns = _rotate(weights) if rotated else np.ascontiguousarray(weights.reshape(-1, GROUP).T)
    if bits < 8:
        return pack_quantized(_quantize_narrow(columns, layout, len(weights)), layout)
    scales = _int8_scales(columns, rotated)
    columns /= np.where(scales == 0, 1, scales.astype(np.float32))
    np.rint(columns, out=columns)
    return _int8_blocks(columns, scales, depth)


def pack_bf16(weights: NDArray[Any]) -> Bytes:
    pairs = np.ascontiguousarray(weights, ml_dtypes.bfloat16).view(np.uint32)
    panels = pairs.reshape(-1, GROUP, pairs.shape[1])
    return np.ascontiguousarray(panels.swapaxes(1, 2)).view(np.uint8).ravel()


def pack_quantized(rows: Quantized, layout: Layout) -> Bytes:
    panels, depth = len(rows.codes) // GROUP, rows.codes.shape[1] // GROUP
    steps: NDArray[Any] = np.ascontiguousarray(rows.codes).view(np.uint32).reshape(panels, GROUP, depth, -1)
    words = steps
    if layout.bits < 8:
        low, extra = steps & 0x0F0F0F0F, layout.bits - 4
        words = low[..., ::2] | low[..., 1::2] << 4
        if extra:
            high = (steps >> 4 & 0x0F0F0F0F).reshape(panels, GROUP, depth, extra, -1)
            moved = high << np.arange(0, 8, extra, dtype=np.uint32)
            words = np.concatenate([words, np.bitwise_or.reduce(moved, axis=-1)], axis=-1)

    def by_block(values: NDArray[Any], count: int) -> Bytes:
        ordered = values.reshape(panels, GROUP, count, -1).transpose(0, 2, 3, 1)
        return np.ascontiguousarray(ordered).view(np.uint8).reshape(panels * count, -1)

    factors, count = list(zip(layout.factors, rows.factors, strict=True)), depth // layout.superblock_blocks
    blocks = np.hstack(
        [by_block(words, depth), *(by_block(v, depth) for f, v in factors if f.inputs <= GROUP)]
    )
    headers = [by_block(values, count) for factor, values in factors if factor.inputs > GROUP]
    return np.hstack([*headers, blocks.reshape(panels * count, -1)]).ravel()


def _rotate(weights: Floats) -> Floats:
    count = weights.size // GROUP
    # In products so small that BLAS starts no threads of its own beside ours.
    batch, columns = math.gcd(count, 128), np.empty((GROUP, count), np.float32)
    inputs, outputs = weights.reshape(-1, batch, GROUP), columns.reshape(GROUP, -1, batch)
    np.matmul(hadamard_matrix(), inputs.transpose(0, 2, 1), out=outputs.transpose(1, 0, 2))
    return columns


def _int8_scales(columns: Floats, rotated: bool) -> Scales:
    least = np.maximum(columns.max(axis=0), -columns.min(axis=0)) / 127
    if rotated:
        halves = columns.reshape(8, 2, 2, -1)
        norms = np.sqrt(np.einsum("shin,shin->hn", halves, halves).max(axis=0))
        # Rounding 16 values adds at most 2 to their norm.
        least = np.maximum(least, norms / (HALF_NORM - 2.01))
    return _rounded_up(least)  # So that the limits hold.


def _quantize_narrow(columns: Floats, layout: Layout, rows: int) -> Quantized:
    """For 4 to 6 bits, where searching for each scale is worth its time."""
    scales = _fitted_scales(columns, layout)
    if layout.superblock_blocks > 1:
        runs = scales.reshape(-1, layout.superblock_blocks)
        outer = _rounded_up(np.abs(runs).max(axis=1, keepdims=True) / 127)
        inner = np.rint(runs / np.where(outer == 0, 1, outer)).astype(np.int8)
        factors: tuple[NDArray[Any], ...] = inner, outer
        scales = np.multiply(inner, outer, dtype=np.float32).ravel()
    else:
        factors = (_as_f16(scales),)
        scales = factors[0].astype(np.float32)
    columns /= np.where(scales == 0, np.inf, scales)
    # Levels are integers, so halves are fine enough to tell which is nearest.
    halves = np.floor(2 * columns).clip(-_STEPS, _STEPS).astype(np.intp) + _STEPS
    codes = _nearest(layout, 0.5, 0.25).take(halves)
    return Quantized(codes.T.reshape(rows, -1), tuple(each.reshape(rows, -1) for each in factors))


def _fitted_scales(columns: Floats, layout: Layout) -> Floats:
    """The scale with the least squared error, of a few."""
    high, low = columns.max(axis=0), columns.min(axis=0)
    peak = np.where(high > -low, high, low)
    _as_f16(peak / 7)
    peak[np.abs(peak) < 1e-20] = 1
    steps = np.rint(columns * (_STEPS / peak)).astype(np.intp) + _STEPS
    best, levels = np.zeros_like(peak), np.empty_like(columns)
    scales: Floats = np.zeros_like(peak)
    for peak_level in _PEAK_LEVELS[layout.bits]:
        _levels(layout)[_nearest(layout, peak_level / _STEPS)].take(steps, out=levels, mode="clip")
        overlap = np.einsum("in,in->n", levels, columns)
        fitted = overlap / np.einsum("in,in->n", levels, levels).clip(1)
        scales = np.where(fitted * overlap > best, fitted, scales)
        best = np.maximum(best, fitted * overlap)
    return scales


def _levels(layout: Layout) -> Floats:
    return np.array(layout.table or range(-layout.offset, layout.offset), np.float32)


@functools.cache
def _nearest(layout: Layout, step: float, start: float = 0) -> Bytes:
    """The code for start + n * step, for each n from -_STEPS to _STEPS."""
    values = start + np.arange(-_STEPS, _STEPS + 1) * step
    return np.array(np.abs(values[:, None] - _levels(layout)).argmin(axis=1), np.uint8)


def _rounded_up(least: Floats) -> Scales:
    scales = _as_f16(least)
    scales.view(np.uint16)[scales < least] += 1
    return scales


def _as_f16(scales: Floats) -> Scales:
    if not np.abs(scales).max() < np.finfo(np.float16).max:
        raise ModelError("A weight is far too large, or is not a number. The checkpoint is damaged.")
    return scales.astype(np.float16)


def _int8_blocks(columns: Floats, scales: Scales, depth: int) -> Bytes:
    columns += 128
    values = columns.astype(np.uint8).reshape(8, 4, -1)
    fours = np.stack([values[:, n] for n in range(4)], axis=-1).view(np.uint32)
    parts = (
        fours.reshape(len(values), -1, GROUP, depth).transpose(1, 3, 0, 2),
        scales.reshape(-1, GROUP, depth).transpose(0, 2, 1),
    )
    count = len(scales) // GROUP
    return np.hstack([np.ascontiguousarray(part).reshape(count, -1).view(np.uint8) for part in parts]).ravel()
