"""What differs between instruction sets: tuning figures, and a few integer dot products."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from spurdog.compiler.mlir.values import Type, Value, intrinsic
from spurdog.core.layouts import HALF_NORM


@dataclass(frozen=True)
class Tuning:
    lanes: int
    """32-bit lanes in the vectors that dot products use."""
    rows_at_once: int
    """Rows that share each load of a weight."""
    queries_at_once: int
    """Queries that share each load of a key or a value."""
    accumulators: int
    """Vectors that a loop may keep in registers without spilling."""
    products_per_second: float
    streams: int = 4
    """Panels that a core reads side by side when there are few rows. Zen 3 gains by it, and Zen 5 loses."""


@dataclass(frozen=True)
class KernelSet:
    """Plain `vector` operations, which LLVM can lower for any CPU."""

    tuning: Tuning
    signed_bytes: ClassVar[bool] = False
    """Whether `byte_dot` wants 8-bit weights without the 128 that was added to them."""

    @property
    def unbounded(self) -> "KernelSet":
        """The set for 8-bit weights that don't keep to `HALF_NORM`."""
        return self

    def word_dot(self, total: Value, a: Value, b: Value) -> Value:
        """Adds to each i32 lane the two products of the i16 pairs in that lane of `a` and `b`."""
        # By shifts: widening the pairs and adding alternate lanes is miscompiled for x86 by IREE 3.14.
        return total + ((a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16))

    def byte_dot(self, total: Value, weights: Value, inputs: Value) -> Value:
        """Adds to each lane of a running total the four products of the bytes in that lane."""
        u, s = weights.bitcast("i16"), inputs.bitcast("i16")
        for a, b in ((u & 255, s << 8 >> 8), (u >> 8 & 255, s >> 8)):
            products = (a * b).bitcast("i32")  # Each fits in 16 bits.
            total = total + ((products << 16 >> 16) + (products >> 16))
        return total

    def lookup(self, table: Sequence[int], codes: Value) -> Value:
        """Replaces each byte of some words, a code from 0 to 15, with that entry of a table of i8."""
        indices = codes.bitcast("i8")
        entries = [codes.block.constant(entry, indices.type) for entry in table]
        for bit in (1, 2, 4, 8):
            is_clear = (indices & bit).equals(0)
            entries = [
                low.where(is_clear, high) for low, high in zip(entries[::2], entries[1::2], strict=True)
            ]
        return entries[0].bitcast("i32")

    def byte_total(self, total: Value) -> Value:
        """A group's running total as i32."""
        return total

    def zero_point_term(self, quantized: Value, offset: int) -> Value:
        """The word that a group's total starts from, to cancel the `offset` added to each weight."""
        return quantized.sum() * -offset

    def activation_scale(self, values: Value) -> Value:
        """The finest step to which a group of activations can be quantized."""
        return abs(values).highest() * (1 / 127)


