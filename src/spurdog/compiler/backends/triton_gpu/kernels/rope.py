"""What lies between the QKV projection and attention: the QK norms, RoPE and the write to the KV cache.

In a page, a head is [keys, values][tokens][dimensions]. A latent head is [tokens][latent, rotary].
"""

import triton
import triton.language as tl

from spurdog.compiler.backends.triton_gpu.kernels.common import (
    BF16,
    EXTRA_WORDS,
    F32,
    I32,
    I64,
    POSITIONS,
    Const,
    Int,
    Tensor,
    inverse_rms,
    power_of_two,
    row_block,
    sum_parts,
)


@triton.jit
def rope_table(
    frequencies: I64, plan: I32, table: F32, rows: Int, ROW_WORDS: Const, PAIRS: Const, FACTOR: Const,
    HAS_AXES: Const, HALF: Const, ROWS: Const,
) -> None:  # fmt: skip
    """For each row: cosines, then sines. Angles are in fixed point, so whole turns overflow away exactly.

    With HAS_AXES, `plan` is the rows' extras.
    """
    row, live = row_block(rows, ROWS)
    pair = tl.arange(0, power_of_two(HALF))[None, :]
    if HAS_AXES:
        axis = tl.load(frequencies + PAIRS + pair, pair < PAIRS, 0)
        position = tl.load(plan + row * EXTRA_WORDS + POSITIONS + axis, live, 0)
    else:
        position = tl.load(plan + row * ROW_WORDS + 1, live, 0)
    turns = tl.load(frequencies + pair, pair < PAIRS, 0) * position
    angle = (turns >> 32).to(tl.int32).to(tl.float32) * (6.283185307179586 / 2**32)
    factor, table = tl.where(pair < PAIRS, FACTOR, 1.0), table + row * (2 * HALF) + pair
    tl.store(table, tl.cos(angle) * factor, live & (pair < HALF))
    tl.store(table + HALF, tl.sin(angle) * factor, live & (pair < HALF))


@triton.jit
def _rotate(a: Tensor, b: Tensor, table: Tensor, mask: Tensor, HALF: Const) -> Tensor:
    cos, sin = tl.load(table, mask, 1.0), tl.load(table + HALF, mask, 0.0)
    return a * cos - b * sin, b * cos + a * sin


@triton.jit
def _query_factor(position: Tensor, is_query: Tensor, A: Const) -> Tensor:
    steps = (position // A.query_scale.interval + 1).to(tl.float32)
    return tl.where(is_query, tl.log(steps) * A.query_scale.beta + 1, 1.0)


@triton.jit
def rope_and_cache(
    qkv: F32, table: F32, weights: F32, plan: I32, queries: BF16, pool: BF16, rows: Int, parts: Int,
    stride: Int, page_size: Int, A: Const, ROTARY: Const, PLACE: Const, PARTS: Const, HEADS: Const,
) -> None:  # fmt: skip
    """Takes some heads of some rows, and files each as a query, a key or a value."""
    D: Const = A.padded_head_dim
    ALL: Const = A.num_heads + 2 * A.num_keys
    line, live = row_block(rows * ALL, HEADS)
    row, head, d = (
        (line // ALL).to(tl.int32),
        (line % ALL).to(tl.int32),
        tl.arange(0, power_of_two(D // 2))[None, :],
    )
    inside, is_query, is_value = live & (d < D // 2), head < A.num_heads, head >= A.num_heads + A.num_keys
    position = tl.load(plan + row * PLACE.row_words + 1, live, 0)
    page = tl.load(plan + row * PLACE.row_words + (3 + PLACE.group), live, -1)
    source = qkv + row.to(tl.int64) * stride + head * D + d
    a = sum_parts(source, inside, rows * stride, parts, PARTS)
    b = sum_parts(source + D // 2, inside, rows * stride, parts, PARTS)
    squares = tl.sum(a * a + b * b, 1, keep_dims=True) * (1 / A.head_dim)
    if A.qk_norm is not None:
        weights += tl.where(is_query, 0, D) + d
        factor = tl.where(is_value, 1.0, tl.rsqrt(squares + A.qk_norm.eps))
        a = a * factor * tl.load(weights, inside & ~is_value, 1.0)
        b = b * factor * tl.load(weights + D // 2, inside & ~is_value, 1.0)
    if A.value_norm is not None:
        factor = tl.where(is_value, tl.rsqrt(squares + A.value_norm), 1.0)
        a, b = a * factor, b * factor
    if ROTARY:
        a, b = _rotate(a, b, table + row * D + d, inside & ~is_value, D // 2)
    if A.query_scale is not None:
        factor = _query_factor(position, is_query, A)
        a, b = a * factor, b * factor

    queries += (row.to(tl.int64) * A.num_heads + head) * D + d
    tl.store(queries, a, inside & is_query)
    tl.store(queries + D // 2, b, inside & is_query)
    slab = 2 * (head - A.num_heads) - tl.where(is_value, 2 * A.num_keys - 1, 0)
    pool += page.to(tl.int64) * page_size + (slab * PLACE.page_tokens + position % PLACE.page_tokens) * D + d
    tl.store(pool, a, inside & ~is_query & (page >= 0))
    tl.store(pool + D // 2, b, inside & ~is_query & (page >= 0))


@triton.jit
def latent_heads(
    latents: F32, rotaries: F32, table: F32, weights: F32, plan: I32, out: BF16, rows: Int,
    latent_stride: Int, rotary_stride: Int, page_size: Int, A: Const, NORM: Const, RANK: Const, PLACE: Const,
    HEADS: Const,
) -> None:  # fmt: skip
    """Joins the two parts of each query. With a NORM, it does that for the key, and `out` is the pool."""
    L: Const = A.latent_dim
    HALF: Const = (A.head_dim - L) // 2
    ALL: Const = A.num_heads if NORM is None else 1
    line, live = row_block(rows * ALL, HEADS)
    row, head = line // ALL, line % ALL
    at, d = tl.arange(0, power_of_two(L))[None, :], tl.arange(0, power_of_two(HALF))[None, :]
    position = tl.load(plan + row * PLACE.row_words + 1, live, 0)
    latent = tl.load(latents + row * latent_stride + head * L + at, live & (at < L), 0.0)
    rotaries += row * rotary_stride + head * (2 * HALF) + d
    a, b = tl.load(rotaries, live & (d < HALF), 0.0), tl.load(rotaries + HALF, live & (d < HALF), 0.0)
    a, b = _rotate(a, b, table + row * (2 * HALF) + d, live & (d < HALF), HALF)
    if NORM is None:
        target = out + line * A.head_dim
        if A.query_scale is not None:
            factor = _query_factor(position, live, A)
            latent, a, b = latent * factor, a * factor, b * factor
    else:
        latent *= inverse_rms(latent, RANK, NORM.eps) * tl.load(weights + at, at < L, 0.0)
        page = tl.load(plan + row * PLACE.row_words + (3 + PLACE.group), live, -1)
        target = out + page.to(tl.int64) * page_size + position % PLACE.page_tokens * A.head_dim
        live &= page >= 0
    tl.store(target + at, latent, live & (at < L))
    tl.store(target + L + d, a, live & (d < HALF))
    tl.store(target + (L + HALF) + d, b, live & (d < HALF))
