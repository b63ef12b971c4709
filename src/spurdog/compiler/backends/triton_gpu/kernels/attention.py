"""Paged attention.

Keys are taken in blocks and segments that are fixed by position. Each segment has its own online softmax,
and segments are folded in order. So one program can take them all, or each can have a program and `merge`
can fold them, and the bits are the same. A key that a query can't see adds exactly zero.
"""

import triton
import triton.language as tl

from spurdog.compiler.backends.triton_gpu.kernels.common import (
    BF16,
    EXTRA_WORDS,
    F32,
    I32,
    INFINITY,
    LOG2_E,
    VISIBLE_END,
    Const,
    Int,
    Tensor,
    encode,
    power_of_two,
    sigmoid,
    softcap,
)

_FLOOR = Const(-1e30)  # The peak of no keys. With -inf, a difference of peaks would be NaN.


@triton.jit
def _fold(values: Tensor, peak: Tensor, mass: Tensor, sums: Tensor, top: Tensor, weight: Tensor) -> Tensor:
    """Adds a segment. Folding in an empty one changes nothing, nor does folding into nothing."""
    higher = tl.maximum(peak, top)
    old, new = tl.exp2(peak - higher), tl.exp2(top - higher)
    return tl.fma(values, old, sums * new), higher, tl.fma(mass, old, weight * new)


@triton.jit
def _finish(
    values: Tensor, peak: Tensor, mass: Tensor, row: Tensor, head: Tensor, live: Tensor, gates: Tensor,
    sinks: Tensor, out: Tensor, gate_stride: Tensor, A: Const, ROTATES: Const,
) -> None:  # fmt: skip
    V: Const = A.padded_head_dim if A.latent_dim is None else A.latent_dim
    d, row = tl.arange(0, values.shape[1])[None, :], row.to(tl.int64)
    if A.sinks:
        values, peak, mass = _fold(values, peak, mass, 0.0, tl.load(sinks + head, live, 0.0) * LOG2_E, 1.0)
    values *= 1 / mass
    if A.output_gate == "head":
        values *= sigmoid(tl.load(gates + row * gate_stride + head, live, 0.0))
    elif A.output_gate == "element":
        values *= sigmoid(tl.load(gates + row * gate_stride + head * V + d, live & (d < V), 0.0))
    tl.store(out + (row * A.num_heads + head) * V + d, encode(values, ROTATES), live & (d < V))


