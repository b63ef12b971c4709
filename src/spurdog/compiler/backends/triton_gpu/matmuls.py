"""Launches matmuls."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

from spurdog.compiler.backends.triton_gpu.candidates import matmul_candidates
from spurdog.compiler.backends.triton_gpu.launch import (
    UNUSED,
    Address,
    Size,
    Symbol,
    ceil_div,
    launch,
)
from spurdog.compiler.backends.triton_gpu.lora import add_lora
from spurdog.compiler.backends.triton_gpu.program import Activations, Floats, Program, Tunable
from spurdog.compiler.backends.triton_gpu.tiles import Tile
from spurdog.core.layouts import Layout
from spurdog.core.parameters import GROUP, Matrix
from spurdog.core.recording import power_of_two
from spurdog.core.spec import LmHead, Mlp

_LONGEST_BLOCK = 256
"""Parts and whole blocks are multiples of this many inputs, so that any tile fits them."""
MAX_PARTS, MIN_SPAN = 4, 512
WANTED_OUTPUTS = {16: 8192, 8: 32768}
"""By the weights' bits: how many outputs, over all its parts, keep a card busy on one row."""


class Pending(NamedTuple):
    """A matmul that is put off until it is known what takes its result."""

    x: Activations
    matrix: Matrix


class Routes(NamedTuple):
    """What routing leaves for the experts' matmuls."""

    counts: Address
    lists: Address
    shares: Address
    top_k: int


@dataclass(frozen=True)
class Op:
    """A matmul kernel's constants, besides its tile."""

    layout: Layout
    whole_blocks: bool
    biased: bool
    rows: Literal["all", "outputs", "pairs", "heads"] = "all"
    """Which rows of x it reads. With experts, "all" means the row of each pair."""
    experts: int = 0
    interleaved: bool = False
    """Whether it has only every other panel of the result."""
    weighted: bool = False
    scale: float = 1.0
    softcap: float | None = None
    mlp: Mlp | None = None
    """If it is set, the result is the next matmul's input."""
    rotates: bool = False


@dataclass(frozen=True)
class _KernelTile:
    rows: int
    outputs: int
    inputs: int
    transposed: bool
    adds_parts: bool
    outputs_per_thread: int
    four_inputs: bool
    """Whether Triton gives a thread four neighbouring inputs, as it does for NVIDIA's older instruction."""


class _Run(NamedTuple):
    """Panels of one layout."""

    layout: Layout
    panels: int
    first_word: int
    first_panel: int
    stride: int


