"""The kernels before the first layer and after the last: from tokens, and to logits."""

import math

from spurdog.compiler.kernels.layers import linear_kernel
from spurdog.compiler.kernels.matmul import BLOCK_WORDS, Product
from spurdog.compiler.kernels.memory import RECORD, Geometry, Step
from spurdog.compiler.kernels.numerics import LOG2_E, cos_sin, exp2, hadamard
from spurdog.compiler.layouts import BLOCK_VALUES, GROUP, Matrix
from spurdog.compiler.mlir.kernel import Kernel, Variable
from spurdog.compiler.mlir.values import Type, Value


def embed(geometry: Geometry, matrix: Matrix) -> Kernel:
    """Row `x`: unpacks its token's embedding, and works out the rotation for its position."""
    k = Kernel("embed", ["work", "weights", "gain", "plan"], ["rows"])
    shape, step, row = geometry.shape, Step(k, geometry), k.x
    panel, column = step.token(row) // GROUP, step.token(row) % GROUP
    gathered = k.scratch("i32", GROUP // 4)
    with k.loop(0, matrix.depth) as group:
        block = k.view("weights", "i32") + (panel * matrix.depth + group) * BLOCK_WORDS
        for word in range(GROUP // 4):
            (gathered + word).store((block + column + word * GROUP).load())
        quantized = gathered.load(GROUP // 4).bitcast("i8").to("i32", unsigned=True) - 128
        scale = ((block + BLOCK_VALUES // 4).view("f16") + column).load().to("f32")
        values = hadamard(quantized.to("f32")) * (scale * (1 / GROUP))
        step.set_residual(row, group, _before(k, group, shape.width, values, 0))

    pairs = geometry.head_size // 2
    frequencies = shape.rope_frequencies + (0.0,) * (pairs - len(shape.rope_frequencies))
    position = step.position(row).to("i32").to("f32")
    for at in range(0, pairs, 16):
        angles = k.constant(frequencies[at : at + 16], Type("f32", 16)) * position
        for offset, wave in zip((0, pairs), cos_sin(angles), strict=True):
            (step.rope(row) + (at + offset)).store(wave * shape.rope_gain)
    return k


def _before(k: Kernel, group: Value, size: int, values: Value, padding: float) -> Value:
    """A group of a row that is `size` long, with `padding` past the row's end."""
    if size % GROUP == 0:
        return values
    return values.where(k.iota(GROUP) + (group * GROUP).to("i32") < size, padding)


def pick(geometry: Geometry) -> Kernel:
    """Gathers the rows whose logits are wanted."""
    k = Kernel("pick", ["work", "plan"], ["rows", "outputs"])
    step = Step(k, geometry)
    with k.loop(0, k.size("outputs")) as output, k.loop(0, geometry.width_groups) as group:
        source, target = (
            step.record("normed", step.output_row(output), group),
            step.record("inner", output, group),
        )
        for word in range(RECORD):
            (target + word).store((source + word).load())
    return k


def head(geometry: Geometry, matrix: Matrix) -> Kernel:
    k = linear_kernel("head", matrix, ["logits"], ["outputs"])
    product = Product(k, geometry, matrix, "inner", k.size("outputs"), normed=True)
    with product.strips(1) as group, product.rows() as (row, (values,)):
        at = k.view("logits", "f32") + row * geometry.logits_words + group * GROUP
        at.store(_before(k, group, geometry.shape.vocab_size, values, -math.inf))
    return k


def summarize(geometry: Geometry, matrix: Matrix) -> Kernel:
    """Output `x`: finds its first best token and its normalizer, which is all that greedy decoding reads."""
    k = Kernel("summarize", ["logits"], ["outputs"])
    logits, end = k.view("logits", "f32") + k.x * geometry.logits_words, matrix.panels * GROUP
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
        summary = logits + (geometry.logits_words - 2)
        summary.view("i32").store(best.value.fold(Value.min).lane(0))
        (summary + 1).store(totals.value.sum().math("log") + peak)
    return k
