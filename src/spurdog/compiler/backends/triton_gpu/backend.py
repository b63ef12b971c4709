"""The Triton backend. It lists a step's launches, and needs Triton only to finish."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from spurdog.compiler.backend import ALL_FEATURES, Backend, NextInput, NormWeights, ResidualAdd
from spurdog.compiler.backends.common.plan import PAGE
from spurdog.compiler.backends.triton_gpu import recurrent
from spurdog.compiler.backends.triton_gpu.attention import SEGMENT, AttentionLayers
from spurdog.compiler.backends.triton_gpu.launch import (
    Address,
    Clear,
    Copy,
    ceil_div,
    launch,
)
from spurdog.compiler.backends.triton_gpu.matmuls import Matmuls, Pending, Routes
from spurdog.compiler.backends.triton_gpu.norms import add_norm, with_weights
from spurdog.compiler.backends.triton_gpu.program import Activations, Floats, Program, lines_per_program
from spurdog.compiler.backends.triton_gpu.recorder import Function, write_module
from spurdog.compiler.backends.triton_gpu.sampling import sampling_commands, scratch_bytes
from spurdog.compiler.backends.triton_gpu.tiles import Tiles, choice_name
from spurdog.compiler.source import ModuleSource
from spurdog.core.bundle import ProgramInterface, RecordingInterface, stage_name
from spurdog.core.layouts import LAYOUTS, PackedModel
from spurdog.core.parameters import GROUP, Axis, Matrix
from spurdog.core.recording import SAMPLING_COUNTS, buffer_names, power_of_two
from spurdog.core.spec import (
    Attention,
    Embedding,
    Experts,
    LatentAttention,
    LmHead,
    Mlp,
    PerLayerInput,
    Recurrent,
)

_PRODUCTS_PER_SECOND = 5e13
_ROUTED_ROWS = 4


class _Queries(NamedTuple):
    """Latent attention's, which are ready to attend."""

    address: Address


Result = Pending | Floats | _Queries


