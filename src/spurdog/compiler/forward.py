"""The forward pass. This is the only place that says in which order a model's ops run."""

from collections.abc import Callable, Sequence
from typing import Generic, assert_never

from spurdog.compiler.backend import Backend, Input, NextInput, NormWeights, Output, ResidualAdd
from spurdog.core.parameters import Axis, Matrix, qualified
from spurdog.core.spec import (
    Attention,
    Block,
    Experts,
    GatedDeltaNet,
    LatentAttention,
    LmHead,
    Mamba2,
    Mlp,
    Norm,
    Parallel,
    PerLayerInput,
    Projector,
    ShortConv,
)

_Reader = tuple[NormWeights | None, Matrix]
"""A matrix that reads the residual stream, and the norm before it."""


def forward(backend: Backend[Input, Output]) -> None:
    run, projector = _Forward(backend), backend.model.spec.projector
    run.vision_tower(projector) if projector else run.language_model()


class _Forward(Generic[Input, Output]):
    def __init__(self, backend: Backend[Input, Output]) -> None:
        self._backend, self._spec = backend, backend.model.spec
        self._size, self._padded = self._spec.hidden_size, Axis(self._spec.hidden_size).padded
        self._inputs: dict[NextInput, Input] = {}

    def language_model(self) -> None:
        backend, spec = self._backend, self._spec
        final = NormWeights(spec.final_norm, qualified(*spec.final_norm_place)), spec.head_matrix
        # Kernels fuse each norm into the op before it, so each op is told what comes next.
        readers: list[list[_Reader]] = [
            *(self._readers(block, layer) for layer, block in spec.blocks),
            [final],
        ]
        start = self._start_mtp if spec.is_mtp else backend.embed
        self._update(start, [*readers[0], *((None, each) for each in spec.per_layer_matrices[1:])])
        if spec.embedding.per_layer:
            table, projection = spec.per_layer_matrices
            [projected] = backend.split(self._linear(None, projection), projection).values()
            self._per_layer = backend.lookup(table), projected

        for (layer, block), then in zip(spec.blocks, readers[1:], strict=True):
            if spec.images and layer < spec.images.deepstack_layers and block is spec.layers[layer][-1]:
                self._add_block(block, layer, [])
                self._add(backend.embeddings((layer + 1) * self._padded, self._padded), then)
            else:
                self._add_block(block, layer, then)
        if spec.has_mtp or spec.is_mtp:
            backend.hidden_states(final[0])
        if isinstance(spec.head, LmHead):
            backend.logits(self._input(*final), spec.head_matrix, spec.head)
        else:
            backend.pool()

    def vision_tower(self, head: Projector) -> None:
        backend, spec, patch = self._backend, self._spec, head.patch_matrix(self._size)
        readers, exports = (
            [*(self._readers(b, n) for n, b in spec.blocks), []],
            head.exports(len(spec.layers)),
        )
        backend.embed([])
        self._add(self._then(backend.embeddings(self._padded, patch.input_size), patch), readers[0])
        if not spec.layers:
            backend.export(None)
            backend.next_stage()
        for (layer, block), then in zip(spec.blocks, readers[1:], strict=True):
            self._add_block(block, layer, then)
            if block is spec.layers[layer][-1]:
                if layer in exports:
                    backend.export(None)
                backend.next_stage()
        for part in range(len(exports)):
            if part:
                backend.next_stage()
            first, *rest = head.matrices(part, self._size)
            y = self._then(backend.embeddings(0, first.input_size), first)
            for last in rest:
                y = backend.linear(backend.activation(y, head.hidden_layer(self._size), last), last)
            backend.export(y)

    def _add(self, y: Output, then: list[_Reader]) -> None:
        self._update(lambda inputs: self._backend.add_norm(y, ResidualAdd(None, 1, None), inputs), then)

    def _start_mtp(self, then: Sequence[NextInput]) -> list[Input]:
        backend, spec, matrix = self._backend, self._spec, self._spec.mtp_projection
        backend.embed([])
        first, second = (
            NormWeights(spec.final_norm, qualified(f"mtp_{part}_norm", spec.first_layer))
            for part in ("embedding", "hidden")
        )
        projected = backend.linear(backend.mtp_input((first, second), matrix), matrix)
        return backend.add_norm(projected, ResidualAdd(None, 1, None), then)

    def _add_block(self, block: Block, layer: int, then: list[_Reader]) -> None:
        y = self._branch(block, layer)
        scalar = qualified("residual_scale", layer) if block.scales_residual else None
        add = ResidualAdd(_post_norm(block, layer), block.scale, scalar)
        self._update(lambda inputs: self._backend.add_norm(y, add, inputs), then)

    def _branch(self, block: Block, layer: int) -> Output:
        backend, branch, norm = self._backend, block.branch, _pre_norm(block, layer)
        if isinstance(branch, Parallel):
            return backend.add(
                [(self._branch(each, layer), _post_norm(each, layer)) for each in branch.blocks]
            )
        if isinstance(branch, Experts):
            return self._experts(norm, branch, layer)
        first, *_, last = branch.matrices(layer, self._size)
        y = self._linear(norm, first)
        match branch:
            case Attention():
                x = backend.attention(y, branch, layer, last)
            case LatentAttention():
                x = self._latent_attention(y, branch, layer)
            case ShortConv() | GatedDeltaNet() | Mamba2():
                x = backend.recurrent(y, branch, layer, last)
            case Mlp():
                x = backend.activation(y, branch, last)
            case PerLayerInput():
                x = backend.per_layer_input(y, self._per_layer, branch, layer, last)
            case _:
                assert_never(branch)
        return self._multiply(x, last)

    def _experts(self, norm: NormWeights | None, experts: Experts, layer: int) -> Output:
        backend, shared = self._backend, None
        if experts.shared:
            gate_up, down = experts.shared_matrices(layer, self._size)
            shared = backend.linear(
                backend.activation(self._linear(norm, gate_up), experts.shared, down), down
            )
        logits = self._linear(*self._router(norm, experts, layer))
        first, _ = experts.expert_matrices(layer, self._size)
        if not experts.latent_size:
            return backend.experts(self._input(norm, first), logits, shared, experts, layer)
        down, up = experts.latent_matrices(layer, self._size)
        routed = backend.experts(
            backend.as_input(self._linear(norm, down), first), logits, None, experts, layer
        )
        y = self._then(routed, up)
        return backend.add([(y, None), (shared, None)]) if shared else y

    def _latent_attention(self, y: Output, branch: LatentAttention, layer: int) -> Input:
        backend = self._backend
        first, *query_up, key_up, value_up, last = branch.matrices(layer, self._size)
        parts = backend.split(y, first)
        for matrix in query_up:
            norm = _weights(branch.norm, "query_latent_norm", layer)
            parts |= backend.split(self._then(parts["query_latent"], matrix, norm), matrix)
        queries = self._then(parts["query"], key_up), parts["query_rope"]
        qkv = backend.latent_heads(queries, (parts["kv_latent"], parts["key_rope"]), branch, layer)
        latents = backend.attention(qkv, branch.absorbed, layer, value_up)
        return backend.as_input(backend.linear(latents, value_up), last)

    def _then(self, y: Output, matrix: Matrix, norm: NormWeights | None = None) -> Output:
        return self._backend.linear(self._backend.as_input(y, matrix, norm), matrix)

    # Reading the residual stream.

    def _readers(self, block: Block, layer: int) -> list[_Reader]:
        branch, norm, size = block.branch, _pre_norm(block, layer), self._size
        if isinstance(branch, Parallel):
            return [reader for each in branch.blocks for reader in self._readers(each, layer)]
        if not isinstance(branch, Experts):
            return [(norm, branch.matrices(layer, size)[0])]
        routed = branch.latent_matrices(layer, size) or branch.expert_matrices(layer, size)
        firsts = *routed[:1], *branch.shared_matrices(layer, size)[:1]
        return [*((norm, matrix) for matrix in firsts), self._router(norm, branch, layer)]

    def _router(self, norm: NormWeights | None, experts: Experts, layer: int) -> _Reader:
        own = _weights(experts.router.norm, "router_norm", layer)
        return own or norm, experts.router_matrix(layer, self._size)

    def _update(self, op: Callable[[list[NextInput]], list[Input]], readers: list[_Reader]) -> None:
        """Runs an op that changes the residual stream. Readers that want the same input share it."""
        wanted = list(dict.fromkeys(self._wanted(*reader) for reader in readers))
        self._inputs = dict(zip(wanted, op(wanted), strict=True))

    def _wanted(self, norm: NormWeights | None, matrix: Matrix) -> NextInput:
        return NextInput(norm, self._backend.model.input_encoding(matrix))

    def _input(self, norm: NormWeights | None, matrix: Matrix) -> Input:
        return self._inputs[self._wanted(norm, matrix)]

    def _linear(self, norm: NormWeights | None, matrix: Matrix) -> Output:
        return self._multiply(self._input(norm, matrix), matrix)

    def _multiply(self, x: Input, matrix: Matrix) -> Output:
        backend = self._backend
        return (backend.clipped_linear if self._spec.is_clipped(matrix) else backend.linear)(x, matrix)


def _pre_norm(block: Block, layer: int) -> NormWeights | None:
    return _weights(block.pre_norm, block.pre_norm_role, layer)


def _post_norm(block: Block, layer: int) -> NormWeights | None:
    return _weights(block.post_norm, block.post_norm_role, layer)


def _weights(norm: Norm | None, role: str, layer: int | None) -> NormWeights | None:
    return NormWeights(norm, qualified(role, layer)) if norm else None
