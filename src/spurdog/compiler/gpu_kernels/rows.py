"""The kernels between the products. Thread t has elements t, t + 128 and so on of one row."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from spurdog.compiler.gpu_kernels.formats import block_scale, pack_halves, weight_in, weight_word
from spurdog.compiler.gpu_kernels.memory import GpuGeometry, Step, gather
from spurdog.compiler.kernels.memory import PAGE
from spurdog.compiler.kernels.numerics import activate
from spurdog.compiler.layouts import GROUP
from spurdog.compiler.mlir.gpu import THREADS, GpuKernel
from spurdog.compiler.mlir.kernel import Pointer
from spurdog.compiler.mlir.values import Type, Value, fma
from spurdog.core.shape import Rope


@contextmanager
def _elements(k: GpuKernel, size: int) -> Iterator[Value]:
    """Every thread makes every turn, so the last may go past `size`."""
    with k.loop(0, size, THREADS) as start:
        yield start + k.thread


def _mean(k: GpuKernel, size: int, element: Callable[[Value], Value]) -> Value:
    total = k.register(0)
    with _elements(k, size) as at:
        total.value += element(at).where(at < size, 0)
    return k.across(Value.__add__, total.value)[0] * (1 / size)


def _inverse_spread(k: GpuKernel, geometry: GpuGeometry, element: Callable[[Value], Value]) -> Value:
    squares = _mean(k, geometry.shape.width, lambda at: element(at) * element(at))
    return 1 / (squares + geometry.shape.norm_eps).math("sqrt")


def _norm_bindings(geometry: GpuGeometry) -> list[str]:
    return ["gain", *["gain_bias"] * geometry.shape.layer_norm]


def _normalize(k: GpuKernel, geometry: GpuGeometry) -> None:
    """Makes the next product's input from row `x` of the residual stream."""
    shape, step = geometry.shape, Step(k, geometry)
    residual = step.work("residual", k.x)
    mean = _mean(k, shape.width, lambda at: (residual + at).load()) if shape.layer_norm else 0
    factor = _inverse_spread(k, geometry, lambda at: (residual + at).load() - mean)
    with _elements(k, shape.width) as at:
        value = ((residual + at).load() - mean) * factor * gather(k, "gain", at, shape.width)
        if shape.layer_norm:
            value += gather(k, "gain_bias", at, shape.width)
        (step.work("input", k.x) + at).store(step.encode(value))