class Matmuls:
    def __init__(self, program: Program) -> None:
        self._program = program

    def stored(self, y: Pending | Floats, may_split: bool = False) -> Floats:
        """With `may_split`, the kernel that reads the result must add its parts."""
        if isinstance(y, Floats):
            return y
        parts = self._parts(y.matrix) if may_split else 1
        out = self._program.floats(y.matrix.role, y.matrix.output_size, parts)
        rows: Literal["heads", "all"] = "heads" if y.matrix.per_head else "all"
        left = self._launch(y, out.address, out.stride, parts=parts, rows=rows)
        return add_lora(self._program, *y, replace(out, parts=left))

    def activated(
        self, y: Pending | Floats, mlp: Mlp, then: Matrix, routes: Routes | None = None
    ) -> Activations:
        program, copies = self._program, routes.top_k if routes else 1
        target = program.activations(
            then.role, then.input_size, program.model.input_encoding(then).rotated, copies
        )
        mlp = replace(mlp, intermediate_size=1, bias=False)  # So that more matmuls share a kernel.
        if isinstance(y, Pending):
            is_mixed = len(self._runs(y.matrix)) > 1
            if not (is_mixed or y.matrix in program.spec.lora_matrices):
                self._launch(y, target.address, target.size, routes, mlp=mlp, rotates=target.rotated)
                return target
            both = program.floats(y.matrix.role, y.matrix.output_size, copies)
            self._launch(y, both.address, both.stride, routes, interleaved=is_mixed)
            y = add_lora(program, *y, both)
        pairs = program.rows * copies
        grid = ceil_div(pairs, 4), ceil_div(target.size, 256)
        constants = {"MLP": mlp, "ROTATES": target.rotated, "ROWS": 4, "BLOCK": 256}
        pointers, numbers = (y.address, target.address), (pairs, target.size)
        program.run(launch("rows.activation", grid, pointers, numbers, 4, 1, **constants))
        return target

    def clipped(self, x: Activations, matrix: Matrix) -> Floats:
        program, parts = self._program, matrix.unfused()
        whole = program.floats(f"clipped {matrix.role}", matrix.output_size)
        for number, part in enumerate(parts):
            own = program.activations("clipped", x.size, program.model.packed(part).activations.rotated)
            bounds = program.weight(part.bounds.name)
            program.run_on_rows(
                "rows.clip_input", x.size, (x.address, bounds, own.address), ROTATES=own.rotated
            )
            y = self.stored(Pending(own, part))
            start, spacing = (
                (number * GROUP, len(parts)) if matrix.interleaved else (matrix.start_of(part.role), 1)
            )
            pointers = y.address, bounds, whole.address.plus(4 * start)
            program.run_on_rows("rows.clip_output", y.size, pointers, whole.stride, SPACING=spacing)
        return whole

    def weighted(self, y: Pending, out: Floats, routes: Routes) -> None:
        """Writes each pair's result, times its share, as a part of `out`."""
        self._launch(y, out.address, out.stride, routes, rows="pairs", weighted=True)

    def shared(self, y: Pending, out: Floats, routes: Routes, gated: bool) -> None:
        """Writes the shared expert's result as the last part of `out`."""
        before = self._program.rows * (4 * routes.top_k)
        shares = routes.shares.plus(before) if gated else None
        own = Floats(out.address.plus(before * out.stride), out.size, out.stride)
        self._launch(y, own.address, own.stride, shares=shares, weighted=gated)
        add_lora(self._program, *y, own, shares)

    def logits(self, y: Pending, head: LmHead) -> None:
        self._launch(
            y, Address("logits"), y.matrix.output_size, rows="outputs", scale=head.scale, softcap=head.softcap
        )

    def _parts(self, matrix: Matrix) -> int:
        """It depends only on the matrix, since the bits depend on it."""
        bits = min(layout.bits for _, layout in self._program.model.packed(matrix).segments)
        wanted = WANTED_OUTPUTS[max(bits, 8)] // matrix.output_size
        most = 1 if matrix.per_head else max(1, min(MAX_PARTS, wanted, matrix.inputs.padded // MIN_SPAN))
        return -(-matrix.inputs.padded // _span(matrix, 1 << most.bit_length() - 1))

    def _runs(self, matrix: Matrix) -> list[_Run]:
        packed, runs = self._program.model.packed(matrix), list[_Run]()
        words = [layout.panel_words(packed.depth) for _, layout in packed.segments]
        if packed.interleaved and len({layout for _, layout in packed.segments}) > 1:
            return [
                _Run(layout, panels, sum(words[:n]), n, sum(words))
                for n, (panels, layout) in enumerate(packed.segments)
            ]
        word = panel = 0
        for (panels, layout), stride in zip(packed.segments, words, strict=True):
            if runs and runs[-1].layout == layout:
                runs[-1] = runs[-1]._replace(panels=runs[-1].panels + panels)
            else:
                runs.append(_Run(layout, panels, word, panel, stride))
            word, panel = word + panels * stride, panel + panels
        return runs

    def _launch(
        self,
        y: Pending,
        out: Address,
        out_stride: int,
        routes: Routes | None = None,
        parts: int = 1,
        shares: Address | None = None,
        **options: object,
    ) -> Size:
        """Gives how many parts are left for the next kernel to add."""
        program, (x, matrix) = self._program, y
        depth, runs, left = matrix.inputs.padded, self._runs(matrix), list[Size]()
        rows, indices = program.rows, routes.lists if routes else UNUSED
        if options.get("rows") == "outputs":
            rows, indices = program.counts["outputs"], program.plan("outputs")
        for run in runs:
            op = Op(run.layout, depth % _LONGEST_BLOCK == 0, matrix.biased, **options)  # type: ignore[arg-type]
            op, width = replace(op, experts=power_of_two(matrix.count) if routes else 0), run.panels * GROUP
            before = 4 * GROUP * run.first_panel
            pointers = (
                x.address,
                program.weight(matrix.name).plus(4 * run.first_word),
                program.weight(matrix.bias_name).plus(before),
                indices,
                routes.counts if routes else UNUSED,
                routes.shares if routes else shares or UNUSED,
                out.plus(before),
            )
            numbers = rows, width, depth, _span(matrix, parts), x.size, out_stride, run.stride
            numbers += (program.model.packed(matrix).words * (matrix.count > 1),)  # type: ignore[assignment]
            default = program.tiles.for_matmul(matrix.role, run.layout, width * depth * matrix.count)
            may_add = parts > 1 and len(runs) == 1 and not matrix.biased
            others = partial(matmul_candidates, program.tiles.architecture, run.layout.bits, may_add)
            name, launches = f"{matrix.role} {run.layout.name} {width}x{depth}", []
            for tile, is_used in program.choices(name, Tunable(default, others), rows):
                adds_parts = tile.adds_parts and may_add
                own = self._kernel_tile(tile._replace(adds_parts=adds_parts), op)
                grid = (
                    _row_tiles(rows, tile.rows, matrix, routes) * is_used,
                    ceil_div(width, own.outputs),
                    matrix.count if matrix.per_head else 1 if adds_parts else parts,
                )
                launches.append(
                    launch("matmul.matmul", grid, pointers, numbers, tile.warps, tile.stages, OP=op, TILE=own)
                )
                left += [is_used * (1 - parts)] * adds_parts
            program.run(*launches)
        return sum(left, parts)

    def _kernel_tile(self, tile: Tile, op: Op) -> _KernelTile:
        architecture, is_quantized = self._program.tiles.architecture, op.layout.bits < 16
        outputs = max(tile.outputs, 2 * GROUP) if op.mlp else tile.outputs
        has_warp_groups = architecture in ("sm_90", "sm_100", "sm_103") and tile.warps >= 4 and outputs >= 64
        return _KernelTile(
            tile.rows,
            outputs,
            tile.inputs,
            tile.transposed or is_quantized,
            tile.adds_parts,
            min(4, max(2, outputs // (8 * tile.warps))),
            is_quantized and architecture.startswith("sm_") and not has_warp_groups,
        )


def _span(matrix: Matrix, parts: int) -> int:
    return -(-matrix.inputs.padded // (parts * _LONGEST_BLOCK)) * _LONGEST_BLOCK


def _row_tiles(rows: Symbol, height: int, matrix: Matrix, routes: Routes | None) -> Size:
    if not routes:
        return ceil_div(rows, height)
    pairs = rows * routes.top_k  # The most that there can be. The rest return at once.
    return (pairs + pairs.at_most(matrix.count) * (height - 1)) // height
