"""The matmul, and embedding lookups, for weights in any layout."""

import triton
import triton.language as tl

from spurdog.compiler.backends.triton_gpu.kernels.common import (
    BF16,
    F32,
    I32,
    Const,
    Int,
    Tensor,
    encode,
    hadamard,
    mlp_activation,
    natural_order,
    softcap,
)
from spurdog.compiler.backends.triton_gpu.kernels.unpacking import unpack


@triton.jit
def _quantized_tile(
    w: Tensor,
    first: Tensor,
    k: Tensor,
    width: Tensor,
    depth: Tensor,
    panel_words: Tensor,
    OP: Const,
    TILE: Const,
) -> Tensor:
    """[outputs, inputs], with the outputs in the order that `_natural_order` undoes."""
    LAYOUT: Const = OP.layout
    EACH: Const = TILE.outputs_per_thread
    WARPS: Const = TILE.outputs // (8 * EACH)
    line = tl.arange(0, TILE.inputs // 32 * WARPS * 8)[:, None, None]
    group, start = k // 32 + line // (WARPS * 8), line % (WARPS * 8) * EACH
    if not OP.whole_blocks:  # The activations there are zeros.
        group = tl.minimum(group, depth // 32 - 1)
    panel = w + tl.minimum((first + start) // 32, width // 32 - 1).to(tl.int64) * panel_words
    output = start % 32 + tl.arange(0, EACH)[None, None, :]
    tile = unpack(panel, group, output, tl.arange(0, 4)[None, :, None], depth >> 31, LAYOUT)
    # Group, warp, lane, quarter, two for the thread's outputs, step, byte and half.
    tile = tile.reshape(TILE.inputs // 32, WARPS, 8, 4, EACH // 2, 2, 2, 2, 2)
    if TILE.four_inputs:
        tile = tile.permute(4, 1, 5, 2, 0, 6, 3, 7, 8)
    else:
        tile = tile.permute(4, 1, 5, 2, 0, 6, 7, 3, 8)
    return tile.reshape(TILE.outputs, TILE.inputs)


@triton.jit
def _natural_order(total: Tensor, TILE: Const) -> Tensor:
    EACH: Const = TILE.outputs_per_thread
    parts = total.reshape(TILE.rows, EACH // 2, TILE.outputs // (8 * EACH), 2, 8)
    return parts.permute(0, 2, 4, 1, 3).reshape(TILE.rows, TILE.outputs)


@triton.jit
def matmul(
    x: BF16, w: I32, bias: F32, indices: I32, counts: I32, shares: F32, out: F32,
    rows: Int, width: Int, depth: Int, span: Int, x_stride: Int, out_stride: Int, panel_words: Int,
    matrix_words: Int, OP: Const, TILE: Const,
) -> None:  # fmt: skip
    """x times the transpose of w, with the inputs cut into parts of `span`.

    Each part has its program, and the next kernel adds them; or one program adds them in that same order.
    """
    BM: Const = TILE.rows
    BN: Const = TILE.outputs
    BK: Const = TILE.inputs
    tile, first, part = tl.program_id(0), tl.program_id(1) * BN, tl.program_id(2)
    n = first + tl.arange(0, BN)
    if OP.experts > 0:  # The tile is some of one expert's pairs. A pair is rank * rows + row.
        sizes = tl.load(counts + tl.arange(0, OP.experts))
        tiles = tl.cdiv(sizes, BM)
        before = tl.cumsum(tiles) <= tile
        expert = tl.sum(before.to(tl.int32))
        if expert == OP.experts:
            return
        place = (tile - tl.sum(tl.where(before, tiles, 0))) * BM + tl.arange(0, BM)[:, None]
        live = place < tl.load(counts + expert)
        m = tl.load(indices + expert * rows + place, live, 0)
        source = m if OP.rows == "pairs" else m % rows
        w += expert.to(tl.int64) * matrix_words
        bias += expert * (out_stride if OP.mlp is None else width)
    else:
        m = tile * BM + tl.arange(0, BM)[:, None]
        live = m < rows
        source = tl.load(indices + m, live, 0) if OP.rows == "outputs" else m
    if OP.rows == "heads":
        x, w, out = x + part * depth, w + part.to(tl.int64) * matrix_words, out + part * width
        part = tl.full((), 0, tl.int32)

    inputs = tl.arange(0, BK)
    x += source.to(tl.int64) * x_stride + inputs
    if OP.layout.bits == 16:
        line = tl.minimum(n, width - 1)[:, None]
        w = (w + (line // 32).to(tl.int64) * panel_words).to(BF16) + line % 32 * depth + inputs
    total = tl.zeros((BN, BM) if TILE.transposed else (BM, BN), tl.float32)
    for turn in range(tl.cdiv(depth, span) if TILE.adds_parts else 1):
        sums, start = tl.zeros(total.shape, tl.float32), (part + turn) * span
        for block in range(tl.cdiv(tl.minimum(span, depth - start), BK)):
            k = tl.multiple_of(start, 256) + block * BK
            a = tl.load(x + k, live if OP.whole_blocks else live & (k + inputs < depth), 0.0)
            if OP.layout.bits < 16:
                b = _quantized_tile(w, first, k, width, depth, panel_words, OP, TILE)
                if TILE.four_inputs:
                    a = a.reshape(BM, BK // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(BM, BK)
            elif OP.whole_blocks:
                b = tl.load(w + k)
            else:
                b = tl.load(w + k, k + inputs[None, :] < depth, 0.0)
            sums = tl.dot(b, a.T, sums) if TILE.transposed else tl.dot(a, b.T, sums)
        total = total + sums if TILE.adds_parts else sums
    if TILE.transposed:
        total = total.T
    if OP.layout.bits < 16:
        total = _natural_order(total, TILE)

    column = n // 32 * 64 + n % 32 if OP.interleaved else n
    if OP.biased:
        total += tl.load(bias + column, (n < width) & (part == 0), 0.0)
    if OP.mlp is None:
        if OP.weighted:
            total *= tl.load(shares + m, live, 0.0)
        if OP.scale != 1:
            total *= OP.scale
        if OP.softcap is not None:
            total = softcap(total, OP.softcap)
        tl.store(out + (part * rows + m).to(tl.int64) * out_stride + column, total, live & (n < width))
    else:
        MLP: Const = OP.mlp
        hidden = encode(mlp_activation(total, MLP), OP.rotates)
        at = tl.program_id(1) * hidden.shape[1] + tl.arange(0, hidden.shape[1])
        tl.store(out.to(BF16) + m.to(tl.int64) * out_stride + at, hidden, live & (at < out_stride))


@triton.jit
def _for_each_group(values: Tensor, ROWS: Const, BLOCK: Const) -> Tensor:
    return values.broadcast_to(ROWS, BLOCK // 32).reshape(ROWS * BLOCK // 32, 1, 1)


@triton.jit
def lookup(
    table: I32, plan: I32, results: I32, positions: F32, segments: F32, out: F32,
    rows: Int, width: Int, panel_words: Int, vocab: Int, ROW_WORDS: Const, LAYOUT: Const, EMBEDDING: Const,
    ROWS: Const, BLOCK: Const,
) -> None:  # fmt: skip
    """Each token's row of an embedding. A negative token names an output of the step before."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = row < rows
    token = tl.load(plan + row * ROW_WORDS, live, 0)
    token = tl.where(token < 0, tl.load(results + 4 * (-1 - token), token < 0, 0), token)
    word = token % vocab
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside, panel = live[:, None] & (at < width), table + (word // 32).to(tl.int64) * panel_words
    if LAYOUT.bits == 16:
        values = tl.load((panel.to(BF16) + word % 32 * width)[:, None] + at, inside, 0.0)
        values = natural_order(values)
    else:
        group = tl.minimum(tl.program_id(1) * (BLOCK // 32) + tl.arange(0, BLOCK // 32), width // 32 - 1)
        values = unpack(
            _for_each_group(panel[:, None], ROWS, BLOCK),
            _for_each_group(group[None, :], ROWS, BLOCK),
            _for_each_group(word[:, None] % 32, ROWS, BLOCK),
            tl.arange(0, 4)[None, :, None],
            width >> 31,
            LAYOUT,
        ).permute(0, 1, 2, 3, 5, 4)
    values = values.reshape(ROWS, BLOCK).to(tl.float32)
    if LAYOUT.rotated:
        values = hadamard(values)
    values *= EMBEDDING.scale
    if EMBEDDING.learned_positions:
        position = tl.load(plan + row * ROW_WORDS + 1, live, 0)
        values += tl.load(positions + position[:, None] * width + at, inside, 0.0)
    if EMBEDDING.token_types is not None:
        values += tl.load(segments + (token // vocab)[:, None] * width + at, inside, 0.0)
    tl.store(out + row[:, None].to(tl.int64) * width + at, values, inside)