def embed(geometry: GpuGeometry) -> GpuKernel:
    """Row `x`: unpacks its token's embedding, and works out the rotations for its position."""
    shape, matrix = geometry.shape, geometry.matrices["embedding"]
    bindings = [
        "work",
        "weights",
        "plan",
        *_norm_bindings(geometry),
        *["positions"] * shape.learned_positions,
    ]
    k = GpuKernel("embed", bindings, ["rows", "context"])
    step = Step(k, geometry)
    panel, column, position = step.token(k.x) // GROUP, step.token(k.x) % GROUP, step.position(k.x)
    with _elements(k, shape.width) as at:
        group, index = (at // GROUP).min(matrix.depth - 1), at % GROUP
        block = k.view("weights", "i32") + (panel * matrix.depth + group) * matrix.block_words
        value = weight_in(
            matrix, (block + weight_word(matrix, index) * GROUP + column).load(), index.to("i32")
        )
        if matrix.bits != 16:
            value *= block_scale(matrix, block, column)
        value = step.encode(value) * shape.embedding_scale  # The transform is its own inverse.
        if shape.learned_positions:
            value += gather(k, "positions", at, shape.width, position * geometry.width)
        (step.work("residual", k.x) + at).store(value.where(at < shape.width, 0))
    _normalize(k, geometry)

    for table, rope in enumerate([*shape.ropes, Rope(())]):
        _write_rope(k, geometry, rope, position, step.work("rope", k.x) + table * geometry.head_size)
    return k


def _write_rope(k: GpuKernel, geometry: GpuGeometry, rope: Rope, position: Value, table: Pointer) -> None:
    """Cosines, then sines. Angles are in 2**-32 of a turn, so that whole turns overflow away exactly."""

    def pace(frequencies: Sequence[float], pair: Value) -> Value:
        found = k.zeros("i32")
        for number, frequency in enumerate(frequencies):
            fixed = (round(frequency / math.tau * 2**32) + 2**31) % 2**32 - 2**31
            found = k.constant(fixed, Type("i32")).where(pair.equals(number), found)
        return found

    with k.loop(k.thread, geometry.head_words, THREADS) as pair:
        each = pace(rope.frequencies, pair)
        if rope.long_frequencies:
            each = pace(rope.long_frequencies, pair).where(k.size("context") > rope.long_after, each)
        angle = (each * position.to("i32")).to("f32") * (math.tau / 2**32)
        gain = k.constant(rope.gain, Type("f32")).where(pair < len(rope.frequencies), 1)
        (table + pair).store(angle.math("cos") * gain)
        (table + pair + geometry.head_words).store(angle.math("sin") * gain)


def place(geometry: GpuGeometry) -> GpuKernel:
    """Head `y` of row `x`: its norm and rotation. A query stays where it is, and the rest go to the cache."""
    shape, half = geometry.shape, geometry.head_words
    k = GpuKernel("place", ["work", "plan", "pool", *["gain"] * shape.head_norms], ["layer", "rope"])
    step, head, first_value = Step(k, geometry), k.y, shape.heads + shape.kv_heads
    vector = step.work("product", k.x) + head * geometry.head_size
    rope = step.work("rope", k.x) + k.size("rope") * geometry.head_size
    if shape.head_norms:
        total = k.register(0)
        with k.loop(k.thread, half, THREADS) as pair:
            for value in ((vector + pair).load(), (vector + pair + half).load()):
                total.value = fma(value, value, total.value)
        factor = 1 / (k.across(Value.__add__, total.value)[0] / shape.head_size + shape.norm_eps).math("sqrt")

    with k.loop(k.thread, half, THREADS) as pair:
        a, b = (vector + pair).load(), (vector + pair + half).load()
        with k.when(head >= first_value):
            (step.value(step.page(k.x), head - first_value, step.position(k.x)) + pair).store(
                pack_halves(a, b)
            )
        with k.when(head < first_value):
            if shape.head_norms:
                gains = k.view("gain", "f32") + head // shape.heads * geometry.head_size + pair
                a, b = a * factor * gains.load(), b * factor * (gains + half).load()
            cos, sin = (rope + pair).load(), (rope + pair + half).load()
            a, b = a * cos - b * sin, b * cos + a * sin
            with k.when(head < shape.heads):
                (vector + pair).store(a)
                (vector + pair + half).store(b)
            with k.when(head >= shape.heads):
                key = step.key(step.page(k.x), head - shape.heads, step.position(k.x))
                (key + pair * PAGE).store(pack_halves(a, b))
    return k


def settle(geometry: GpuGeometry) -> GpuKernel:
    """Row `x`: adds its product to the residual stream, and does the norm that follows."""
    shape = geometry.shape
    k = GpuKernel("settle", ["work", *_norm_bindings(geometry), *["output_gain"] * shape.output_norms], [])
    product, residual = (Step(k, geometry).work(section, k.x) for section in ("product", "residual"))
    if shape.output_norms:
        factor = _inverse_spread(k, geometry, lambda at: (product + at).load())
    with k.loop(k.thread, shape.width, THREADS) as at:
        value = (product + at).load()
        if shape.output_norms:
            value *= factor * (k.view("output_gain", "f32") + at).load()
        (residual + at).store((residual + at).load() + value)
    _normalize(k, geometry)
    return k


def activation(geometry: GpuGeometry) -> GpuKernel:
    """Part `y` of row `x`: makes the input of `down` from the product of `gate_up`."""
    shape, k = geometry.shape, GpuKernel("activation", ["work"], [])
    step, at = Step(k, geometry), k.y * THREADS + k.thread
    group = (at // GROUP).min(geometry.hidden // GROUP - 1)
    first = step.work("product", k.x) + group * ((1 + shape.gated) * GROUP) + at % GROUP
    value = activate(shape.activation, first.load())
    if shape.gated:
        value *= (first + GROUP).load()
    (step.work("input", k.x) + at).store(step.encode(value))
    return k


def summarize(geometry: GpuGeometry) -> GpuKernel:
    """Output `x`: finds its first best token and its normalizer."""
    k, size = GpuKernel("summarize", ["logits"], ["outputs"]), geometry.shape.vocab_size
    logits = k.view("logits", "i32") + k.x * geometry.logits_words
    with k.when(k.x < k.size("outputs")):
        highest, best, total = k.register(-1e30), k.register(size), k.register(0)
        with k.loop(k.thread, size, THREADS) as token:
            highest.value = highest.value.max((logits + token).load().bitcast("f32"))
        [peak] = k.across(Value.max, highest.value)
        with k.loop(k.thread, size, THREADS) as token:
            logit = (logits + token).load().bitcast("f32")
            total.value += (logit - peak).math("exp")
            best.value = best.value.min(token.to("i32").to("f32").where(logit.equals(peak), size))
        [first], [whole] = k.across(Value.min, best.value), k.across(Value.__add__, total.value)
        with k.when(k.thread.equals(0)):
            (logits + (geometry.logits_words - 2)).store(first.to("i32"))
            (logits + (geometry.logits_words - 1)).store((whole.math("log") + peak).bitcast("i32"))
    return k
