"""Writes a checkpoint as a parameter archive in kernel layouts, a slice of a tensor at a time."""

import math
import os
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spurdog.core.layouts import BF16, INT8, Layout, PackedModel
from spurdog.core.parameters import GROUP, AnyAxis, Axis, FloatParameter, Matrix, Tensor
from spurdog.core.progress import progress
from spurdog.core.spec import ModelSpec
from spurdog.weights import archive
from spurdog.weights.quantize import Bytes, pack_bf16, pack_floats, pack_quantized
from spurdog.weights.reader import Floats, Quantized, TensorReader, WeightReader

_TASK_VALUES = 1 << 21  # Read at a time.
_BF16_TASK_VALUES = 1 << 19  # These are only moved, so new pages for larger temporaries would cost the most.
_PIECE_VALUES = 1 << 17  # Quantized at a time, so that the temporaries stay in the CPU's cache.
_MAX_THREADS = 8

_Task = Callable[[], NDArray[Any]]
"""Gives the next of a parameter's bytes."""


def stored_layouts(spec: ModelSpec, stored_layout: Callable[[Tensor], Layout | None]) -> PackedModel:
    """Keeps each quantized tensor as it is. The rest get 8 bits, or bf16 in a matrix with FP8."""
    layouts, keeps_any = dict[str, Layout](), False
    for matrix in spec.matrices:
        # Padding or reordering the inputs would move values out of their scale's group.
        may_keep = matrix.inputs.is_unchanged and not matrix.precise
        stored = {tensor.name: stored_layout(tensor) if may_keep else None for tensor in matrix.weights}
        first = next(filter(None, stored.values()), None)
        other = BF16 if matrix.precise or (first and first.is_float) else INT8
        keeps_any |= bool(first)
        for name, layout in stored.items():
            layouts[name] = layout if layout and layout.activations == other.activations else other
    return PackedModel(spec, layouts) if keeps_any else PackedModel.default(spec)


def widened_types(reader: WeightReader, model: PackedModel) -> dict[str, int]:
    """The file's quantized types that can't be kept, with how many weights have each."""
    counts: Counter[str] = Counter()
    for matrix in model.spec.matrices:
        for tensor in matrix.weights:
            if (name := reader.quantization(tensor)) and not matrix.precise:
                counts[name] += math.prod(tensor.shape) * (
                    reader.stored_layout(tensor) != model.layouts[tensor.name]
                )
    return dict(+counts)


def write_weights(reader: TensorReader, model: PackedModel, path: Path) -> None:
    sizes = model.parameter_sizes
    with path.open("wb") as file, progress("Packing the weights", sum(sizes.values())) as advance:
        file.write(archive.header(sizes)[0])
        for start, data in packed_pieces(reader, model, sizes):
            file.seek(start)
            advance(file.write(data.data))


def packed_pieces(
    reader: TensorReader, model: PackedModel, names: Collection[str]
) -> Iterator[tuple[int, Bytes]]:
    """The bytes of those parameters, in order, each with where it goes in the archive."""
    sizes, threads = model.parameter_sizes, min(os.cpu_count() or 1, _MAX_THREADS)
    offsets = archive.header(sizes)[1]
    ends, pending = dict(offsets), deque[tuple[str, Future[NDArray[Any]]]]()

    def oldest() -> tuple[int, Bytes]:
        name, task = pending.popleft()
        start, data = ends[name], np.ascontiguousarray(task.result()).reshape(-1).view(np.uint8)
        ends[name] += len(data)
        return start, data

    with ThreadPoolExecutor(threads) as pool:
        for name, task in _tasks(reader, model, names):
            pending.append((name, pool.submit(task)))
            if len(pending) > 2 * threads:
                yield oldest()
        while pending:
            yield oldest()
    assert all(ends[name] == offsets[name] + sizes[name] for name in names)


def _tasks(reader: TensorReader, model: PackedModel, names: Collection[str]) -> Iterator[tuple[str, _Task]]:
    for parameter in model.spec.parameters:
        if isinstance(parameter, FloatParameter):
            for tensor, axis in parameter.pieces if parameter.name in names else ():
                yield parameter.name, partial(_read_piece, reader, tensor, axis, parameter.transposed)
            continue
        for task in _matrix_tasks(reader, model, parameter) if parameter.name in names else ():
            yield parameter.name, task
        if parameter.biased and parameter.bias_name in names:
            yield parameter.bias_name, partial(_read_biases, reader, parameter)


