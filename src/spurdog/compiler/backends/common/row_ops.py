"""The norms, sums and copies between matmuls that have no fused kernel."""

from functools import reduce

from spurdog.compiler.backends.common.group_kernel import GroupKernel, NewKernel
from spurdog.compiler.backends.common.numerics import activate, inverse_rms
from spurdog.compiler.backends.common.workspace import Activations, Floats
from spurdog.compiler.mlir.kernel import Pointer
from spurdog.compiler.mlir.values import Value, fma
from spurdog.core.parameters import GROUP, groups
from spurdog.core.spec import LatentAttention, ModelSpec, Norm, PerLayerInput


def as_input(
    new: NewKernel, source: Floats, norm: Norm | None, size: int, target: Activations
) -> GroupKernel:
    """`size` is the row's without its padding."""
    g, count = new("as_input"), groups(source.size)
    parts = 1 if norm else count
    with g.items("rows", parts, batch=count) as (row, part):
        values = _Normed(g, g.step.row(source, row), size, norm, "norm")
        with g.k.loop(part, part + count // parts) as group:
            g.store_input(target, row, group, values.at(group))
    return g


def add(
    new: NewKernel, terms: tuple[tuple[Floats, Norm | None], ...], size: int, total: Floats
) -> GroupKernel:
    g = new("add")
    with g.items("rows", 1) as (row, _):
        rows = [_Normed(g, g.step.row(y, row), size, norm, f"norm{n}") for n, (y, norm) in enumerate(terms)]
        with g.k.loop(0, groups(size)) as group:
            values = reduce(Value.__add__, [each.at(group) for each in rows])
            g.store(g.step.row(total, row) + group * GROUP, values)
    return g


def embeddings(new: NewKernel, target: Floats) -> GroupKernel:
    """Copies a part of each row's input embedding, from the size "start" on."""
    g, count = new("embeddings"), groups(target.size)
    with g.items("rows", count, batch=count) as (row, group):
        values = g.load(g.step.embedding(row) + g.k.size("start") + group * GROUP)
        g.store(g.step.row(target, row) + group * GROUP, values)
    return g


def export(new: NewKernel, source: Floats | None, count: int) -> GroupKernel:
    """Copies `count` groups of each row to "logits". With no source, it copies the residual stream."""
    g = new("export")
    with g.items("rows", count, batch=count) as (row, group):
        given = g.step.row(source, row) + group * GROUP if source else g.step.residual(row, group)
        g.store(g.k.view("logits", "f32") + (row * count + group) * GROUP, g.load(given))
    return g


def clip_input(new: NewKernel, x: Activations, count: int, target: Activations) -> GroupKernel:
    g = new("clip_input")
    with g.items("rows", 1) as (row, _):
        read = g.input_reader(x, row)
        with g.k.loop(0, count) as group:
            g.store_input(target, row, group, _clamped(g, read(group), 0))
    return g


def clip_output(new: NewKernel, y: Floats, target: Floats, stride: int) -> GroupKernel:
    """The groups go `stride` groups apart."""
    g, count = new("clip_output"), groups(y.size)
    with g.items("rows", count, batch=count) as (row, group):
        values = _clamped(g, g.load(g.step.row(y, row) + group * GROUP), 2)
        g.store(g.step.row(target, row) + group * (stride * GROUP), values)
    return g


def _clamped(g: GroupKernel, values: Value, first: int) -> Value:
    least, most = (g.spread((g.k.view("bounds", "f32") + first + n).load()) for n in range(2))
    return values.max(least).min(most)


def per_layer_input(
    new: NewKernel, spec: ModelSpec, branch: PerLayerInput, sources: tuple[Floats, ...], target: Activations
) -> GroupKernel:
    """`sources` are the gate, and then the embedding and the projection, which have a part for each layer."""
    g, count, per_layer = new("per_layer_input"), groups(branch.size), spec.embedding.per_layer
    assert per_layer
    with g.items("rows", 1) as (row, _):
        gate, embedding, projection = (g.step.row(source, row) for source in sources)
        start = g.k.size("layer") * (count * GROUP)
        # The projection is scaled by hidden_size ** -0.5 before its norm, which only epsilon can notice.
        norm = Norm(per_layer.norm_eps * spec.hidden_size)
        projected = _Normed(g, projection + start, branch.size, norm, "norm")
        with g.k.loop(0, count) as group:
            given = fma(g.load(embedding + start + group * GROUP), branch.size**0.5, projected.at(group))
            gated = activate(branch.activation, g.load(gate + group * GROUP)) * given
            g.store_input(target, row, group, gated * 0.5**0.5)
    return g


def latent_heads(
    new: NewKernel, branch: LatentAttention, queries: tuple[Floats, ...], key: tuple[Floats, ...], qkv: Floats
) -> GroupKernel:
    """Lays each head out as `LatentAttention.absorbed` describes. The key comes after the queries."""
    g, heads = new("latent_heads"), branch.num_heads
    latent_size, rope_size = branch.latent_axis.padded, branch.rope_axis().padded

    def write(head: Pointer, latent: _Normed, rotary: Pointer) -> None:
        with g.k.loop(0, 2) as half:
            start = head + half * ((latent_size + rope_size) // 2)
            with g.k.loop(0, rope_size // 2, GROUP) as at:
                g.store(start + at, g.load(rotary + half * (rope_size // 2) + at))
            with g.k.loop(0, latent_size // 2 // GROUP) as group:
                values = latent.at(half * (latent_size // 2 // GROUP) + group)
                g.store(start + rope_size // 2 + group * GROUP, values)

    with g.items("rows", heads + 1, batch=8) as (row, head):
        target = g.step.row(qkv, row) + head * (latent_size + rope_size)
        with g.k.when(head < heads):
            latent, rotary = (g.step.row(part, row) for part in queries)
            write(target, _Normed(g, latent + head * latent_size), rotary + head * rope_size)
        with g.k.when(head.equals(heads)):
            latent, rotary = (g.step.row(part, row) for part in key)
            write(target, _Normed(g, latent, branch.kv_rank, branch.norm, "norm"), rotary)
    return g


class _Normed:
    """A row, after an RMSNorm if there is one. Its padding is zeros."""

    def __init__(
        self, g: GroupKernel, row: Pointer, size: int = 0, norm: Norm | None = None, binding: str = ""
    ) -> None:
        self._g, self._row, self._binding = g, row, binding
        self._factor = inverse_rms(g.dot(row, row, groups(size) * GROUP), size, norm.eps) if norm else None

    def at(self, group: Value) -> Value:
        g = self._g
        values = g.load(self._row + group * GROUP)
        if self._factor is None:
            return values
        return values * self._factor * g.load(g.k.view(self._binding, "f32") + group * GROUP)
