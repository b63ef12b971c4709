"""Launches the kernel that adds, normalizes and encodes rows."""

from collections.abc import Sequence
from dataclasses import dataclass

from spurdog.compiler.backend import NormWeights
from spurdog.compiler.backends.triton_gpu.launch import UNUSED, Address, ceil_div, launch
from spurdog.compiler.backends.triton_gpu.program import Activations, Floats, Program, lines_per_program
from spurdog.core.recording import power_of_two
from spurdog.core.spec import Norm


@dataclass(frozen=True)
class _Op:
    width: int
    size: int
    """Without its padding."""
    parts: int
    source_norm: Norm | None
    scale: float
    reads_total: bool
    scales_total: bool
    writes_total: bool
    norm: Norm | None
    rotates: tuple[bool, ...]
    """For each input that it makes."""


def add_norm(
    program: Program,
    size: int,
    source: Floats | None,
    source_norm: tuple[Norm, Address] | None = None,
    *,
    scale: float = 1.0,
    total: Floats | None = None,
    adds: bool = False,
    total_scale: str | None = None,
    norm: NormWeights | None = None,
    targets: Sequence[Activations] = (),
) -> None:
    """total = (total if it `adds`, plus scale * source_norm(source)) * total_scale. Targets get its norm."""
    either = source or total
    assert either and len(targets) <= 2
    op = _Op(
        either.size,
        size,
        source.most_parts if source else 0,
        source_norm[0] if source_norm else None,
        scale,
        adds,
        bool(total_scale),
        bool(total and (source or (norm and norm.norm.replaces_residual))),
        norm.norm if norm else None,
        tuple(target.rotated for target in targets),
    )
    pointers = (
        (source or either).address,
        source_norm[1] if source_norm else UNUSED,
        (total or either).address,
        program.weight(total_scale),
        program.weight(norm.name if norm else None),
        program.weight(f"{norm.name}.bias" if norm else None),
        *[*(target.address for target in targets), UNUSED, UNUSED][:2],
    )
    numbers = program.rows, either.parts, either.stride, (total or either).stride
    rows, block = lines_per_program(op.width), power_of_two(op.width)
    warps = min(16, max(4, block // 256))
    program.run(
        launch(
            "rows.add_norm",
            (ceil_div(program.rows, rows),),
            pointers,
            numbers,
            warps,
            OP=op,
            ROWS=rows,
            BLOCK=block,
        )
    )


def with_weights(program: Program, norm: NormWeights | None) -> tuple[Norm, Address] | None:
    return (norm.norm, program.weight(norm.name)) if norm else None
