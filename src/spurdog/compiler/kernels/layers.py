"""The kernels of a decoder layer around attention: each a matrix product with its neighbours fused in."""

from collections.abc import Sequence
from functools import reduce

from spurdog.compiler.kernels.matmul import Product
from spurdog.compiler.kernels.memory import PAGE, Geometry, Slot
from spurdog.compiler.kernels.numerics import LOG2_E, TINY, activate, nearest
from spurdog.compiler.layouts import GROUP, Matrix
from spurdog.compiler.mlir.kernel import Kernel, Pointer
from spurdog.compiler.mlir.values import Value, fma

_HALF = GROUP // 2
_I16 = 32_760  # Just under the limit, so that rounding can't cross it.


def linear_kernel(name: str, matrix: Matrix, bindings: Sequence[str], sizes: Sequence[str] = ()) -> Kernel:
    weights = ["weights", "bias"] if matrix.biased else ["weights"]
    return Kernel(name, ["work", *weights, *bindings], ["rows", "block", "workers", *sizes])


def qkv(geometry: Geometry) -> Kernel:
    """A strip is one head. It is rotated and quantized, then kept as a query or written to the cache."""
    shape, matrix = geometry.shape, geometry.matrices["qkv"]
    k = linear_kernel("qkv", matrix, ["plan", "pool", *["gain"] * shape.head_norms], ["layer", "rope"])
    heads, kv_heads = shape.heads, shape.kv_heads
    product = Product(k, geometry, matrix, "normed", k.size("rows"), normed=True)
    step, staged = product.step, k.scratch("i32", geometry.head_size)

    with product.strips(geometry.head_groups) as head, product.rows() as (row, panels):
        parts = [part for panel in panels for part in panel.split(_HALF)]
        place = step.position(row) % PAGE
        with k.when(head < heads + kv_heads):
            turned = parts
            if shape.head_norms:
                factor = 1 / (_squares(parts) / shape.head_size + shape.norm_eps).math("sqrt")
                gains = k.view("gain", "f32") + (head // heads) * geometry.head_size
                turned = [part * factor * (gains + n * _HALF).load(_HALF) for n, part in enumerate(parts)]
            if shape.ropes:
                turned = _rotate(turned, step.rope(row, k.size("rope")))
            # Unit vectors keep every dot product of a query and a key within 31 bits.
            scale = _squares(turned).math("sqrt").max(TINY) * (1 / _I16)
            pairs = [nearest(part, 1 / scale).to("i16").bitcast("i32") for part in turned]
            with k.when(head < heads):
                query = step.query(row, head // geometry.share) + head % geometry.share * geometry.query_words
                query.store_all(pairs)
                softmax_scale = shape.attention_scale * LOG2_E
                (query + geometry.head_words).view("f32").store(scale * softmax_scale)
            with k.when(head >= heads):
                slot = Slot(k, geometry, step.page(row), head - heads)
                staged.store_all(pairs)
                for pair in range(geometry.head_words):
                    (slot.keys + place + pair * PAGE).store((staged + pair).load())
                (slot.key_scales + place).store(scale)
        with k.when(head >= heads + kv_heads):
            slot = Slot(k, geometry, step.page(row), head - (heads + kv_heads))
            scale = reduce(Value.max, map(abs, parts)).highest().max(TINY) * (1 / _I16)
            staged.store_all([nearest(part, 1 / scale) for part in parts])
            # Halves of words, since another workgroup may be writing the token beside this one.
            values = (slot.values + place // 2 * geometry.head_size).view("i16") + place % 2
            for dimension in range(geometry.head_size):
                (values + 2 * dimension).store((staged + dimension).load().to("i16"))
            (slot.value_scales + place).store(scale)
    return k


def _squares(parts: Sequence[Value]) -> Value:
    return reduce(Value.__add__, [part * part for part in parts]).sum()


def _rotate(parts: Sequence[Value], rope: Pointer) -> list[Value]:
    half = len(parts) // 2
    low, high = [], []
    for n, (a, b) in enumerate(zip(parts[:half], parts[half:], strict=True)):
        cos, sin = ((rope + at * _HALF).load(_HALF) for at in (n, half + n))
        low.append(a * cos - b * sin)
        high.append(fma(b, cos, a * sin))
    return low + high


def gate_up(geometry: Geometry) -> Kernel:
    """A strip is a gate panel and its up panel, or an up panel alone. It makes a group of the next input."""
    shape, matrix = geometry.shape, geometry.matrices["gate_up"]
    k = linear_kernel("gate_up", matrix, [])
    product = Product(k, geometry, matrix, "normed", k.size("rows"), normed=True)
    with product.strips(1 + shape.gated) as group, product.rows() as (row, (first, *others)):
        values = reduce(Value.__mul__, others, activate(shape.activation, first))
        product.step.encode(product.step.record("inner", row, group), values)
    return k


def projection(name: str, geometry: Geometry) -> Kernel:
    """Where norms are fused, it adds its result to the residual stream and begins the norm that follows."""
    matrix = geometry.matrices[name]
    k = linear_kernel(name, matrix, ["gain"] * geometry.fused_norms)
    product = Product(k, geometry, matrix, "inner", k.size("rows"), normed=False)
    step = product.step
    with product.strips(1) as group, product.rows() as (row, (values,)):
        if geometry.fused_norms:
            values += step.residual(row, group).load(GROUP)
            step.residual(row, group).store(values)
            step.begin_norm(row, group, values)
        else:
            step.projection(row, group).store(values)
    return k
