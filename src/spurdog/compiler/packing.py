"""Writes a checkpoint as the parameter archive that `layouts` describes, in little memory."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spurdog.compiler import archive, layouts
from spurdog.compiler.layouts import GROUP, Layout, Matrix
from spurdog.compiler.progress import progress
from spurdog.compiler.quantize import Bytes, pack_floats, pack_stored
from spurdog.compiler.weights import Floats, Stored, Weights
from spurdog.core.shape import Shape

_TASK_VALUES = 1 << 21  # Read at a time.
_PIECE_VALUES = 1 << 17  # Quantized at a time, so that the temporaries stay in the CPU's cache.
_MOST_THREADS = 8

Order = NDArray[np.intp]
"""For each place, the row or column of the source that goes there, or -1."""


def _in_order(size: int) -> Order:
    return np.pad(np.arange(size), (0, -size % GROUP), constant_values=-1)


def _by_head(shape: Shape, heads: int, rotary: bool) -> Order:
    order = np.array(layouts.head_order(shape, rotary))
    return np.where(order < 0, -1, order + shape.head_size * np.arange(heads)[:, None]).ravel()


def _orders(shape: Shape, name: str) -> tuple[dict[str, Order], Order]:
    """A matrix's rows, by the role that they come from, and its columns."""
    width, hidden = _in_order(shape.width), _in_order(shape.hidden)
    if name == "qkv":
        counts = {"query": shape.heads, "key": shape.kv_heads, "value": shape.kv_heads}
        parts = {role: _by_head(shape, count, role != "value") for role, count in counts.items()}
        return {
            role: np.concatenate(
                [part if other == role else np.full_like(part, -1) for other, part in parts.items()]
            )
            for role in parts
        }, width
    if name == "gate_up" and shape.gated:
        panels = hidden.reshape(-1, GROUP)
        gaps = np.full_like(panels, -1)
        return {"gate": np.hstack([panels, gaps]).ravel(), "up": np.hstack([gaps, panels]).ravel()}, width
    if name == "gate_up":
        return {"up": hidden}, width
    if name in ("output", "down"):
        return {name: width}, hidden if name == "down" else _by_head(shape, shape.heads, False)
    return {name: _in_order(shape.vocab_size)}, width


def _is_plain(order: Order) -> bool:
    return bool((order == np.arange(len(order))).all())


def _arranged(values: Floats, order: Order) -> Floats:
    """Along the last axis."""
    return values if _is_plain(order) else np.where(order < 0, np.float32(0), values[..., order])


def exact_layout(shape: Shape, stored_bits: Callable[[str, int], int | None]) -> Layout:
    """The smallest layout that keeps quantized weights as they are. Those that it can't keep get 8 bits."""

    def bits(name: str) -> int:
        name = "embedding" if name == "head" and shape.tied_embedding else name
        rows, columns = _orders(shape, name)
        stored = {stored_bits(role, layer) for role in rows for layer in range(shape.layers)}
        return 4 if stored == {4} and _is_plain(columns) else 8

    return layouts.plain(tuple(map(bits, layouts.MATRICES)))