@triton.jit
def attend(
    queries: BF16, pool: BF16, items: I32, tables: I32, extras: I32, biases: F32, gates: F32, sinks: F32,
    out: BF16, partials: F32, page_size: Int, gate_stride: Int, A: Const, PLACE: Const, ROTATES: Const,
    SEGMENT: Const, BY_SEGMENT: Const, PROGRAMS: Const, BM: Const, BN: Const,
) -> None:  # fmt: skip
    """BM of an item's queries that share a KV head. They take PROGRAMS for each KV head."""
    D: Const = A.padded_head_dim
    V: Const = D if A.latent_dim is None else A.latent_dim
    GROUP: Const = A.num_heads // A.num_kv_heads
    PAGE: Const = PLACE.page_tokens
    number, kv = (
        tl.program_id(0) // (A.num_kv_heads * PROGRAMS),
        tl.program_id(0) // PROGRAMS % A.num_kv_heads,
    )
    item = items + 8 * number
    first, height, position = tl.load(item), tl.load(item + 1), tl.load(item + 2)
    table, start, end = tables + tl.load(item + 3), tl.load(item + 4), tl.load(item + 5)
    if height == 0:
        return
    line, d = (
        tl.program_id(0) % PROGRAMS * BM + tl.arange(0, BM)[:, None],
        tl.arange(0, power_of_two(V))[None, :],
    )
    row, head, live = first + line // GROUP, kv * GROUP + line % GROUP, line // GROUP < height
    own = position + tl.minimum(line // GROUP, height - 1)
    if A.sliding_window is not None:
        start = tl.maximum(start, position + 1 - A.sliding_window)
        end = tl.minimum(end, position + height - 1 + A.sliding_window)
    if A.image_blocks:
        ends = tl.load(extras + (first + own - position) * EXTRA_WORDS + VISIBLE_END)
        if not BY_SEGMENT:
            end = tl.max(ends)
    queries += (row.to(tl.int64) * A.num_heads + head) * D
    q = tl.load(queries + d, live & (d < V), 0.0)
    if V < D:
        extra = V + tl.arange(0, power_of_two(D - V))[None, :]
        rotary = tl.load(queries + extra, live & (extra < D), 0.0)

    IS_PLAIN: Const = A.softcap is None and A.relative_bias is None
    UNIT: Const = LOG2_E * A.scale if IS_PLAIN else LOG2_E
    nothing, floor = tl.zeros(q.shape, tl.float32), tl.full((BM, 1), _FLOOR, tl.float32)
    values, peak, mass = nothing, floor, tl.zeros((BM, 1), tl.float32)
    # The weights are summed by a dot with ones, since the order of `tl.sum` would depend on BM.
    sums, top, weights = nothing, floor, tl.zeros((BM, 16), tl.float32)
    for block in range(start // BN * BN, end, BN):
        key = tl.multiple_of(block, BN) + tl.arange(0, BN)
        # Other slots may hold NaN, which a weight of zero wouldn't hide.
        exists = key < end if A.sliding_window is None else (key >= start) & (key < end)
        page = tl.load(table + key // PAGE, exists, 0).to(tl.int64)
        cached = pool + (page * page_size + (kv * (2 * PAGE) + key % PAGE) * D)[:, None]
        k = tl.load(cached + d, exists[:, None] & (d < V), 0.0)
        scores = tl.dot(q, k.T)
        if V < D:
            v = k
            scores = tl.dot(rotary, tl.load(cached + extra, exists[:, None] & (extra < D), 0.0).T, scores)
        else:
            v = tl.load(cached + PAGE * D + d, exists[:, None] & (d < V), 0.0)
        if A.image_blocks:
            seen, distance = key[None, :] < ends, own - key[None, :]
        else:
            seen, distance = key[None, :] <= own if A.causal else exists[None, :], tl.abs(own - key[None, :])
        if A.sliding_window is not None:
            seen &= distance < A.sliding_window
        if not IS_PLAIN:
            scores *= A.scale
        if A.relative_bias is not None:
            axis: Const = A.relative_bias.axis
            scores += tl.load(biases + head * axis.padded + (key[None, :] - own + axis.reach), seen, 0.0)
        if A.softcap is not None:
            scores = softcap(scores, A.softcap)
        scores = tl.where(seen, scores, -INFINITY)
        higher = tl.maximum(top, tl.max(scores, 1, keep_dims=True) * UNIT)
        p, fade = tl.exp2(tl.fma(scores, UNIT, -higher)).to(tl.bfloat16), tl.exp2(top - higher)
        weights = tl.dot(p, tl.full((BN, 16), 1, tl.bfloat16), weights * fade)
        sums, top = tl.dot(p, v, sums * fade), higher
        if not BY_SEGMENT and (block + BN) % SEGMENT == 0:
            values, peak, mass = _fold(values, peak, mass, sums, top, tl.max(weights, 1, keep_dims=True))
            sums, top, weights = nothing, floor, tl.zeros((BM, 16), tl.float32)

    weight = tl.max(weights, 1, keep_dims=True)
    if BY_SEGMENT:
        partials += (number.to(tl.int64) * A.num_heads + head) * (V + 4)
        tl.store(partials + d, sums, live & (d < V))
        tl.store(partials + V, top, live)
        tl.store(partials + (V + 1), weight, live)
    else:
        values, peak, mass = _fold(values, peak, mass, sums, top, weight)
        _finish(values, peak, mass, row, head, live, gates, sinks, out, gate_stride, A, ROTATES)


@triton.jit
def merge(
    partials: F32, merges: I32, gates: F32, sinks: F32, out: BF16, gate_stride: Int, A: Const,
    ROTATES: Const, HEADS: Const,
) -> None:  # fmt: skip
    """Folds the segments of some of a row's heads."""
    V: Const = A.padded_head_dim if A.latent_dim is None else A.latent_dim
    job = merges + 4 * tl.program_id(0)
    row, first, count = tl.load(job), tl.load(job + 1), tl.load(job + 2)
    head, d = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None], tl.arange(0, power_of_two(V))[None, :]
    live = head < A.num_heads
    values = tl.zeros((HEADS, d.shape[1]), tl.float32)
    peak, mass = tl.full((HEADS, 1), _FLOOR, tl.float32), tl.zeros((HEADS, 1), tl.float32)
    for eight in range(0, count, 8):
        for one in tl.static_range(8):  # Unrolled, so that the loads overlap.
            at = partials + ((first + eight + one).to(tl.int64) * A.num_heads + head) * (V + 4)
            real = live & (eight + one < count)
            sums, top = tl.load(at + d, real & (d < V), 0.0), tl.load(at + V, real, _FLOOR)
            values, peak, mass = _fold(values, peak, mass, sums, top, tl.load(at + (V + 1), real, 0.0))
    _finish(values, peak, mass, row, head, live & (count > 0), gates, sinks, out, gate_stride, A, ROTATES)
