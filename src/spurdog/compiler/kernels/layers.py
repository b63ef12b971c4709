"""The kernels of a decoder layer around attention: each a matrix product with its neighbours fused in."""

from collections.abc import Sequence
from functools import reduce

from spurdog.compiler.kernels.matmul import Product
from spurdog.compiler.kernels.memory import PAGE, Geometry, Slot
from spurdog.compiler.kernels.numerics import LOG2_E, TINY, nearest, silu
from spurdog.compiler.layouts import GROUP, Matrix
from spurdog.compiler.mlir.kernel import Kernel, Pointer
from spurdog.compiler.mlir.values import Value, fma

_HALF = GROUP // 2
_I16 = 32_760  # Just under the limit, so that rounding can't cross it.


def linear_kernel(name: str, matrix: Matrix, bindings: Sequence[str], sizes: Sequence[str] = ()) -> Kernel:
    weights = ["weights", "bias"] if matrix.biased else ["weights"]
    return Kernel(name, ["work", *weights, *bindings], ["rows", "block", "splits", *sizes])


def qkv(geometry: Geometry, matrix: Matrix) -> Kernel:
    """A strip is one head. It is rotated and quantized, then kept as a query or written to the cache."""
    k = linear_kernel("qkv", matrix, ["plan", "pool"], ["layer"])
    heads, kv_heads = geometry.shape.heads, geometry.shape.kv_heads
    product = Product(k, geometry, matrix, "normed", k.size("rows"), normed=True)
    step, staged = product.step, k.scratch("i32", geometry.head_size)

    with product.strips(geometry.head_groups) as head, product.rows() as (row, panels):
        parts = [part for panel in panels for part in panel.split(_HALF)]
        place = step.position(row) % PAGE
        with k.when(head < heads + kv_heads):
            turned = _rotate(parts, step.rope(row))
            # Unit vectors keep every dot product of a query and a key within 31 bits.
            squares = reduce(Value.__add__, [part * part for part in turned])
            scale = squares.sum().math("sqrt").max(TINY) * (1 / _I16)
            pairs = [nearest(part, 1 / scale).to("i16").bitcast("i32") for part in turned]
            with k.when(head < heads):
                query = step.query(row, head // geometry.share) + head % geometry.share * geometry.query_words
                _store_all(query, pairs)
                softmax_scale = geometry.shape.head_size**-0.5 * LOG2_E
                (query + geometry.head_words).view("f32").store(scale * softmax_scale)
            with k.when(head >= heads):
                slot = Slot(k, geometry, step.page(row), head - heads)
                _store_all(staged, pairs)
                for pair in range(geometry.head_words):
                    (slot.keys + place + pair * PAGE).store((staged + pair).load())
                (slot.key_scales + place).store(scale)
        with k.when(head >= heads + kv_heads):
            slot = Slot(k, geometry, step.page(row), head - (heads + kv_heads))
            scale = reduce(Value.max, map(abs, parts)).highest().max(TINY) * (1 / _I16)
            _store_all(staged, [nearest(part, 1 / scale) for part in parts])
            # Halves of words, since another workgroup may be writing the token beside this one.
            values = (slot.values + place // 2 * geometry.head_size).view("i16") + place % 2
            for dimension in range(geometry.head_size):
                (values + 2 * dimension).store((staged + dimension).load().to("i16"))
            (slot.value_scales + place).store(scale)
    return k


def _store_all(start: Pointer, vectors: Sequence[Value]) -> None:
    for number, vector in enumerate(vectors):
        (start + number * vector.lanes).store(vector)


def _rotate(parts: Sequence[Value], rope: Pointer) -> list[Value]:
    half = len(parts) // 2
    low, high = [], []
    for n, (a, b) in enumerate(zip(parts[:half], parts[half:], strict=True)):
        cos, sin = ((rope + at * _HALF).load(_HALF) for at in (n, half + n))
        low.append(a * cos - b * sin)
        high.append(fma(b, cos, a * sin))
    return low + high


def gate_up(geometry: Geometry, matrix: Matrix) -> Kernel:
    """A strip is a gate panel and its up panel, which make one group of the next input."""
    k = linear_kernel("gate_up", matrix, [])
    product = Product(k, geometry, matrix, "normed", k.size("rows"), normed=True)
    with product.strips(2) as group, product.rows() as (row, (gate, up)):
        product.step.quantize(product.step.record("inner", row, group), silu(gate) * up)
    return k


def residual(name: str, geometry: Geometry, matrix: Matrix) -> Kernel:
    """Adds a projection to the residual stream, and prepares the norm that follows."""
    k = linear_kernel(name, matrix, ["gain"])
    product = Product(k, geometry, matrix, "inner", k.size("rows"), normed=False)
    step = product.step
    with product.strips(1) as group, product.rows() as (row, (values,)):
        step.set_residual(row, group, step.residual(row, group).load(GROUP) + values)
    return k
