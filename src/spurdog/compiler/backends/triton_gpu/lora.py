"""Launches LoRA's kernels."""

from dataclasses import dataclass, replace
from itertools import accumulate

from spurdog.compiler.backends.triton_gpu.launch import UNUSED, Address, launch
from spurdog.compiler.backends.triton_gpu.program import Activations, Floats, Program
from spurdog.core.lora import ENTRY_WORDS, MAX_RANK
from spurdog.core.parameters import Matrix

_BLOCK, _MAX_COLUMN_PROGRAMS = 128, 16


@dataclass(frozen=True)
class _Op:
    ends: tuple[int, ...]
    """Of each segment's outputs."""
    interleaved: bool
    stride: int
    parts: int
    weighted: bool


def add_lora(
    program: Program, x: Activations, matrix: Matrix, y: Floats, shares: Address | None = None
) -> Floats:
    """`y` is the base's product, times any `shares`. Gives it in one part, if adapters may change it."""
    if (entry := program.spec.lora_matrices.get(matrix)) is None:
        return y
    ends = tuple(accumulate(outputs.padded for _, outputs in matrix.segments))
    op = _Op(ends, matrix.interleaved, MAX_RANK * len(ends), y.most_parts, bool(shares))
    low_rank = program.section("low rank", 2 * op.stride)
    adapter = Address("adapters"), Address("adapters", 4 * ENTRY_WORDS * entry), program.plan("extras")
    program.run(
        launch(
            "lora.shrink",
            (program.rows, len(ends)),
            (x.address, *adapter, low_rank),
            (program.rows, x.size),
            stages=2,
            SEGMENTS=len(ends),
            STRIDE=op.stride,
            BLOCK=2 * _BLOCK,
        ),
        launch(
            "lora.expand",
            (program.rows, min(_MAX_COLUMN_PROGRAMS, -(-y.size // _BLOCK))),
            (low_rank, *adapter, shares or UNUSED, y.address),
            (program.rows, y.size, y.parts),
            OP=op,
            BLOCK=_BLOCK,
        ),
    )
    return replace(y, parts=1, most_parts=1)
