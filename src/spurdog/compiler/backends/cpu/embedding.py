"""The first kernel: from tokens to the residual stream."""

from spurdog.compiler.backends.common.blocks import STEPS, Block
from spurdog.compiler.backends.common.numerics import cos_sin, hadamard
from spurdog.compiler.backends.common.plan import rope_tables
from spurdog.compiler.backends.common.workspace import Floats
from spurdog.compiler.backends.cpu.kernel_sets import KernelSet
from spurdog.compiler.backends.cpu.norms import Inputs, normalize
from spurdog.compiler.backends.cpu.panel import E4M3_SCALE, float_in, widened
from spurdog.compiler.backends.cpu.work_stealing import ENOUGH_ITEMS, work_items
from spurdog.compiler.backends.cpu.workspace import Step, Workspace, is_fusable, load_group, mask_padding
from spurdog.compiler.mlir.kernel import Kernel, Pointer
from spurdog.compiler.mlir.values import Type, Value, join
from spurdog.core.bundle import Extra
from spurdog.core.layouts import Factor, Layout
from spurdog.core.parameters import GROUP, groups
from spurdog.core.spec import Rope


def embed(workspace: Workspace, layout: Layout | None, then: Inputs) -> Kernel:
    """Unpacks each token's embedding, and works out RoPE's tables for its position.

    A work item is some groups of one row, or all of them if a norm needs that.
    """
    k, spec, depth = Kernel("embed"), workspace.spec, workspace.hidden_groups
    step, embedding = Step(k, workspace), spec.embedding
    parts = min(depth, ENOUGH_ITEMS) if all(is_fusable(each.norm) for each in then) else 1
    with work_items(k, k.size("rows") * parts) as item:
        row, part = item // parts, item % parts
        first, last = ((part + end) * depth // parts for end in (0, 1))
        token = step.token(row) % spec.vocab_size if embedding.token_types else step.token(row)
        with k.loop(first, last) as group:
            values = k.zeros("f32", GROUP)
            if layout:
                values = _unpack(k, workspace, layout, depth, token, group) * embedding.scale
            if spec.embedding_width:
                given = (step.embedding(row) + group * GROUP).load(GROUP)
                values = given.where(step.extra(row, Extra.EMBEDDING) > 0, values)
            if embedding.learned_positions:
                values += load_group(k, "positions", step.position(row) * depth + group)
            if embedding.token_types:
                values += load_group(k, "segments", step.token(row) // spec.vocab_size * depth + group)
            step.residual(row, group).store(mask_padding(k, group, spec.hidden_size, values, 0))
        normalize(k, workspace, then, row, (first, last))
        with k.when(part.equals(0)):
            for (rope, size), start in rope_tables(spec).items():
                _write_rope(k, rope, size // 2, step.rope_positions(row, rope), step.rope(row, start, size))
    return k


def lookup(workspace: Workspace, layout: Layout, target: Floats) -> Kernel:
    """Row `x`: unpacks its token's row of another embedding."""
    k, depth = Kernel("lookup"), groups(target.size)
    step = Step(k, workspace)
    with k.loop(0, depth) as group:
        values = _unpack(k, workspace, layout, depth, step.token(k.x), group)
        (step.row(target, k.x) + group * GROUP).store(values)
    return k


def _unpack(k: Kernel, workspace: Workspace, layout: Layout, depth: int, token: Value, group: Value) -> Value:
    """32 of one output's weights."""
    column = token % GROUP
    block = Block(layout, k.view("weights", "i32") + token // GROUP * layout.panel_words(depth), group)
    if layout.bits == 16:
        words = join([(block.values + column + word * GROUP).load(1) for word in range(layout.bits)])
        return (words.bitcast("i16").to("i32") << 16).bitcast("f32")
    codes = join([block.codes(lambda row: (row + column).load(1), step) for step in range(STEPS)])
    if layout.table:
        values = KernelSet(workspace.ops.tuning).lookup(layout.table, codes).bitcast("i8").to("f32")
    else:
        wide = codes.bitcast("i8").to("i32", unsigned=True)
        values = (
            float_in(layout, wide, 0) * E4M3_SCALE if layout.is_float else (wide - layout.offset).to("f32")
        )

    def load(factor: Factor, row: Pointer) -> Value:
        return widened(factor, (row.view(f"i{8 * factor.bytes}") + column).load(1)).lane(0)

    parts = []
    for part, integers in enumerate(values.split(GROUP // layout.parts)):
        scale, minimum = block.scale_and_minimum(load, part)
        assert scale
        if layout.rotated and not minimum:  # In this order, the transform is exact.
            return hadamard(integers) * (scale * (1 / GROUP))
        parts.append(integers * scale + minimum if minimum else integers * scale)
    return hadamard(join(parts)) * (1 / GROUP) if layout.rotated else join(parts)


def _write_rope(k: Kernel, rope: Rope, pairs: int, positions: list[Value], table: Pointer) -> None:
    for at in range(0, pairs, 16):

        def part(numbers: tuple[float, ...], rest: float, at: int = at) -> Value:
            return k.constant((*numbers, *[rest] * pairs)[at : at + 16], Type("f32", 16))

        frequencies = part(rope.frequencies, 0)
        if rope.long_frequencies:
            frequencies = part(rope.long_frequencies, 0).where(
                k.size("context") > rope.long_after, frequencies
            )
        position = positions[0].splat(16)
        for axis, other in enumerate(positions[1:], 1):
            position = other.splat(16).where(part(rope.axes, 0).equals(axis), position)
        waves = cos_sin(frequencies * position.to("f32"))
        for offset, wave in zip((0, pairs), waves, strict=True):
            (table + (at + offset)).store(wave * part((rope.attention_factor,) * len(rope.frequencies), 1))
