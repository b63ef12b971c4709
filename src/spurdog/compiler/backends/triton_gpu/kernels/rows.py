"""The norms, sums and activations between matmuls. Each program takes a few whole rows."""

import triton
import triton.language as tl

from spurdog.compiler.backends.triton_gpu.kernels.common import (
    BF16,
    EMBEDDING_START,
    EXTRA_WORDS,
    F32,
    I32,
    Const,
    Int,
    Tensor,
    activate,
    encode,
    inverse_rms,
    mlp_activation,
    natural_order,
    row_block,
    sum_parts,
)


@triton.jit
def _normalize(values: Tensor, weights: Tensor, bias: Tensor, NORM: Const, SIZE: Const) -> Tensor:
    at = tl.arange(0, values.shape[1])[None, :]
    if NORM.kind == "layer":
        values = tl.where(at < SIZE, values - tl.sum(values, 1, keep_dims=True) * (1 / SIZE), 0.0)
    values = values * inverse_rms(values, SIZE, NORM.eps) * weights
    if NORM.has_bias:
        values += tl.load(bias + at, at < SIZE, 0.0)
    return values


@triton.jit
def add_norm(
    source: F32, source_weights: F32, total: F32, total_scale: F32, weights: F32, bias: F32, x: BF16,
    other_x: BF16, rows: Int, parts: Int, source_stride: Int, total_stride: Int, OP: Const, ROWS: Const,
    BLOCK: Const,
) -> None:  # fmt: skip
    """Adds a source to a total, such as the residual stream, and makes matmuls' inputs from that."""
    row, live = row_block(rows, ROWS)
    at = tl.arange(0, BLOCK)[None, :]
    inside = live & (at < OP.width)
    # The weights are loaded first, so that no load waits for another.
    if OP.norm is not None:
        gains = tl.load(weights + at, at < OP.width, 0.0)
    if OP.reads_total:
        values = tl.load(total + row * total_stride + at, inside, 0.0)
    if OP.parts > 0:
        added = sum_parts(source + row * source_stride + at, inside, rows * source_stride, parts, OP.parts)
        if OP.source_norm is not None:
            own = tl.load(source_weights + at, at < OP.width, 0.0)
            added = _normalize(added, own, bias, Const(OP.source_norm), OP.size)
        if OP.scale != 1:
            added *= OP.scale
        values = values + added if OP.reads_total else added
    if OP.scales_total:
        values *= tl.load(total_scale)
    normed = values
    if OP.norm is not None:
        normed = _normalize(values, gains, bias, Const(OP.norm), OP.size)
        if OP.norm.replaces_residual:
            values = normed
    if OP.writes_total:
        tl.debug_barrier()  # Several threads may hold one element.
        tl.store(total + row * total_stride + at, values, inside)
    for number in tl.static_range(len(OP.rotates)):
        target = x if number == 0 else other_x
        tl.store(target + row * OP.width + at, encode(normed, Const(OP.rotates)[number]), inside)


@triton.jit
def activation(
    gate_up: F32, x: BF16, rows: Int, width: Int, MLP: Const, ROTATES: Const, ROWS: Const, BLOCK: Const
) -> None:
    """For a result that had to be stored, as when two layouts differ. Otherwise the matmul does this."""
    COUNT: Const = 2 if MLP.gated else 1
    row, live = row_block(rows, ROWS)
    at = tl.program_id(1) * (COUNT * BLOCK) + tl.arange(0, COUNT * BLOCK)[None, :]
    given = tl.load(gate_up + row * (COUNT * width) + at, live & (at < COUNT * width), 0.0)
    hidden = mlp_activation(given, MLP)
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    tl.store(x + row * width + at, encode(hidden, ROTATES), live & (at < width))


@triton.jit
def embeddings(
    source: F32, extras: I32, out: F32, rows: Int, width: Int, KEEPS_TOKENS: Const, ROWS: Const, BLOCK: Const
) -> None:
    """Copies a part of each row's input embedding."""
    row, live = row_block(rows, ROWS)
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    start = tl.load(extras + row * EXTRA_WORDS + EMBEDDING_START, live, 0)
    inside = (start > 0 if KEEPS_TOKENS else live) & (at < width)
    tl.store(out + row * width + at, tl.load(source + start + at, inside), inside)


@triton.jit
def clip_input(
    x: BF16, bounds: F32, out: BF16, rows: Int, width: Int, ROTATES: Const, ROWS: Const, BLOCK: Const
) -> None:
    row, live = row_block(rows, ROWS)
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    values = natural_order(tl.load(x + row * width + at, live & (at < width), 0.0)).to(tl.float32)
    values = tl.clamp(values, tl.load(bounds), tl.load(bounds + 1))
    tl.store(out + row * width + at, encode(values, ROTATES), live & (at < width))


@triton.jit
def clip_output(
    y: F32, bounds: F32, out: F32, rows: Int, width: Int, out_stride: Int, SPACING: Const, ROWS: Const,
    BLOCK: Const,
) -> None:  # fmt: skip
    """The groups go SPACING groups apart."""
    row, live = row_block(rows, ROWS)
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    values = tl.load(y + row * width + at, live & (at < width), 0.0)
    values = tl.clamp(values, tl.load(bounds + 2), tl.load(bounds + 3))
    tl.store(out + row * out_stride + at // 32 * (32 * SPACING) + at % 32, values, live & (at < width))


@triton.jit
def per_layer_input(
    gate: F32, embedding: F32, projection: F32, weights: F32, x: BF16, rows: Int, width: Int, stride: Int,
    BRANCH: Const, EPS: Const, ROTATES: Const, ROWS: Const, BLOCK: Const,
) -> None:  # fmt: skip
    row, live = row_block(rows, ROWS)
    at = tl.arange(0, BLOCK)[None, :]
    inside = live & (at < width)
    projected = tl.load(projection + row * stride + at, inside, 0.0)
    projected *= inverse_rms(projected, BRANCH.size, EPS) * tl.load(weights + at, at < width, 0.0)
    given = tl.fma(tl.load(embedding + row * stride + at, inside, 0.0), BRANCH.size**0.5, projected)
    gated = activate(tl.load(gate + row * width + at, inside, 0.0), Const(BRANCH.activation)) * given
    tl.store(x + row * width + at, encode(gated * 0.5**0.5, ROTATES), inside)


@triton.jit
def pool(
    residual: F32, plan: I32, output_rows: I32, out: F32, width: Int, ROW_WORDS: Const, BLOCK: Const
) -> None:
    """For an output, which is the last row of a text: the mean of its rows, its first row and its last."""
    last, at = tl.load(output_rows + tl.program_id(0)), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    # A causal model's text may have begun in an earlier step.
    first = last - tl.minimum(tl.load(plan + last * ROW_WORDS + 1), last)
    residual, out, inside = residual + at, out + tl.program_id(0) * 3 * width + at, at < width
    total = tl.zeros((BLOCK,), tl.float32)
    for row in tl.range(first, last + 1, num_stages=4):
        total += tl.load(residual + row * width, inside, 0.0)
    tl.store(out, total / (last - first + 1), inside)
    tl.store(out + width, tl.load(residual + first * width, inside), inside)
    tl.store(out + 2 * width, tl.load(residual + last * width, inside), inside)