class _Packer:
    def __init__(self, weights: Weights, layout: Layout) -> None:
        self._weights, self._shape, self._layout = weights, weights.shape, layout
        self._matrices = layouts.matrices(weights.shape, layout)

    def tasks(self, parameter: str) -> Iterator[Callable[[], NDArray[Any]]]:
        """Each gives the next of a parameter's bytes."""
        *number, name = parameter.removesuffix(".bias").split(".")
        layer, part = int(number[0]) if number else 0, "bias" if parameter.endswith(".bias") else "weight"
        if name not in self._matrices or part == "bias":
            yield partial(self._floats, name, layer, part)
            return
        matrix, (rows, columns) = self._matrices[name], _orders(self._shape, name)
        count = GROUP * max(1, _TASK_VALUES // (GROUP * len(columns)))
        for first in range(0, matrix.panels * GROUP, count):
            wanted = {
                role: (int(order.max()) + 1, order[first : first + count]) for role, order in rows.items()
            }
            yield partial(self._panels, matrix, layer, wanted, columns)

    def _floats(self, name: str, layer: int, part: str) -> Floats:
        shape = self._shape

        def read(role: str, order: Order, *outer: int) -> Floats:
            return _arranged(
                self._weights.read(role, (*outer, int(order.max()) + 1), layer=layer, part=part), order
            )

        if name in self._matrices:
            biases: Floats = np.sum(
                [read(role, order) for role, order in _orders(shape, name)[0].items()], axis=0
            )
            return biases
        if name == "head_norms":
            return np.concatenate(
                [read(role, _by_head(shape, 1, True)) for role in ("query_norm", "key_norm")]
            )
        width = _in_order(shape.width)
        if name == "scorer":
            both = [
                self._weights.read(role, (size,), part="bias")
                for role, size in (("pooler", shape.width), ("classifier", 1))
            ]
            pooler, classifier = (np.pad(bias, (0, len(width) - len(bias))) for bias in both)
            return np.vstack(
                [read("pooler", width, shape.width), pooler, read("classifier", width, 1), classifier]
            )
        tables = {"positions": [shape.max_context], "segments": [shape.segments]}
        return read(name, width, *tables.get(name, []))

    def _panels(
        self, matrix: Matrix, layer: int, wanted: dict[str, tuple[int, Order]], columns: Order
    ) -> Bytes:
        height, inputs = len(next(iter(wanted.values()))[1]), int(columns.max()) + 1
        exact = matrix.bits < 16 and not self._layout.rotated and _is_plain(columns)
        floats: Floats | None = None
        stored: Stored | None = None
        for role, (outputs, order) in wanted.items():
            if not (places := np.flatnonzero(order >= 0)).size:
                continue
            first, size = int(order[places].min()), (outputs, inputs)
            span, picks = slice(first, int(order.max()) + 1), order[places] - first
            if exact and self._weights.stored_bits(role, layer):
                stored = stored or Stored(
                    np.zeros((height, inputs), np.int8), np.zeros((height, matrix.depth), np.float16)
                )
                source = self._weights.read_stored(role, size, layer=layer, rows=span)
                stored.values[places], stored.scales[places] = source.values[picks], source.scales[picks]
                continue
            values = _arranged(self._weights.read(role, size, layer=layer, rows=span), columns)
            if len(places) == height and _is_plain(picks):
                floats = values
            else:
                floats = np.zeros((height, len(columns)), np.float32) if floats is None else floats
                floats[places] = values if _is_plain(picks) else values[picks]
        return self._packed(matrix, floats, stored)

    def _packed(self, matrix: Matrix, floats: Floats | None, stored: Stored | None) -> Bytes:
        found = [pack_stored(stored, matrix.bits)] if stored else []
        if floats is not None:
            count = GROUP * max(1, _PIECE_VALUES // (GROUP * floats.shape[1]))
            pieces = np.split(floats, range(count, len(floats), count))
            found.append(
                np.concatenate([pack_floats(piece, matrix.bits, self._layout.rotated) for piece in pieces])
            )
        if stored and floats is not None:
            # A panel has the rows of only one role, so each comes whole from one of the two.
            kept = stored.scales.reshape(-1, GROUP * matrix.depth).any(axis=1, keepdims=True)
            return np.where(kept, *(blocks.reshape(kept.size, -1) for blocks in found)).ravel()
        return found[0]


def write_weights(weights: Weights, layout: Layout, path: Path) -> None:
    sizes = dict(layouts.parameters(weights.shape, layout))
    header, offsets = archive.header(sizes)
    packer, threads = _Packer(weights, layout), min(os.cpu_count() or 1, _MOST_THREADS)
    pending: deque[tuple[str, Future[NDArray[Any]]]] = deque()
    with (
        path.open("wb") as file,
        progress("Packing the weights", sum(sizes.values())) as advance,
        ThreadPoolExecutor(threads) as pool,
    ):
        file.write(header)
        ends = dict(offsets)

        def write_oldest() -> None:
            name, task = pending.popleft()
            file.seek(ends[name])
            written = file.write(np.ascontiguousarray(task.result()).data)
            ends[name] += written
            advance(written)

        for name in sizes:
            for task in packer.tasks(name):
                pending.append((name, pool.submit(task)))
                if len(pending) > 2 * threads:
                    write_oldest()
        while pending:
            write_oldest()
    assert all(ends[name] == offsets[name] + size for name, size in sizes.items())
