"""Arithmetic that several kernels share. None of it depends on a value's neighbours in a batch."""

import math

from spurdog.compiler.layouts import GROUP
from spurdog.compiler.mlir.values import Operand, Value, fma

LOG2_E = math.log2(math.e)
TINY = 1e-18  # Stands in for a scale of zero. Its square is still a normal f32.
# Adding this leaves a float's nearest integer in the low bits of the sum.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
# 2**x - 1 = x * polynomial(x) on [-1/2, 1/2], to 2e-7, highest power first.
_EXP2 = (1.3276471e-3, 9.6755413e-3, 5.5507133e-2, 2.4022120e-1, 6.9314697e-1)


def nearest(values: Value, times: Operand) -> Value:
    """`values * times`, rounded to i32. It must be under 2**22 in size."""
    return fma(values, times, _ROUNDER).bitcast("i32") - _ROUNDER_BITS


def exp2(x: Value) -> Value:
    """Exactly 1 at 0 and exactly 0 from -127 down, so a masked position changes no bit. Needs x < 128."""
    x = x.max(-127)
    shifted = x + (_ROUNDER + 127)
    fraction = x - (shifted - (_ROUNDER + 127))
    power = x.block.lift(_EXP2[0], x.type)
    for coefficient in (*_EXP2[1:], 1.0):
        power = fma(power, fraction, coefficient)
    return power * (shifted.bitcast("i32") << 23).bitcast("f32")


def silu(x: Value) -> Value:
    return x / (exp2((x * -LOG2_E).min(126)) + 1)


def hadamard(values: Value) -> Value:
    """The transform of one group. Applying it twice multiplies by 32."""
    for bit in (16, 8, 4, 2, 1):
        signs = values.block.constant([-1 if lane & bit else 1 for lane in range(GROUP)], values.type)
        values = fma(values, signs, values.shuffle(lane ^ bit for lane in range(GROUP)))
    return values


def cos_sin(angles: Value) -> tuple[Value, Value]:
    """Whole turns are removed in f64, because a far position's angle has few bits to spare."""
    turns = angles.to("f64") * (1 / math.tau)
    whole = (turns + 1.5 * 2**52) - 1.5 * 2**52
    rest = ((turns - whole) * math.tau).to("f32")
    return rest.math("cos"), rest.math("sin")
