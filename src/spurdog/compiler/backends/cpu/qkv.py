"""The QKV projection, with the QK norms, RoPE and the write to the KV cache fused in."""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate

from spurdog.compiler.backends.common.numerics import (
    LOG2_E,
    TINY,
    hadamard,
    inverse_rms,
    nearest,
    query_factor,
    sigmoid,
)
from spurdog.compiler.backends.common.plan import PAGE
from spurdog.compiler.backends.cpu.matmul import Source
from spurdog.compiler.backends.cpu.workspace import CachedHead, Heads, Step, Workspace
from spurdog.compiler.mlir.kernel import Kernel, Pointer, Variable
from spurdog.compiler.mlir.values import Value, fma, join
from spurdog.core.parameters import GROUP
from spurdog.core.spec import Attention

_HALF = GROUP // 2
_I16 = 32_760  # Just under the limit, so that rounding can't cross it.


def qkv(workspace: Workspace, source: Source, attention: Attention) -> Kernel:
    """A strip is one head. It is rotated and quantized, then kept as a query or written to the cache."""
    k, heads = Kernel(source.name), workspace.heads(attention)
    first_key, first_value, first_gate = accumulate(
        (attention.num_heads, attention.num_keys, attention.num_values)
    )
    producer = source.producer(k, workspace)
    step, integer = producer.step, f"i{heads.cache_bits}"

    with producer.strips(heads.groups) as head, producer.rows() as (row, panels):
        parts = [part for panel in panels for part in panel.split(_HALF)]
        slot = step.position(row) % PAGE
        with k.when(head < first_value):
            vector = _normalize(k, step, attention, row, head, parts)
            if attention.rope:
                vector = _rotate(vector, step.rope(row, k.size("rope_start"), heads.size))
            vector = _transformed(heads, vector)
            with k.when(head < first_key):
                scale = _unit_scale(vector)
                query, query_scale = step.query_of_head(heads, row, head), scale * (attention.scale * LOG2_E)
                if attention.query_scale:
                    query_scale *= query_factor(attention.query_scale, step.position(row))
                query.store_all([nearest(part, 1 / scale).to("i16").bitcast("i32") for part in vector])
                (query + heads.words).view("f32").store(query_scale)
            with k.when(head >= first_key):
                cached = CachedHead(k, heads, step.page(row), head - first_key)
                scale = _unit_scale(vector) if heads.cache_bits == 16 else _peak_scale(heads, vector)
                pairs = [nearest(part, 1 / scale).to(integer).bitcast(cached.keys.element) for part in vector]
                staged = k.scratch(cached.keys.element, heads.words)
                staged.store_all(pairs)
                _scatter(k, staged, cached.keys + slot, heads.words, PAGE)
                (cached.key_scales + slot).store(scale)
        if attention.num_values:
            with k.when((head >= first_value) & (head < first_gate)):
                cached = CachedHead(k, heads, step.page(row), head - first_value)
                vector, staged = _transformed(heads, parts), k.scratch("i32", heads.size)
                scale = _peak_scale(heads, vector)
                staged.store_all([nearest(part, 1 / scale) for part in vector])
                # Halves of pairs, since another workgroup may be writing the token beside this one.
                first = (cached.values + slot // 2 * heads.size).view(integer) + slot % 2
                _scatter(k, staged, first, heads.size, 2)
                if attention.value_norm:
                    scale *= inverse_rms(_squares(parts), attention.head_dim, attention.value_norm)
                (cached.value_scales + slot).store(scale)
        if attention.output_gate:
            with k.when(head >= first_gate):
                gates = step.row(workspace.output_gate(attention), row) + (head - first_gate) * heads.size
                gates.store_all([sigmoid(panel) for panel in panels])
    return k


def _transformed(heads: Heads, parts: list[Value]) -> list[Value]:
    if not heads.rotated:
        return parts
    groups = (join(parts[n : n + 2]) for n in range(0, len(parts), 2))
    return [half for group in groups for half in (hadamard(group) * GROUP**-0.5).split(_HALF)]


def _unit_scale(parts: Sequence[Value]) -> Value:
    """Unit vectors keep every dot product of a query and a key within 31 bits."""
    return _squares(parts).math("sqrt").max(TINY) * (1 / _I16)


def _peak_scale(heads: Heads, parts: Sequence[Value]) -> Value:
    peak = reduce(Value.max, map(abs, parts)).highest().max(TINY)
    return peak * (1 / (_I16 if heads.cache_bits == 16 else 127))


def _scatter(k: Kernel, words: Pointer, target: Pointer, count: int, stride: int) -> None:
    with k.loop(0, count, _HALF) as start:
        for n in range(_HALF):
            word = (words + start + n).load()
            (target + start * stride + n * stride).store(
                word if target.element == words.element else word.to(target.element)
            )


def finish_qk_norm(workspace: Workspace, attention: Attention, eps: float) -> Kernel:
    """Worker `x`'s share of the rows: divides their queries and keys by their RMS over all the heads.

    That commutes with RoPE, so only the scale that `qkv` stored with each head has to change.
    """
    k, heads = Kernel("qk_norm"), workspace.heads(attention)
    step = Step(k, workspace)

    def factor_of(row: Value, first: int, count: int) -> Value:
        total = Variable(k.zeros("f32"))
        with k.loop(first, first + count) as head:
            total.value += step.head_squares(attention, row, head).load()
        return inverse_rms(total.value, count * attention.head_dim, eps)

    with k.loop(*((k.x + end) * k.size("rows") // k.size("workers") for end in (0, 1))) as row:
        factor = factor_of(row, 0, attention.num_heads)
        with k.loop(0, attention.num_heads) as head:
            scale = (step.query_of_head(heads, row, head) + heads.words).view("f32")
            scale.store(scale.load() * factor)
        factor = factor_of(row, attention.num_heads, attention.num_kv_heads)
        with k.loop(0, attention.num_kv_heads) as head:
            scale = CachedHead(k, heads, step.page(row), head).key_scales + step.position(row) % PAGE
            scale.store(scale.load() * factor)
    return k


def _normalize(
    k: Kernel, step: Step, attention: Attention, row: Value, head: Value, parts: list[Value]
) -> list[Value]:
    """A query or key head's norm. One over all the heads gets only its weights, until `finish_qk_norm`."""
    if not (norm := attention.qk_norm):
        return parts
    if norm.per_head:
        factor = inverse_rms(_squares(parts), attention.head_dim, norm.eps)
        parts, number = [part * factor for part in parts], head // attention.num_heads
    else:
        step.head_squares(attention, row, head).store(_squares(parts))
        number = head
    weights = k.view("qk_norm", "f32") + number * attention.padded_head_dim
    return [part * (weights + n * _HALF).load(_HALF) for n, part in enumerate(parts)]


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
