"""Types and arithmetic that several kernels share."""

from typing import Any

import triton
import triton.language as tl

from spurdog.core import bundle, recording

BF16: Any = tl.pointer_type(tl.bfloat16)
F32: Any = tl.pointer_type(tl.float32)
I32: Any = tl.pointer_type(tl.int32)
I64: Any = tl.pointer_type(tl.int64)
Int: Any = tl.int32
Const: Any = tl.constexpr
Tensor: Any = tl.tensor
LOG2_E = Const(1.4426950408889634)
INFINITY = Const(float("inf"))
LOWEST_KEY = Const(-(2**31))
EXTRA_WORDS = Const(bundle.EXTRA_WORDS)
ADAPTER, EMBEDDING_START = Const(int(bundle.Extra.ADAPTER)), Const(int(bundle.Extra.EMBEDDING))
VISIBLE_END, POSITIONS = Const(int(bundle.Extra.VISIBLE_END)), Const(int(bundle.Extra.POSITIONS))
power_of_two = triton.constexpr_function(recording.power_of_two)


@triton.jit
def row_block(rows: Tensor, ROWS: Const) -> Tensor:
    """This program's rows, as a column, and which of them exist."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return row, row < rows


@triton.jit
def sum_parts(pointers: Tensor, mask: Tensor, stride: Tensor, parts: Tensor, PARTS: Const) -> Tensor:
    """Adds a matmul's partial sums in order. There are `parts`, which is at most PARTS."""
    total = tl.load(pointers, mask, 0.0)
    for part in tl.static_range(1, PARTS):
        total += tl.load(pointers + part * stride.to(tl.int64), mask & (part < parts), 0.0)
    return total


@triton.jit
def ordered(values: Tensor) -> Tensor:
    """Integers that compare as the floats do."""
    bits = (values + 0.0).to(tl.int32, bitcast=True)  # The sum turns -0 into 0.
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def hadamard(values: Tensor) -> Tensor:
    """Transforms each group of 32 in [rows, columns], and divides by 32, since the weights' was not."""
    GROUPS: Const = values.numel // 32
    groups = values.reshape(GROUPS, 32) * (1 / 32)
    for bit in tl.static_range(5):
        pairs = groups.reshape(GROUPS, 16 >> bit, 2, 1 << bit)
        bits = pairs.to(tl.int32, bitcast=True)
        # A sum of two integers is a shuffle that keeps the layout.
        other = (tl.sum(bits, 2, keep_dims=True) - bits).to(tl.float32, bitcast=True)
        is_first = tl.arange(0, 2)[None, None, :, None] == 0
        groups = (other + tl.where(is_first, pairs, -pairs)).reshape(GROUPS, 32)
    return groups.reshape(values.shape)


@triton.jit
def encode(values: Tensor, ROTATED: Const) -> Tensor:
    """[rows, columns] as a matmul reads them: bf16, with each group of 32 in `core.recording.INPUT_ORDER`."""
    if ROTATED:
        values = hadamard(values)
    groups = values.to(tl.bfloat16).reshape(values.numel // 32, 4, 2, 2, 2)
    return groups.permute(0, 2, 4, 1, 3).reshape(values.shape)


@triton.jit
def natural_order(values: Tensor) -> Tensor:
    """Undoes `encode`'s reordering."""
    return values.reshape(values.numel // 32, 2, 2, 4, 2).permute(0, 3, 1, 4, 2).reshape(values.shape)


@triton.jit
def inverse_rms(values: Tensor, SIZE: Const, EPS: Const) -> Tensor:
    return tl.rsqrt(tl.sum(values * values, -1, keep_dims=True) * (1 / SIZE) + EPS)


@triton.jit
def sigmoid(x: Tensor) -> Tensor:
    return 1 / (1 + tl.exp2(x * -LOG2_E))


@triton.jit
def softcap(x: Tensor, CAP: Const) -> Tensor:
    """CAP * tanh(x / CAP)."""
    power = tl.exp2(tl.minimum(x * (2 * LOG2_E / CAP), 60.0, tl.PropagateNan.ALL))
    return (power - 1) / (power + 1) * CAP


@triton.jit
def activate(x: Tensor, NAME: Const) -> Tensor:
    if NAME == "relu2":
        return tl.maximum(x, 0.0) * x
    elif NAME == "silu":
        return x * sigmoid(x)
    elif NAME == "gelu_tanh":
        return x * sigmoid(tl.fma(x * x, 0.044715, 1.0) * x * 1.5957691216057308)
    else:
        return 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))


@triton.jit
def mlp_activation(values: Tensor, MLP: Const) -> Tensor:
    """Of [rows, columns]. If it is gated, 32 columns of the gate alternate with 32 of the other matrix."""
    NAME: Const = MLP.activation
    if MLP.gated:
        ROWS: Const = values.shape[0]
        COLUMNS: Const = values.shape[1] // 2
        gate, up = values.reshape(ROWS, COLUMNS // 32, 2, 32).permute(0, 1, 3, 2).split()
        if MLP.clamp is None:
            result = activate(gate, NAME) * up
        else:
            gate = tl.minimum(gate, MLP.clamp.limit)
            up = tl.maximum(tl.minimum(up, MLP.clamp.limit), -MLP.clamp.limit)
            result = gate * sigmoid(gate * MLP.clamp.alpha) * (up + 1)
        return result.reshape(ROWS, COLUMNS)
    else:
        return activate(values, NAME)
