"""The first kernel: from tokens to the residual stream."""

import math
from collections.abc import Sequence

from spurdog.compiler.backends.common.blocks import Block
from spurdog.compiler.backends.common.plan import rope_tables
from spurdog.compiler.backends.common.workspace import Floats
from spurdog.compiler.backends.portable_gpu.norms import Inputs, elements, normalize
from spurdog.compiler.backends.portable_gpu.unpacking import column_weights, pick
from spurdog.compiler.backends.portable_gpu.workspace import Step, Workspace, encode, load_padded
from spurdog.compiler.mlir.gpu import THREADS, GpuKernel
from spurdog.compiler.mlir.kernel import Pointer
from spurdog.compiler.mlir.values import Type, Value
from spurdog.core.bundle import Extra
from spurdog.core.layouts import Layout
from spurdog.core.parameters import GROUP, groups
from spurdog.core.spec import Rope


def embed(workspace: Workspace, layout: Layout | None, then: Inputs) -> GpuKernel:
    """Row `x`: unpacks its token's embedding, and works out RoPE's tables for its position."""
    k, spec, embedding = GpuKernel("embed"), workspace.spec, workspace.spec.embedding
    step, size, depth = Step(k, workspace), spec.hidden_size, workspace.hidden_groups
    token, position = step.token(k.x), step.position(k.x)
    with elements(k, size) as at:
        value = k.zeros("f32")
        if layout:
            value = _unpack(k, layout, depth, token % spec.vocab_size, at) * embedding.scale
        if spec.embedding_width:
            given = (step.embedding(k.x) + at.min(size - 1)).load()
            value = given.where(step.extra(k.x, Extra.EMBEDDING) > 0, value)
        if embedding.learned_positions:
            value += load_padded(k, "positions", at, size, position * (depth * GROUP))
        if embedding.token_types:
            value += load_padded(k, "segments", at, size, token // spec.vocab_size * (depth * GROUP))
        (step.row(workspace.residual, k.x) + at).store(value.where(at < size, 0))
    normalize(k, workspace, then)

    for (rope, head_size), start in rope_tables(spec).items():
        table = step.row(workspace.rope, k.x) + start
        _write_rope(k, rope, head_size // 2, step.rope_positions(k.x, rope), table)
    return k


def lookup(workspace: Workspace, layout: Layout, target: Floats) -> GpuKernel:
    """Row `x`: unpacks its token's row of another embedding."""
    k = GpuKernel("lookup")
    step = Step(k, workspace)
    with elements(k, target.size) as at:
        (step.row(target, k.x) + at).store(_unpack(k, layout, groups(target.size), step.token(k.x), at))
    return k


def _unpack(k: GpuKernel, layout: Layout, depth: int, token: Value, at: Value) -> Value:
    panel = k.view("weights", "i32") + token // GROUP * layout.panel_words(depth)
    weights, scale = column_weights(Block(layout, panel, (at // GROUP).min(depth - 1)), token % GROUP)
    value = pick(weights, at % GROUP)
    return encode(k, value * scale if scale else value, layout.rotated)  # The rotation is its own inverse.


def _write_rope(k: GpuKernel, rope: Rope, pairs: int, positions: list[Value], table: Pointer) -> None:
    """Cosines, then sines. Angles are in 2**-32 of a turn, so that whole turns overflow away exactly."""

    def fixed_point(frequencies: Sequence[float], pair: Value) -> Value:
        found = k.zeros("i32")
        for number, frequency in enumerate(frequencies):
            fixed = (round(frequency / math.tau * 2**32) + 2**31) % 2**32 - 2**31
            found = k.constant(fixed, Type("i32")).where(pair.equals(number), found)
        return found

    with k.loop(k.thread, pairs, THREADS) as pair:
        each = fixed_point(rope.frequencies, pair)
        if rope.long_frequencies:
            each = fixed_point(rope.long_frequencies, pair).where(k.size("context") > rope.long_after, each)
        position = positions[0]
        for number, axis in enumerate(rope.axes):
            position = positions[axis].where(pair.equals(number), position) if axis else position
        angle = (each * position).to("f32") * (math.tau / 2**32)
        factor = k.constant(rope.attention_factor, Type("f32")).where(pair < len(rope.frequencies), 1)
        (table + pair).store(angle.math("cos") * factor)
        (table + pair + pairs).store(angle.math("sin") * factor)