class TritonBackend(Backend[Activations, Result]):
    name = "Triton"
    features = ALL_FEATURES
    layouts = frozenset(LAYOUTS.values())

    def __init__(self, tiles: Tiles, model: PackedModel) -> None:
        super().__init__(model)
        program = self.program = Program(model, tiles)
        self._spec, self._matmuls, self._attention = model.spec, Matmuls(program), AttentionLayers(program)
        self._residual = program.floats("residual", Axis(model.spec.hidden_size).padded)
        routers = {layer: each.router for layer, each in model.spec.branches if isinstance(each, Experts)}
        # Every layer has its own counts of pairs, so that one command clears them all.
        size = max(
            (4 * max(power_of_two(router.num_experts), GROUP) for router in routers.values()), default=0
        )
        counts = program.section("expert counts", size * len(routers))
        self._expert_counts = {layer: counts.plus(size * number) for number, layer in enumerate(routers)}
        if routers:
            program.run(Clear(counts, size * len(routers)))

    def embed(self, then: Sequence[NextInput]) -> list[Activations]:
        spec = self._spec
        if spec.projector:
            rows = self.embeddings(0, self._residual.size)
        else:
            rows = self._lookup(spec.embedding_matrix, replace(spec.embedding, per_layer=None))
        if spec.images:
            self._copy_embeddings(0, rows, keeps_tokens=True)
        return self._update(rows, ResidualAdd(None, 1.0, None), then, adds=False)

    def lookup(self, table: Matrix) -> Floats:
        return self._lookup(table, Embedding())

    def embeddings(self, start: int, size: int) -> Floats:
        return self._copy_embeddings(start, self.program.floats("embeddings", size), keeps_tokens=False)

    def linear(self, x: Activations, matrix: Matrix) -> Pending:
        return Pending(x, matrix)

    def clipped_linear(self, x: Activations, matrix: Matrix) -> Floats:
        return self._matmuls.clipped(x, matrix)

    def split(self, y: Result, matrix: Matrix) -> dict[str, Result]:
        whole = self._stored(y)
        return {
            role: whole.columns(matrix.start_of(role), outputs.padded) for role, outputs in matrix.segments
        }

    def as_input(self, y: Result, then: Matrix, norm: NormWeights | None = None) -> Activations:
        target = self._input_of(then)
        add_norm(
            self.program, then.inputs.length, self._stored(y, may_split=True), norm=norm, targets=[target]
        )
        return target

    def add(self, terms: Sequence[tuple[Result, NormWeights | None]]) -> Floats:
        stored = [(self._stored(y, may_split=True), with_weights(self.program, norm)) for y, norm in terms]
        total = self.program.floats(f"sum of {[y.address for y, _ in stored]}", self._residual.size)
        for number, (y, norm) in enumerate(stored):
            add_norm(self.program, self._spec.hidden_size, y, norm, total=total, adds=number > 0)
        return total

    def attention(self, y: Result, attention: Attention, layer: int, then: Matrix, /) -> Activations:
        target = self._input_of(then)
        if isinstance(y, _Queries):
            self._attention.attend(y.address, None, attention, layer, target)
            return target
        has_wide_norm = attention.qk_norm and not attention.qk_norm.per_head
        qkv = self._stored(y, may_split=not (has_wide_norm or attention.output_gate))
        queries = self._attention.queries(qkv, attention, layer)
        if self._spec.projector:
            self.next_stage()
        self._attention.attend(queries, qkv, attention, layer, target)
        return target

    def latent_heads(
        self, queries: tuple[Result, Result], key: tuple[Result, Result], branch: LatentAttention, layer: int
    ) -> _Queries:
        query_parts, key_parts = ([self._stored(part) for part in parts] for parts in (queries, key))
        return _Queries(self._attention.latent_queries(query_parts, key_parts, branch, layer))

    def recurrent(self, y: Result, mixer: Recurrent, layer: int, then: Matrix) -> Activations:
        target = self._input_of(then)
        recurrent.mix(self.program, self._attention.cache, self._stored(y), mixer, layer, target)
        return target

    def activation(self, y: Result, mlp: Mlp, then: Matrix, /) -> Activations:
        assert not isinstance(y, _Queries)
        return self._matmuls.activated(y, mlp, then)

    def experts(
        self, x: Activations, logits: Result, shared: Result | None, branch: Experts, layer: int, /
    ) -> Floats:
        program, router, scores = self.program, branch.router, self._stored(logits, may_split=True)
        lists, shares = (
            program.section("pairs", 4 * router.num_experts),
            program.section("shares", 4 * router.top_k + 4),
        )
        routes = Routes(self._expert_counts[layer], lists, shares, router.top_k)
        weights = program.weight("selection_bias", layer), program.weight("expert_scales", layer)
        program.run(
            launch(
                "routing.route",
                (ceil_div(program.rows, _ROUTED_ROWS),),
                (scores.address, *weights, program.plan("rows"), routes.counts, lists, shares),
                (program.rows, scores.parts, scores.stride),
                ROUTER=replace(router, norm=None, bias=False),
                SHARED_GATE=branch.shared_gate,
                ROW_WORDS=program.row_words,
                PARTS=scores.most_parts,
                ROWS=_ROUTED_ROWS,
            )
        )
        first, last = branch.expert_matrices(layer, self._spec.hidden_size)
        hidden = self._matmuls.activated(Pending(x, first), branch.expert, last, routes)
        total = program.floats("experts", last.output_size, router.top_k + bool(shared))
        self._matmuls.weighted(Pending(hidden, last), total, routes)
        if shared:
            assert isinstance(shared, Pending)
            self._matmuls.shared(shared, total, routes, branch.shared_gate)
        return total

    def per_layer_input(
        self, gate: Result, inputs: tuple[Result, Result], branch: PerLayerInput, layer: int, then: Matrix
    ) -> Activations:
        program, target, per_layer = self.program, self._input_of(then), self._spec.embedding.per_layer
        assert per_layer
        embedding, projection = (
            self._stored(each).columns(layer * target.size, target.size) for each in inputs
        )
        sources, rows = (self._stored(gate), embedding, projection), lines_per_program(target.size)
        program.run(
            launch(
                "rows.per_layer_input",
                (ceil_div(program.rows, rows),),
                (*(each.address for each in sources), program.weight("per_layer_input_norm"), target.address),
                (program.rows, target.size, embedding.stride),
                BRANCH=branch,
                # The projection is scaled by hidden_size ** -0.5 before its norm, which only epsilon notices.
                EPS=per_layer.norm_eps * self._spec.hidden_size,
                ROTATES=target.rotated,
                ROWS=rows,
                BLOCK=power_of_two(target.size),
            )
        )
        return target

    def add_norm(self, y: Result, add: ResidualAdd, then: Sequence[NextInput], /) -> list[Activations]:
        return self._update(self._stored(y, may_split=True), add, then, adds=True)

    def logits(self, x: Activations, matrix: Matrix, head: LmHead) -> None:
        self._matmuls.logits(Pending(x, matrix), head)

    def pool(self) -> None:
        program, width = self.program, self._residual.size
        pointers = self._residual.address, program.plan("rows"), program.plan("outputs"), Address("logits")
        grid = program.counts["outputs"], ceil_div(width, 128)
        program.run(launch("rows.pool", grid, pointers, (width,), 1, ROW_WORDS=program.row_words, BLOCK=128))

    def next_stage(self) -> None:
        self.program.start_stage()

    def export(self, y: Result | None) -> None:
        rows = self._residual if y is None else self._stored(y)
        self.program.run(Copy(rows.address, Address("logits"), self.program.rows * (4 * rows.size)))

    def finish(self) -> tuple[ModuleSource, ProgramInterface]:
        buffers = buffer_names(len(self._spec.cache_groups))
        return ModuleSource(write_module(self.functions(), buffers, self.program.tiles)), self.interface()

    def functions(self) -> list[Function]:
        counts = [*self.program.counts, *map(choice_name, self.program.tiles.trials)]
        if self._spec.projector:
            return [Function(stage_name(n), counts, ops) for n, ops in enumerate(self.program.stages)]
        found = [Function("record_forward", counts, *self.program.stages)]
        if not self._spec.is_encoder:
            found.append(
                Function(
                    "record_sampling", SAMPLING_COUNTS, [tuple(sampling_commands(self._spec.vocab_size))]
                )
            )
        return found

    def interface(self) -> ProgramInterface:
        spec, attention = self._spec, self._attention
        scratch = 0 if spec.is_encoder else scratch_bytes(spec.vocab_size)
        return ProgramInterface(
            page_tokens=PAGE,
            page_bytes=tuple(4 * words for words in attention.cache.page_words),
            tile_rows=min(attention.tile_rows),
            work_words=self.program.work_bytes // 4,
            logits_words=3 * self._residual.size if spec.is_encoder else spec.head_matrix.output_size,
            products_per_second=_PRODUCTS_PER_SECOND,
            samples=not spec.is_encoder,
            state_bytes=4 * attention.cache.state_words,
            recording=RecordingInterface(
                attention.tile_rows,
                SEGMENT,
                attention.segment_bytes,
                scratch,
                tuple(self.program.tiles.trials),
            ),
        )

    def _stored(self, y: Result, may_split: bool = False) -> Floats:
        assert not isinstance(y, _Queries)
        return self._matmuls.stored(y, may_split)

    def _input_of(self, matrix: Matrix) -> Activations:
        return self.program.activations(
            matrix.role, matrix.input_size, self.model.input_encoding(matrix).rotated
        )

    def _copy_embeddings(self, start: int, target: Floats, keeps_tokens: bool) -> Floats:
        pointers = Address("embeddings", 4 * start), self.program.plan("extras"), target.address
        self.program.run_on_rows("rows.embeddings", target.size, pointers, KEEPS_TOKENS=keeps_tokens)
        return target

    def _lookup(self, table: Matrix, embedding: Embedding) -> Floats:
        program, layout = self.program, self.model.layouts[table.name]
        out, block = (
            program.floats(f"rows of {table.role}", table.input_size),
            min(512, power_of_two(table.input_size)),
        )
        rows, weights = lines_per_program(block), map(program.weight, ("positions", "segments"))
        program.run(
            launch(
                "matmul.lookup",
                (ceil_div(program.rows, rows), ceil_div(out.size, block)),
                (program.weight(table.name), program.plan("rows"), Address("results"), *weights, out.address),
                (program.rows, out.size, layout.panel_words(out.size // GROUP), self._spec.vocab_size),
                ROW_WORDS=program.row_words,
                LAYOUT=layout,
                EMBEDDING=embedding,
                ROWS=rows,
                BLOCK=block,
            )
        )
        return out

    def _update(
        self, y: Floats, add: ResidualAdd, then: Sequence[NextInput], adds: bool
    ) -> list[Activations]:
        """The first launch changes the residual stream. Each norm after the first needs another."""
        program, size, total = self.program, self._spec.hidden_size, self._residual
        inputs: list[Activations] = []
        runs = [(norm, list(run)) for norm, run in groupby(then, lambda each: each.norm)]
        for number, (norm, run) in enumerate(runs or [(None, [])]):
            rotations = [each.encoding.rotated for each in run]
            targets = {
                each: program.activations(f"normed {number} {each}", total.size, each) for each in rotations
            }
            inputs += [targets[each] for each in rotations]
            made = list(targets.values())
            if number:
                add_norm(program, size, None, total=total, adds=True, norm=norm, targets=made)
                continue
            add_norm(
                program,
                size,
                y,
                with_weights(program, add.norm),
                scale=add.scale,
                total=total,
                adds=adds,
                total_scale=add.residual_scale,
                norm=norm,
                targets=made,
            )
        return inputs