def _matrix_tasks(reader: TensorReader, model: PackedModel, matrix: Matrix) -> Iterator[_Task]:
    at_once = len(matrix.segments) if matrix.interleaved else 1
    is_bf16 = all(model.layouts[tensor.name] == BF16 for tensor in matrix.weights)
    count = GROUP * max(
        1, (_BF16_TASK_VALUES if is_bf16 else _TASK_VALUES) // (GROUP * at_once * matrix.inputs.padded)
    )
    packers = [
        partial(
            _pack_rows,
            reader,
            tensor,
            layout,
            matrix.inputs.is_unchanged and reader.stored_layout(tensor) == layout,
        )
        for tensor in matrix.weights
        for layout in [model.layouts[tensor.name]]
    ]
    for number in range(matrix.count):
        segments = []
        for pack, (_, outputs) in zip(packers, matrix.segments, strict=True):
            order, start = outputs.order(), number * outputs.length
            segments.append(
                [
                    partial(pack, order[at : at + count], start, matrix.inputs)
                    for at in range(0, len(order), count)
                ]
            )
        if matrix.interleaved:
            for tasks in zip(*segments, strict=True):
                yield partial(_interleave, tasks)
        else:
            yield from (task for tasks in segments for task in tasks)


def _interleave(tasks: tuple[_Task, ...]) -> Bytes:
    return np.hstack([task() for task in tasks])


def _pack_rows(
    reader: TensorReader,
    tensor: Tensor,
    layout: Layout,
    is_kept: bool,
    order: NDArray[np.intp],
    start: int,
    inputs: Axis,
) -> Bytes:
    """A row of bytes for each panel. `order` has the row for each padded one, counted from `start`, or -1."""
    places = np.flatnonzero(order >= 0)
    first = int(order[places].min()) if places.size else 0
    last, picks = max(int(order.max()), first) + 1, order[places] - first
    rows = slice(start + first, start + last)

    def arranged(values: NDArray[Any], zero: int = 0) -> NDArray[Any]:
        if np.array_equal(order, np.arange(first, last)):
            return values
        padded = np.full((len(order), values.shape[1]), zero, values.dtype)
        padded[places] = values[picks]
        return padded

    if is_kept:
        codes, factors = reader.read_quantized(tensor, rows)
        padded = Quantized(arranged(codes, layout.offset), tuple(map(arranged, factors)))
        packed = pack_quantized(padded, layout)
    elif layout == BF16:
        values = reader.read_bf16(tensor, rows) if inputs.is_unchanged else None
        packed = pack_bf16(
            arranged(pad_axis(reader.read(tensor, rows), inputs) if values is None else values)
        )
    else:
        floats = arranged(pad_axis(reader.read(tensor, rows), inputs))
        count = GROUP * max(1, _PIECE_VALUES // (GROUP * inputs.padded))
        pieces = np.split(floats, range(count, len(floats), count))
        packed = np.concatenate([pack_floats(piece, layout) for piece in pieces])
    return packed.reshape(len(order) // GROUP, -1)


def _read_piece(reader: TensorReader, tensor: Tensor, axis: AnyAxis, transposed: bool) -> Floats:
    return pad_axis(reader.read(tensor).T if transposed else reader.read(tensor), axis)


def pad_axis(values: Floats, last_axis: AnyAxis) -> Floats:
    if isinstance(last_axis, Axis) and last_axis.is_unchanged:
        return values
    order = last_axis.order()
    return np.ascontiguousarray(np.where(order < 0, np.float32(0), values[..., order]))


def _read_biases(reader: TensorReader, matrix: Matrix) -> Floats:
    panels = []
    for tensor, (_, outputs) in zip(matrix.biases, matrix.segments, strict=True):
        rows = (slice(n * outputs.length, (n + 1) * outputs.length) for n in range(matrix.count))
        values = np.stack([reader.read(tensor, each) for each in rows])
        panels.append(pad_axis(values, outputs).reshape(matrix.count, -1, GROUP))
    return np.concatenate(panels, axis=2 if matrix.interleaved else 1)
