"""LoRA's two products. A program takes a run of up to 16 rows with one adapter, if its row starts one."""

import triton
import triton.language as tl

from spurdog.compiler.backends.triton_gpu.kernels.common import (
    ADAPTER,
    BF16,
    EXTRA_WORDS,
    F32,
    I32,
    Const,
    Int,
    Tensor,
    sum_parts,
)

_RUN = Const(16)
_RANKS = Const(16)


@triton.jit
def _run(extras: Tensor, rows: Tensor) -> Tensor:
    """The adapter, the rows as a column, and which of them are in the run. If it isn't one, none are."""
    first = tl.program_id(0)
    adapter = tl.load(extras + first * EXTRA_WORDS + ADAPTER)
    before = tl.load(extras + (first - 1) * EXTRA_WORDS + ADAPTER, first % _RUN > 0, -1)
    row = first + tl.arange(0, _RUN)[:, None]
    own = tl.load(extras + row * EXTRA_WORDS + ADAPTER, (row < rows) & (row // _RUN == first // _RUN), -1)
    end = tl.min(tl.where(own == adapter, first + _RUN, row))
    return adapter, row.to(tl.int64), row < end, before != adapter


@triton.jit
def _matrix(adapters: Tensor, adapter: Tensor, offsets: Tensor) -> Tensor:
    return (adapters + tl.multiple_of(adapter + tl.load(offsets + adapter), 16)).to(BF16)


@triton.jit
def shrink(
    x: BF16, adapters: I32, entries: I32, extras: I32, out: BF16, rows: Int, depth: Int, SEGMENTS: Const,
    STRIDE: Const, BLOCK: Const,
) -> None:  # fmt: skip
    """x times the transpose of A. The programs take turns with its rows."""
    adapter, row, live, starts = _run(extras, rows)
    rank = tl.load(entries + adapter)
    if starts:
        a = _matrix(adapters, adapter, entries + 1)
        for first in range(tl.program_id(1) * _RANKS, rank * SEGMENTS, SEGMENTS * _RANKS):
            line, total = first + tl.arange(0, _RANKS), tl.zeros((_RUN, _RANKS), tl.float32)
            for start in range(0, depth, BLOCK):
                at = start + tl.arange(0, BLOCK)[None, :]
                weights = tl.load(a + line[:, None] * depth + at, at < depth, 0.0)
                total = tl.dot(tl.load(x + row * depth + at, live & (at < depth), 0.0), weights.T, total)
            tl.store(out + row * STRIDE + line[None, :], total, live)


@triton.jit
def expand(
    low_rank: BF16, adapters: I32, entries: I32, extras: I32, shares: F32, y: F32, rows: Int, width: Int,
    parts: Int, OP: Const, BLOCK: Const,
) -> None:  # fmt: skip
    """Adds up a matmul's parts into the first, and adds the product with B."""
    adapter, row, live, starts = _run(extras, rows)
    rank = tl.multiple_of(tl.load(entries + adapter), _RANKS)
    if starts & ((rank > 0) | (parts > 1)):
        b = _matrix(adapters, adapter, entries + 2)
        for start in range(tl.program_id(1) * BLOCK, width, tl.num_programs(1) * BLOCK):
            n = start + tl.arange(0, BLOCK)
            segment = n // 32 % len(OP.ends) if OP.interleaved else tl.zeros_like(n)
            for number in tl.static_range(0 if OP.interleaved else len(OP.ends)):
                segment += (n >= Const(OP.ends)[number]).to(tl.int32)
            delta = tl.zeros((_RUN, BLOCK), tl.float32)
            for first in range(0, rank, _RANKS):
                at = first + tl.arange(0, _RANKS)[None, :]
                weights = tl.load(b + n[:, None] * rank + at, n[:, None] < width, 0.0)
                for number in tl.static_range(len(OP.ends)):
                    given = tl.load(low_rank + row * OP.stride + number * rank + at, live, 0.0)
                    own = tl.where(segment[:, None] == number, weights, tl.zeros_like(weights))
                    delta = tl.dot(given, own.T, delta)
            if OP.weighted:
                delta *= tl.load(shares + row, live, 0.0)
            inside, target = live & (n[None, :] < width), y + row * width + n[None, :]
            total = sum_parts(target, inside, rows * width, parts, OP.parts)
            tl.debug_barrier()  # Several threads may hold one element.
            tl.store(target, tl.where(rank > 0, total + delta, total), inside)
