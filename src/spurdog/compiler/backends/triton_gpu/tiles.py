"""How each kernel cuts up its work. A tile changes a kernel's speed and never its bits."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import resources
from itertools import groupby
from typing import NamedTuple

from spurdog.compiler.backends.triton_gpu.launch import Size, Symbol
from spurdog.core.layouts import Layout
from spurdog.core.parameters import GROUP

BUCKETS = (8, 16, 32, 64, 128, 256, 512, 2048)
"""A table has a tile for each of these counts of rows. Larger steps use the last."""
SHARED_KIB = {
    **dict.fromkeys(("sm_80", "sm_87"), 163),
    **dict.fromkeys(("sm_86", "sm_89", "sm_120", "sm_121"), 99),
    **dict.fromkeys(("sm_90", "sm_100", "sm_103"), 227),
    **dict.fromkeys(("gfx90a", "gfx942", "gfx1100", "gfx1101", "gfx1102", "gfx1150", "gfx1151"), 64),
    **dict.fromkeys(("gfx1200", "gfx1201"), 64),
    "gfx950": 160,
}
"""The architectures that have kernels, and the shared memory that one program may take."""
_SMALL_WEIGHTS = 2**19
_ROLES = {"latent": "qkv", "mixer_input": "qkv", "shared_gate_up": "gate_up", "embedding": "head"}


class Tile(NamedTuple):
    """For attention, `rows` counts queries, and only `warps` and `stages` apply besides."""

    rows: int
    outputs: int = 0
    inputs: int = 0
    transposed: bool = True
    """Whether the weights are the dot's first operand, which suits few rows. Quantized ones always are."""
    adds_parts: bool = False
    """Whether one program takes all the parts of the inputs."""
    warps: int = 4
    stages: int = 2


Table = Mapping[str, Sequence[Tile]]
"""By a kernel's name, such as "qkv int4-g32 6144x4096"."""


def read_table(text: str) -> dict[str, list[Tile]]:
    return {name: [Tile(*tile) for tile in tiles] for name, tiles in json.loads(text).items()}


@cache
def _measured(architecture: str) -> Table:
    path = resources.files(__package__) / f"{architecture}.json"
    return read_table(path.read_text()) if path.is_file() else {}


@dataclass(frozen=True)
class Tiles:
    """One program's."""

    architecture: str
    tuned: Table = field(default_factory=dict)
    """Each takes the place of the default."""
    trials: Table = field(default_factory=dict)
    """For tuning. The program is told which of a kernel's to use, and 0 is the usual one."""

    def for_matmul(self, role: str, layout: Layout, weights: int) -> list[Tile]:
        stages = 3 if self.architecture.startswith("sm_") else 2
        # These are the largest that spill no registers.
        is_tight = self.architecture.startswith(("gfx11", "gfx12") if layout.table else "gfx11")
        few = Tile(16, 64, 64 if is_tight else 128, stages=stages)
        more = Tile(64, 64, 64, stages=stages)
        if weights < _SMALL_WEIGHTS:  # More kernels would only take longer to compile.
            return [few] * 2 + [more] * 6
        # Other layouts need more registers and shared memory than were measured.
        is_plain = layout.block_words <= GROUP * layout.bits + 16 and not (
            layout.header_words or layout.table
        )
        if is_plain or layout.rotated:
            measured, kind = _measured(self.architecture), f"{layout.bits} bits"
            similar = None if role.startswith("expert_") else measured.get(f"{kind}/output")
            if tiles := measured.get(f"{kind}/{_ROLES.get(role, role)}", similar):
                return list(tiles)
        many = Tile(128, 128, 64, warps=8, stages=stages)
        if role.startswith("expert_") or self.architecture.startswith("sm_12") or is_tight:
            many = more._replace(outputs=128, warps=8)
        return [few, few, few._replace(rows=32), more, more, *[many] * 3]

    def for_attention(self, head_size: int) -> tuple[list[Tile], Tile]:
        """For a segment of one row, and for a tile of a prompt."""
        if head_size > 128:
            return [Tile(16)] * len(BUCKETS), Tile(32 if head_size <= 256 else 16)
        measured = _measured(self.architecture)
        # Blackwell's data-centre cards have another instruction from 64 rows up, whose bits are unchecked.
        prompt = Tile(32 if self.architecture in ("sm_100", "sm_103") else 64)
        return list(measured.get("segments", [Tile(16)] * len(BUCKETS))), measured.get("prompts", [prompt])[0]

    def choices(self, name: str, default: Sequence[Tile], rows: Symbol) -> list[tuple[Tile, Size]]:
        """The tiles that a kernel needs, each with a size that is 1 when it is the one to use, or else 0."""
        trials, chosen = self.trials.get(name, ()), Symbol(choice_name(name))
        found: list[tuple[Tile, Size]] = [(tile, chosen.within(n, n)) for n, tile in enumerate(trials, 1)]
        least = 1
        for tile, run in groupby(
            zip(self.tuned.get(name, default), BUCKETS, strict=True), lambda pair: pair[0]
        ):
            *_, (_, most) = run
            is_used = rows.within(least, 2**30 if most == BUCKETS[-1] else most)
            found.append((tile, is_used * chosen.within(0, 0) if trials else is_used))
            least = most + 1
        return found


def choice_name(kernel: str) -> str:
    return f"tile of {kernel}"
