"""The tiles that `spurdog tune` tries."""

from collections.abc import Iterator
from itertools import product

from spurdog.compiler.backends.triton_gpu.tiles import BUCKETS, SHARED_KIB, Tile

# Outputs, inputs and warps.
_FEW_ROWS = ((64, 128, 4), (64, 256, 4), (128, 128, 4), (128, 128, 8))
_MANY_ROWS = ((64, 64, 4), (64, 128, 4), (128, 64, 4), (128, 64, 8), (128, 128, 8), (256, 64, 8))
_MOST_SUMS_PER_WARP = 4096
"""More would not fit in its registers."""


def attention_candidates() -> list[Tile]:
    return [Tile(16, warps=warps, stages=stages) for warps, stages in product((2, 4), (2, 3))]


def matmul_candidates(architecture: str, bits: int, is_split: bool) -> list[Tile]:
    def fits(tile: Tile) -> bool:
        shared = tile.stages * tile.inputs * (tile.outputs * bits // 8 + 2 * tile.rows)
        sums = tile.rows * tile.outputs * (1 + tile.adds_parts)
        return shared <= 1024 * SHARED_KIB[architecture] and sums <= _MOST_SUMS_PER_WARP * tile.warps

    def tiles() -> Iterator[Tile]:
        depths = (3, 4) if architecture.startswith("sm_") else (1, 2)
        for rows, stages in product((16, 32, 64, 128), depths):
            for outputs, inputs, warps in _FEW_ROWS if rows < 64 else _MANY_ROWS:
                tile = Tile(rows, outputs, inputs, rows < 64 or bits < 16, False, warps, stages)
                yield from (tile, *[tile._replace(adds_parts=True)] * (is_split and rows == 128))

    return list(filter(fits, tiles()))


def is_worth_trying(tile: Tile, rows: int) -> bool:
    """For a step of that many rows. Attention's tiles have no outputs, and suit any."""
    return not tile.outputs or min(rows // 8, 32) <= tile.rows <= max(rows, BUCKETS[1])
