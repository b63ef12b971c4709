"""Turns quantized weights into bf16, straight from the layouts that `core.layouts` describes.

A thread takes eight inputs of a few neighbouring outputs, which is what a tensor core wants from it. With
the activations in the matching order, a weight never leaves the thread that loaded it.
"""

from typing import Any

import triton
import triton.language as tl

from spurdog.compiler.backends.triton_gpu.kernels.common import Const, Tensor
from spurdog.core.layouts import Factor, Layout


@triton.constexpr_function
def _count(layout: Layout, term: str) -> int:
    return sum(factor.term == term for factor in layout.factors)


@triton.constexpr_function
def _factor_of(layout: Layout, term: str, number: int) -> Factor:
    return [factor for factor in layout.factors if factor.term == term][number]


@triton.constexpr_function
def _start(layout: Layout, factor: Factor) -> int:
    return layout.start_of(factor)


@triton.constexpr_function
def _pointer_type(factor: Factor) -> Any:
    return tl.pointer_type({"f16": tl.float16, "bf16": tl.bfloat16, "f32": tl.float32}[factor.type])


@triton.constexpr_function
def _table_word(layout: Layout, number: int) -> int:
    entries = bytes(entry % 256 for entry in layout.table[4 * number : 4 * number + 4])
    return int.from_bytes(entries, "little", signed=True)


@triton.constexpr_function
def _bends(layout: Layout) -> list[tuple[int, float]]:
    """The codes at which a table's slope changes, each with half that change."""
    table = layout.table
    changes = ((code, table[code + 1] - 2 * table[code] + table[code - 1]) for code in range(1, 15))
    return [(code, change / 2) for code, change in changes if change]


@triton.constexpr_function
def _line_term(layout: Layout, number: int) -> float:
    """Of an entry, as t0 + t1 * code + t3 * |code - t2| + t5 * |code - t4|."""
    table, bends = layout.table, _bends(layout)
    start = table[0] - sum(code * weight for code, weight in bends)
    slope = table[1] - table[0] + sum(weight for _, weight in bends)
    return float((start, slope, *bends[0], *bends[1])[number])


@triton.constexpr_function
def _kind(layout: Layout) -> str:
    if layout.table:
        return "e2m1" if layout.name == "mxfp4" else "lines" if len(_bends(layout)) == 2 else "table"
    return "e4m3" if layout.is_float else "integer"


