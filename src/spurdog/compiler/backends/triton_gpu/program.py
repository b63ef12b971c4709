"""A program while it is being built: its buffers, and the commands of a step so far."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from spurdog.compiler.backends.triton_gpu.launch import Address, Command, Copy, Size, Symbol, ceil_div, launch
from spurdog.compiler.backends.triton_gpu.tiles import Tile, Tiles
from spurdog.core.layouts import PackedModel
from spurdog.core.parameters import qualified
from spurdog.core.recording import forward_counts, plan_offsets, power_of_two, row_words, weight_offsets

_ALIGNMENT = 256
_BLOCK_VALUES = 1024


@dataclass(frozen=True)
class Floats:
    """f32 values for each row. They are the sum of `parts` such arrays, which follow one another."""

    address: Address
    size: int
    stride: int
    parts: Size = 1
    most_parts: int = 1

    def columns(self, start: int, size: int) -> "Floats":
        return replace(self, address=self.address.plus(4 * start), size=size)


@dataclass(frozen=True)
class Activations:
    """bf16 values for each row, as a matmul reads them."""

    address: Address
    size: int
    rotated: bool


class Tunable(NamedTuple):
    default: list[Tile]
    """For each of `BUCKETS`."""
    candidates: Callable[[], list[Tile]]


class Program:
    def __init__(self, model: PackedModel, tiles: Tiles) -> None:
        self.model, self.spec, self.tiles = model, model.spec, tiles
        groups = len(model.spec.cache_groups)
        self.counts = {name: Symbol(name) for name in forward_counts(groups)}
        self.rows, self.row_words = self.counts["rows"], row_words(groups)
        self.stages: list[list[tuple[Command, ...]]] = []
        """Only a vision tower has several."""
        self.tunable: dict[str, Tunable] = {}
        """The kernels that have a choice of tiles."""
        self.work_bytes = 0
        """For each row."""
        self._sections: dict[tuple[str, int], int] = {}
        self._weights, self._plan = weight_offsets(model), plan_offsets(self.counts, groups)
        self.start_stage()

    def run(self, *commands: Command) -> None:
        """One op's. Layers whose ops differ only in their addresses share the code that records them."""
        self.stages[-1].append(commands)

    def start_stage(self) -> None:
        self.stages.append([(Copy(Address("upload"), Address("plan"), self.counts["words"] * 4),)])

    def run_on_rows(
        self, name: str, width: int, pointers: tuple[Address, ...], *numbers: Size, **constants: object
    ) -> None:
        """For a kernel that takes blocks of `width` values in any order."""
        block = min(_BLOCK_VALUES, power_of_two(width))
        rows = lines_per_program(block)
        grid = ceil_div(self.rows, rows), ceil_div(width, block)
        self.run(
            launch(
                name, grid, pointers, (self.rows, width, *numbers), 4, 1, **constants, ROWS=rows, BLOCK=block
            )
        )

    def choices(self, name: str, kernel: Tunable, rows: Symbol) -> list[tuple[Tile, Size]]:
        return self.tiles.choices(name, self.tunable.setdefault(name, kernel).default, rows)

    def weight(self, role: str | None, layer: int | None = None) -> Address:
        """If the model has no such parameter, the kernel's constants must leave it unread."""
        return Address("weights", self._weights.get(qualified(role or "", layer), 0))

    def plan(self, part: str) -> Address:
        return Address("plan", self._plan[part] * 4)

    def section(self, name: str, row_bytes: int) -> Address:
        """Room in the workspace. Every layer that asks for the same gets the same."""
        if (name, row_bytes) not in self._sections:
            self._sections[name, row_bytes] = self.work_bytes
            self.work_bytes += row_bytes + -row_bytes % _ALIGNMENT
        return Address("work", self.rows * self._sections[name, row_bytes])

    def floats(self, name: str, size: int, parts: int = 1) -> Floats:
        return Floats(self.section(name, 4 * size * parts), size, size, parts, parts)

    def activations(self, name: str, size: int, rotated: bool, copies: int = 1) -> Activations:
        return Activations(self.section(f"input {name}", 2 * size * copies), size, rotated)


def lines_per_program(size: int) -> int:
    """How many rows or heads of this size a program takes."""
    return max(1, _BLOCK_VALUES // power_of_two(size))
