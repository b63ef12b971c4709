"""Copies a bundle's weights to the device, with its bf16 panels in the order that tensor cores read."""

import math
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spurdog.core.bundle import Bundle
from spurdog.core.layouts import BF16, PackedModel
from spurdog.core.parameters import GROUP
from spurdog.core.progress import progress
from spurdog.core.recording import rope_names, weight_offsets
from spurdog.runtime.devices.base import Buffer
from spurdog.weights import archive

Bytes = NDArray[np.uint8]
_PIECE_BYTES = 1 << 25
_MAX_THREADS = 8


class _Piece(NamedTuple):
    name: str
    start: int
    size: int
    bf16_depth: int = 0
    """The blocks in each of its panels, if they are bf16."""


def upload_weights(bundle: Bundle, context: int, target: Buffer) -> None:
    model = bundle.model
    sources, targets = archive.header(model.parameter_sizes)[1], weight_offsets(model)
    threads = min(os.cpu_count() or 1, _MAX_THREADS)
    pending: deque[tuple[_Piece, Future[Bytes]]] = deque()

    def read(piece: _Piece) -> Bytes:
        data = bundle.read_weights(sources[piece.name] + piece.start, piece.size)
        return _reordered(data, piece.bf16_depth) if piece.bf16_depth else data

    total = sum(model.without_mtp.parameter_sizes.values())
    shown = progress("Loading the weights", total) if bundle.updated is None else nullcontext(lambda _: None)
    with shown as advance, ThreadPoolExecutor(threads) as pool:

        def write_oldest() -> None:
            piece, data = pending.popleft()
            target.write(targets[piece.name] + piece.start, data.result())
            advance(piece.size)

        for piece in _pieces(model.without_mtp):
            pending.append((piece, pool.submit(read, piece)))
            if len(pending) > threads:
                write_oldest()
        while pending:
            write_oldest()
    for rope, name in rope_names(model.spec).items():
        is_long = rope.long_frequencies and context > rope.long_after
        turns = [each / math.tau for each in (rope.long_frequencies if is_long else rope.frequencies)]
        words = [*(int(each * 2**64) % 2**64 for each in turns), *rope.axes]
        target.write(targets[name], np.array(words, np.uint64).view(np.uint8))


def _pieces(model: PackedModel) -> Iterator[_Piece]:
    matrices = {matrix.name: model.packed(matrix) for matrix in model.spec.matrices}
    for name, size in model.parameter_sizes.items():
        packed = matrices.get(name)
        layouts = {layout for _, layout in packed.segments} if packed else set()
        if not packed or BF16 not in layouts:
            runs = [(size, 0)]
        elif len(layouts) == 1:
            runs = [(size, packed.depth)]
        else:
            turns = packed.segments[0][0] if packed.interleaved else 1
            runs = [
                (4 * panels // turns * layout.panel_words(packed.depth), packed.depth * (layout == BF16))
                for panels, layout in packed.segments
            ] * (turns * packed.count)
        start = 0
        for length, depth in runs:
            panel = 4 * BF16.panel_words(depth) or 1
            step = max(1, _PIECE_BYTES // panel) * panel
            yield from (
                _Piece(name, start + at, min(step, length - at), depth) for at in range(0, length, step)
            )
            start += length


def _reordered(data: Bytes, depth: int) -> Bytes:
    """Each panel becomes [32 outputs][inputs], with each group's inputs in `INPUT_ORDER`."""
    panels = data.view(np.uint32).reshape(-1, depth, 4, 2, 2, GROUP)
    count = max(1, 2**19 // panels[0].nbytes)  # So that the temporaries stay in the CPU's cache.
    for start in range(0, len(panels), count):
        some = panels[start : start + count]
        first, second = (some[..., half, :].swapaxes(2, 3) for half in range(2))
        words = np.stack([first & 0xFFFF | second << 16, first >> 16 | second & 0xFFFF0000], axis=3)
        some.reshape(len(some), GROUP, -1)[:] = words.reshape(len(some), -1, GROUP).swapaxes(1, 2)
    return data