@triton.jit
def _load_run(start: Tensor, output: Tensor, BYTES: Const) -> Tensor:
    """The last axis is an aligned run, which the compiler can't tell."""
    RUN: Const = output.shape[2]
    pointers = start + output
    runs = pointers.reshape(pointers.numel // RUN, RUN)  # A thread for each, in this order.
    return tl.load(tl.max_contiguous(tl.multiple_of(runs, (1, RUN * BYTES)), (1, RUN))).reshape(
        pointers.shape
    )


@triton.jit
def _term(
    header: Tensor, block: Tensor, output: Tensor, quarter: Tensor, LAYOUT: Const, TERM: Const
) -> Tensor:
    """The product of a term's factors, in f32."""
    product = _factor(header, block, output, quarter, LAYOUT, _factor_of(LAYOUT, TERM, 0))
    for number in tl.static_range(1, _count(LAYOUT, TERM)):
        product *= _factor(header, block, output, quarter, LAYOUT, _factor_of(LAYOUT, TERM, number))
    return product


@triton.jit
def _factor(
    header: Tensor, block: Tensor, output: Tensor, quarter: Tensor, LAYOUT: Const, FACTOR: Const
) -> Tensor:
    start = (header if FACTOR.inputs > 32 else block) + _start(LAYOUT, FACTOR)
    if FACTOR.inputs < 32:
        output = output + quarter // 2 * 32
    if FACTOR.bytes > 1:
        return _load_run(start.to(_pointer_type(FACTOR)), output, FACTOR.bytes).to(tl.float32)
    else:  # Loading bytes would change which inputs the compiler gives each thread.
        value = tl.load(start + output // 4) << (~output & 3) * 8 >> 24
        if FACTOR.type == "e8m0":
            return (tl.maximum((value & 255) - 1, 0) << 23).to(tl.float32, bitcast=True)
        else:
            return (value if FACTOR.type == "i8" else value & 255).to(tl.float32)


@triton.jit
def _spread(term: Tensor) -> Tensor:
    return term.to(tl.bfloat16)[:, :, :, None, None, None]


@triton.jit
def _halves(words: Tensor) -> Tensor:
    """This join comes last, so that each word stays in one register and arithmetic takes both halves."""
    return tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).to(tl.bfloat16, bitcast=True)


@triton.jit
def _codes(block: Tensor, output: Tensor, quarter: Tensor, BITS: Const) -> Tensor:
    """Adds axes for the step and the byte. Each half of a word has a code at the bottom, under other bits."""
    if BITS == 8:
        first = block + quarter * 64
        steps = tl.join(_load_run(first, output, 4), _load_run(first + 32, output, 4))
    else:
        word = _load_run(block + quarter * 32, output, 4)
        even, odd = word, word >> 4
        if BITS > 4:
            EXTRA: Const = BITS - 4
            MASK: Const = ((1 << EXTRA) - 1) * 0x01010101
            high = _load_run(block + (4 + quarter * EXTRA // 4) * 32, output, 4) >> quarter * (2 * EXTRA) % 8
            even = even & 0x0F0F0F0F | (high & MASK) << 4
            odd = odd & 0x0F0F0F0F | (high >> EXTRA & MASK) << 4
        steps = tl.join(even, odd)
    return tl.join(steps, steps >> 8)


@triton.jit
def _look_up(codes: Tensor, LAYOUT: Const) -> Tensor:
    low = tl.where(codes & 4 == 0, _table_word(LAYOUT, 0), _table_word(LAYOUT, 1))
    high = tl.where(codes & 4 == 0, _table_word(LAYOUT, 2), _table_word(LAYOUT, 3))
    return (tl.where(codes & 8 == 0, low, high) << (~codes & 3) * 8 >> 24).to(tl.float32).to(tl.bfloat16)


@triton.jit
def unpack(
    panel: Tensor, group: Tensor, output: Tensor, quarter: Tensor, zero: Tensor, LAYOUT: Const
) -> Tensor:
    """The first four broadcast to [any, quarter, run of outputs]. It adds axes for the step, byte and half.

    `zero` is a 0 that the compiler can't see, so that it masks and merges in one instruction.
    """
    header, block = panel, panel + group * LAYOUT.block_words
    if LAYOUT.header_words > 0:
        superblock = group // LAYOUT.superblock_blocks
        header += superblock * (LAYOUT.superblock_blocks * LAYOUT.block_words + LAYOUT.header_words)
        block += (superblock + 1) * LAYOUT.header_words
    codes = _codes(block, output, quarter, LAYOUT.bits)
    # Under the exponent 0x43, seven bits q are the bf16 number 128 + q.
    if _kind(LAYOUT) == "integer" and LAYOUT.bits == 8:
        values = _halves(codes & 0x007F007F | (0x43004300 + zero)) - _halves(
            codes & 0x00800080 ^ (0x43804380 + zero)
        )
        if _count(LAYOUT, "zero_point") > 0:
            values -= _spread(_term(header, block, output, quarter, LAYOUT, "zero_point") - 128)
    elif _kind(LAYOUT) == "integer":
        values = _halves(codes & ((1 << LAYOUT.bits) - 1) * 0x00010001 | (0x43004300 + zero))
        if _count(LAYOUT, "zero_point") > 0:
            values -= _spread(_term(header, block, output, quarter, LAYOUT, "zero_point") + 128)
        else:
            values -= 128.0 + LAYOUT.offset
    elif _kind(LAYOUT) == "lines":  # Every step is exact in bf16.
        code = _halves(codes & 0x000F000F | (0x43004300 + zero)) - 128.0
        values = code * _line_term(LAYOUT, 1) + _line_term(LAYOUT, 0)
        values += tl.abs(code - _line_term(LAYOUT, 2)) * _line_term(LAYOUT, 3)
        values += tl.abs(code - _line_term(LAYOUT, 4)) * _line_term(LAYOUT, 5)
    elif _kind(LAYOUT) == "e4m3":
        values = _halves((codes & 0x007F007F) << 4 | (codes & 0x00800080) << 8) * 2.0**120
    elif _kind(LAYOUT) == "e2m1":
        values = _halves((codes & 0x00070007) << 6 | (codes & 0x00080008) << 12) * 2.0**127
    else:
        values = tl.join(_look_up(codes, LAYOUT), _look_up(codes >> 16, LAYOUT))
    values *= _spread(_term(header, block, output, quarter, LAYOUT, "scale"))
    if _count(LAYOUT, "minimum") > 0:
        values += _spread(_term(header, block, output, quarter, LAYOUT, "minimum"))
    return values
