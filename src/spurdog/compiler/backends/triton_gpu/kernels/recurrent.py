"""The recurrent mixers. A program takes some channels through a span, a row at a time.

So every position has the same arithmetic however the prompt was chunked.
"""

import triton
import triton.language as tl

from spurdog.compiler.backends.triton_gpu.kernels.common import (
    BF16,
    F32,
    I32,
    Const,
    Int,
    Tensor,
    activate,
    encode,
    inverse_rms,
    power_of_two,
    row_block,
    sigmoid,
)

_L2_EPS = Const(1e-6)


@triton.jit
def _span(spans: Tensor, plan: Tensor, ROW_WORDS: Const) -> Tensor:
    """Its first row, the end of its rows, the slot with the state before it, and its position."""
    span = spans + 4 * tl.program_id(0)
    first = tl.load(span)
    return (
        first,
        first + tl.load(span + 1),
        tl.load(span + 2).to(tl.int64),
        tl.load(plan + first * ROW_WORDS + 1),
    )


@triton.jit
def convolve(
    projected: F32, weights: F32, plan: I32, spans: I32, states: F32, out: F32, stride: Int, channels: Int,
    state_size: Int, CONV: Const, IS_SHORT: Const, ROTATES: Const, ROW_WORDS: Const, BLOCK: Const,
) -> None:  # fmt: skip
    """The state is the last inputs, oldest first. In registers they are a ring, indexed by position."""
    W: Const = CONV.width
    first, end, slot, position = _span(spans, plan, ROW_WORDS)
    at, entry = (
        tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :],
        tl.arange(0, power_of_two(W))[:, None],
    )
    inside, exists = at < channels, (at < channels) & (entry < W)
    tap = (entry + W - 1 - position % W) % W
    ring = tl.load(
        states + slot * state_size + tap * channels + at, exists & (tap < W - 1) & (position > 0), 0.0
    )
    tl.debug_barrier()
    bias = tl.load(weights + W * channels + at, inside & CONV.bias, 0.0)
    for row in tl.range(first, end, num_stages=3):
        source = projected + tl.cast(row, tl.int64) * stride + at
        given = tl.load(source, inside, 0.0)
        if IS_SHORT:
            given *= tl.load(source + 2 * channels, inside, 0.0)
        tap = (entry + W - 1 - (position + row - first) % W) % W
        ring = tl.where(exists & (tap == W - 1), given, ring)
        total = tl.sum(ring * tl.load(weights + tap * channels + at, exists, 0.0), 0, keep_dims=True) + bias
        after = tl.load(plan + row * ROW_WORDS + 2).to(tl.int64)
        tl.store(
            states + after * state_size + (tap - 1) * channels + at, ring, exists & (tap > 0) & (after >= 0)
        )
        target = tl.cast(row, tl.int64) * channels + at
        if IS_SHORT:
            tl.store(
                out.to(BF16) + target,
                encode(total * tl.load(source + channels, inside, 0.0), ROTATES),
                inside,
            )
        else:
            tl.store(out + target, activate(total, Const("silu")), inside)


