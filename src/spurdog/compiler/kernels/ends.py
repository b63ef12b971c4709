"""The kernels before the first layer and after the last: from tokens, and to logits."""

import math

from spurdog.compiler.kernels.draw import Sampler
from spurdog.compiler.kernels.layers import linear_kernel
from spurdog.compiler.kernels.matmul import Product
from spurdog.compiler.kernels.memory import Geometry, Step, within
from spurdog.compiler.kernels.norms import norm_bindings, normalize
from spurdog.compiler.kernels.numerics import LOG2_E, capped, cos_sin, exp2, hadamard
from spurdog.compiler.layouts import GROUP
from spurdog.compiler.mlir.kernel import Kernel, Pointer, Variable
from spurdog.compiler.mlir.values import Type, Value, join
from spurdog.core.shape import Rope


def embed(geometry: Geometry) -> Kernel:
    """Row `x`: unpacks its token's embedding, and works out the rotations for its position."""
    shape, matrix = geometry.shape, geometry.matrices["embedding"]
    bindings = ["work", "weights", "plan", *norm_bindings(geometry), *["positions"] * shape.learned_positions]
    k = Kernel("embed", [*bindings, *["segments"] * bool(shape.segments)], ["rows", "context"])
    step, row = Step(k, geometry), k.x
    token = step.token(row) % shape.vocab_size if shape.segments else step.token(row)
    panel, column = token // GROUP, token % GROUP
    with k.loop(0, matrix.depth) as group:
        block = k.view("weights", "i32") + (panel * matrix.depth + group) * matrix.block_words
        values = _unpack(k, geometry, block, column) * shape.embedding_scale
        for name, entry in (
            ("positions", step.position(row)),
            ("segments", step.token(row) // shape.vocab_size),
        ):
            if name in k.bindings:
                values += (k.view(name, "f32") + (entry * matrix.depth + group) * GROUP).load(GROUP)
        step.residual(row, group).store(within(k, group, shape.width, values, 0))
    normalize(k, geometry, row)

    ropes = [*shape.ropes, *[Rope(())] * (bool(shape.ropes) and -1 in shape.layer_ropes)]
    for table, rope in enumerate(ropes):
        _write_rope(k, geometry, rope, step.position(row), step.rope(row, table))
    return k


def _unpack(k: Kernel, geometry: Geometry, block: Pointer, column: Value) -> Value:
    """One output's 32 weights."""
    matrix = geometry.matrices["embedding"]
    words = join([(block + column + word * GROUP).load(1) for word in range(matrix.bits)])
    if matrix.bits == 16:
        return (words.bitcast("i16").to("i32") << 16).bitcast("f32")
    if matrix.bits == 4:
        words = (words & 0x0F0F0F0F).shuffle([0, 4, 1, 5, 2, 6, 3, 7], words >> 4 & 0x0F0F0F0F)
    values = (words.bitcast("i8").to("i32", unsigned=True) - (1 << matrix.bits - 1)).to("f32")
    scale = ((block + matrix.value_words).view("f16") + column).load().to("f32")
    return hadamard(values) * (scale * (1 / GROUP)) if geometry.layout.rotated else values * scale


def _write_rope(k: Kernel, geometry: Geometry, rope: Rope, position: Value, table: Pointer) -> None:
    pairs = geometry.head_size // 2
    for at in range(0, pairs, 16):

        def part(numbers: tuple[float, ...], rest: float, at: int = at) -> Value:
            return k.constant((*numbers, *[rest] * pairs)[at : at + 16], Type("f32", 16))

        frequencies = part(rope.frequencies, 0)
        if rope.long_frequencies:
            frequencies = part(rope.long_frequencies, 0).where(
                k.size("context") > rope.long_after, frequencies
            )
        waves = cos_sin(frequencies * position.to("i32").to("f32"))
        for offset, wave in zip((0, pairs), waves, strict=True):
            (table + (at + offset)).store(wave * part((rope.gain,) * len(rope.frequencies), 1))


def pick(geometry: Geometry) -> Kernel:
    """Gathers the rows whose logits are wanted."""
    k = Kernel("pick", ["work", "plan"], ["rows", "outputs"])
    step = Step(k, geometry)
    with k.loop(0, k.size("outputs")) as output, k.loop(0, geometry.width_groups) as group:
        source, target = (
            step.record("normed", step.output_row(output), group),
            step.record("inner", output, group),
        )
        for word in range(geometry.record_words):
            (target + word).store((source + word).load())
    return k


def head(geometry: Geometry) -> Kernel:
    shape, matrix = geometry.shape, geometry.matrices["head"]
    k = linear_kernel("head", matrix, ["logits"], ["outputs"])
    product = Product(k, geometry, matrix, "inner", k.size("outputs"), normed=True)
    with product.strips(1) as group, product.rows() as (row, (values,)):
        at = k.view("logits", "f32") + row * geometry.logits_words + group * GROUP
        logits = capped(values, shape.logit_cap) if shape.logit_cap else values
        at.store(within(k, group, shape.vocab_size, logits, -math.inf))
    return k


def summarize(geometry: Geometry) -> Kernel:
    """Output `x`: finds its first best token and its normalizer, and draws a token if asked to."""
    k = Kernel("summarize", ["logits"], ["outputs"])
    logits, end = (
        k.view("logits", "f32") + k.x * geometry.logits_words,
        geometry.matrices["head"].panels * GROUP,
    )
    with k.when(k.x < k.size("outputs")):
        peaks = Variable(logits.load(GROUP))
        with k.loop(GROUP, end, GROUP) as at:
            peaks.value = peaks.value.max((logits + at).load(GROUP))
        peak = peaks.value.highest()
        totals, best = Variable(k.zeros("f32", 16)), Variable(k.constant(end, Type("i32", 16)))
        with k.loop(0, end, 16) as at:
            values = (logits + at).load(16)
            totals.value += exp2((values - peak) * LOG2_E)
            best.value = best.value.min((k.iota(16) + at.to("i32")).where(values.equals(peak), end))
        summary = logits + (geometry.logits_words - 3)
        token = Variable(best.value.fold(Value.min).lane(0))
        (summary + 1).view("i32").store(token.value)
        (summary + 2).store(totals.value.sum().math("log") + peak)
        Sampler(k, logits, geometry.shape.vocab_size, peak, summary + -6).draw(token)
        summary.view("i32").store(token.value)
    return k