class _ShufflesBytes(KernelSet):
    """Has an instruction that looks bytes up in a table of 16."""

    shuffle: ClassVar[str]

    def lookup(self, table: Sequence[int], codes: Value) -> Value:
        indices = codes.bitcast("i8")
        entries = codes.block.constant([*table] * (indices.lanes // 16), indices.type)
        return intrinsic(self.shuffle, indices.type, entries, indices).bitcast("i32")


class Avx512Vnni(_ShufflesBytes):
    shuffle = "llvm.x86.avx512.pshuf.b.512"

    def word_dot(self, total: Value, a: Value, b: Value) -> Value:
        return intrinsic(
            "llvm.x86.avx512.vpdpwssd.512", total.type, total, a.bitcast("i16"), b.bitcast("i16")
        )

    def byte_dot(self, total: Value, weights: Value, inputs: Value) -> Value:
        operands = weights.bitcast("i8"), inputs.bitcast("i8")
        return intrinsic("llvm.x86.avx512.vpdpbusd.512", total.type, total, *operands)


class AvxVnni(_ShufflesBytes):
    shuffle = "llvm.x86.avx2.pshuf.b"

    def word_dot(self, total: Value, a: Value, b: Value) -> Value:
        return intrinsic(
            "llvm.x86.avx512.vpdpwssd.256", total.type, total, a.bitcast("i16"), b.bitcast("i16")
        )

    def byte_dot(self, total: Value, weights: Value, inputs: Value) -> Value:
        return intrinsic(
            "llvm.x86.avx512.vpdpbusd.256", total.type, total, weights.bitcast("i8"), inputs.bitcast("i8")
        )


class Neon(_ShufflesBytes):
    shuffle = "llvm.aarch64.neon.tbl1"
    signed_bytes = True

    def word_dot(self, total: Value, a: Value, b: Value) -> Value:
        halves = zip(a.bitcast("i16").split(4), b.bitcast("i16").split(4), strict=True)
        products = [intrinsic("llvm.aarch64.neon.smull", total.type, *half) for half in halves]
        return total + intrinsic("llvm.aarch64.neon.addp", total.type, *products)

    def byte_dot(self, total: Value, weights: Value, inputs: Value) -> Value:
        return intrinsic(
            "llvm.aarch64.neon.sdot", total.type, total, weights.bitcast("i8"), inputs.bitcast("i8")
        )


class _Avx2Unbounded(_ShufflesBytes):
    """Moves each weight's sign to its input, so that no pair saturates, and widens at every step."""

    shuffle = "llvm.x86.avx2.pshuf.b"
    signed_bytes = True

    def word_dot(self, total: Value, a: Value, b: Value) -> Value:
        products = intrinsic("llvm.x86.avx2.pmadd.wd", total.type, a.bitcast("i16"), b.bitcast("i16"))
        return _in_order(total + products)

    def byte_dot(self, total: Value, weights: Value, inputs: Value) -> Value:
        signs = weights.bitcast("i8")
        sizes, moved = (
            intrinsic("llvm.x86.avx2.psign.b", signs.type, v, signs) for v in (signs, inputs.bitcast("i8"))
        )
        pairs = intrinsic("llvm.x86.avx2.pmadd.ub.sw", Type("i16", 16), sizes, moved)
        return self.word_dot(total, pairs, total.block.constant(1, pairs.type))


class Avx2(_Avx2Unbounded):
    """Keeps a lane's total as two i16, which takes half the instructions of widening each product.

    The sums wrap on the way, but the activations are scaled so that the true result fits.
    """

    signed_bytes = False

    @property
    def unbounded(self) -> KernelSet:
        return _Avx2Unbounded(self.tuning)

    def byte_dot(self, total: Value, weights: Value, inputs: Value) -> Value:
        pairs = intrinsic(
            "llvm.x86.avx2.pmadd.ub.sw", Type("i16", 16), weights.bitcast("i8"), inputs.bitcast("i8")
        )
        return _in_order(total.bitcast("i16") + pairs).bitcast("i32")

    def byte_total(self, total: Value) -> Value:
        ones = total.block.constant(1, Type("i16", 16))
        return intrinsic("llvm.x86.avx2.pmadd.wd", total.type, total.bitcast("i16"), ones)

    def zero_point_term(self, quantized: Value, offset: int) -> Value:
        return (_half_sums(quantized) * -offset).to("i16").bitcast("i32").lane(0)

    def activation_scale(self, values: Value) -> Value:
        # `vpmaddubsw` saturates unless each pair adds up to at most 128, after rounding.
        pairs = values + values.shuffle(lane ^ 1 for lane in range(values.lanes))
        by_peak = abs(values).max(abs(pairs)).highest() * (1 / 127)
        # Rounding 16 values adds at most 2 to their norm.
        by_norm = _half_sums(values * values).highest().math("sqrt") * (1 / (32767 // HALF_NORM - 2))
        return by_peak.max(by_norm)


def _in_order(total: Value) -> Value:
    """Hides a running total from LLVM, which would turn a chain of sums into a tree and spill it."""
    return total.block.op(
        f'llvm.inline_asm "", "=x,0" {total.name} : ({total.type}) -> {total.type}', total.type
    )


def _half_sums(values: Value) -> Value:
    """The sums of the two halves of a group: those that end up in each i16 of a lane."""
    four = values.fold(Value.__add__, 4)
    return four.shuffle([0, 2]) + four.shuffle([1, 3])