@triton.jit
def scan(
    mixed: F32, gates: F32, betas: F32, time_steps: F32, step_biases: F32, rates: F32, skips: F32, plan: I32,
    spans: I32, states: F32, out: F32, stride: Int, channels: Int, state_size: Int, MIXER: Const, SIZE: Const,
    ROW_WORDS: Const,
) -> None:  # fmt: skip
    """Updates the [SIZE, 32] state of 32 values.

    The delta rule is S = decay * S + k (beta * (v - decay * S'k))', and its result is S'q.
    Mamba's is S = decay * S + B (dt * x)', and its result is (S'C + D * x) * silu(gate).
    """
    WIDTH: Const = MIXER.values.padded
    first, end, slot, position = _span(spans, plan, ROW_WORDS)
    at, n = tl.program_id(1) * 32 + tl.arange(0, 32)[None, :], tl.arange(0, power_of_two(SIZE))[:, None]
    head = tl.program_id(1) * 32 // (WIDTH // MIXER.values.count)
    states += tl.program_id(1) * (SIZE * 32) + n * 32 + tl.arange(0, 32)[None, :]
    state = tl.load(states + slot * state_size, (n < SIZE) & (position > 0), 0.0)
    tl.debug_barrier()
    step_bias, rate = tl.load(step_biases + head), tl.load(rates + head)
    for row in tl.range(first, end, num_stages=3):
        given, own = mixed + tl.cast(row, tl.int64) * channels, tl.cast(row, tl.int64) * stride
        raw = tl.load(time_steps + own + head) + step_bias
        time_step = tl.maximum(raw, 0.0) + tl.log(1 + tl.exp(-tl.abs(raw)))
        if MIXER.kind == "mamba2":
            if MIXER.min_time_step is not None:
                time_step = tl.maximum(time_step, MIXER.min_time_step)
            if MIXER.max_time_step is not None:
                time_step = tl.minimum(time_step, MIXER.max_time_step)
            x, b = (
                tl.load(given + at),
                given + WIDTH + head // (MIXER.num_heads // MIXER.num_groups) * SIZE + n,
            )
            state = tl.fma(tl.load(b, n < SIZE, 0.0), x * time_step, state * tl.exp(time_step * rate))
            result = tl.sum(state * tl.load(b + MIXER.num_groups * SIZE, n < SIZE, 0.0), 0, keep_dims=True)
            result = tl.fma(x, tl.load(skips + head), result) * activate(
                tl.load(gates + own + at), Const("silu")
            )
        else:
            KEYS: Const = MIXER.num_key_heads
            key_head = head % KEYS if MIXER.tiled_heads else head // (MIXER.num_value_heads // KEYS)
            query = tl.load(given + key_head * SIZE + n, n < SIZE, 0.0)
            key = tl.load(given + (KEYS + key_head) * SIZE + n, n < SIZE, 0.0)
            key *= tl.rsqrt(tl.sum(key * key) + _L2_EPS)
            state *= tl.exp(time_step * rate)
            missing = tl.load(given + 2 * KEYS * SIZE + at) - tl.sum(state * key, 0, keep_dims=True)
            state = tl.fma(key, missing * sigmoid(tl.load(betas + own + head)), state)
            query_scale = tl.rsqrt(tl.sum(query * query) + _L2_EPS) * MIXER.key_dim**-0.5
            result = tl.sum(state * query, 0, keep_dims=True) * query_scale
        tl.store(out + tl.cast(row, tl.int64) * WIDTH + at, result)
        after = tl.load(plan + row * ROW_WORDS + 2).to(tl.int64)
        tl.store(states + after * state_size, state, (n < SIZE) & (after >= 0))


@triton.jit
def gated_norm(
    scanned: F32, gates: F32, weights: F32, x: BF16, rows: Int, stride: Int, MIXER: Const, COUNT: Const,
    ROTATES: Const, LINES: Const,
) -> None:  # fmt: skip
    """The delta net's is over each head, and is gated after. Mamba's is over each group of gated heads."""
    SIZE: Const = MIXER.values.padded // COUNT
    line, live = row_block(rows * COUNT, LINES)
    at = tl.arange(0, power_of_two(SIZE))[None, :]
    inside, column = live & (at < SIZE), line % COUNT * SIZE + at
    values = tl.load(scanned + line * SIZE + at, inside, 0.0)
    values *= inverse_rms(values, MIXER.values.length // COUNT, MIXER.norm_eps)
    if MIXER.kind == "mamba2":
        values *= tl.load(weights + column, inside, 0.0)
    else:
        gate = activate(tl.load(gates + line // COUNT * stride + column, inside, 0.0), Const("silu"))
        values = values * tl.load(weights + at, at < SIZE, 0.0) * gate
    tl.store(x + line * SIZE + at, encode(values, ROTATES), inside)
