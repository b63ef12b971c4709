"""Finds a panel's weights in a fused matrix, whose segments may differ in layout."""

from collections.abc import Iterator
from itertools import groupby

from spurdog.compiler.mlir.kernel import Kernel, Pointer
from spurdog.compiler.mlir.values import Value
from spurdog.core.layouts import Layout, PackedMatrix


def panel_weights(
    k: Kernel, matrix: PackedMatrix, panel: Value, expert: Value | None = None, weights: Pointer | None = None
) -> Iterator[tuple[Layout, Pointer]]:
    """Gives each layout that the panel may have, and its start if so.

    The body of a loop over it is emitted for each, under the condition that the panel has that layout.
    """
    weights, depth = weights or k.view("weights", "i32"), matrix.depth
    weights += 0 if expert is None else expert * matrix.words
    runs = [
        (layout, sum(panels for panels, _ in run))
        for layout, run in groupby(matrix.segments, lambda segment: segment[1])
    ]
    if len(runs) == 1:
        [(layout, _)] = runs
        yield layout, weights + panel * layout.panel_words(depth)
    elif matrix.interleaved:
        sizes = [layout.panel_words(depth) for _, layout in matrix.segments]
        for number, (_, layout) in enumerate(matrix.segments):
            with k.when((panel % len(sizes)).equals(number)):
                yield layout, weights + (panel // len(sizes) * sum(sizes) + sum(sizes[:number]))
    else:
        first = start = 0
        for layout, panels in runs:
            with k.when((panel >= first) & (panel < first + panels)):
                yield layout, weights + ((panel - first) * layout.panel_words(depth) + start)
            first, start = first + panels, start + panels * layout.panel_words(depth)
