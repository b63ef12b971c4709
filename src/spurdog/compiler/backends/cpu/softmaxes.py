"""The state of an online softmax, for each query of a tile."""

from dataclasses import dataclass

from spurdog.compiler.backends.common.numerics import exp2
from spurdog.compiler.backends.common.plan import LINE
from spurdog.compiler.mlir.kernel import Kernel, Pointer
from spurdog.compiler.mlir.values import Type, Value, fma, join
from spurdog.core.parameters import GROUP

_LOWEST = -1e30


@dataclass(frozen=True)
class Softmaxes:
    """Each has its weighted sum of values, its highest score, and the total of its weights."""

    start: Pointer
    size: int
    """Of a head."""

    @staticmethod
    def words(size: int) -> int:
        """For one query."""
        return size + LINE

    @classmethod
    def on_stack(cls, k: Kernel, count: int, size: int) -> "Softmaxes":
        return cls(k.scratch("f32", count * cls.words(size)), size)

    def output(self, query: Value) -> Pointer:
        return self.start + query * self.words(self.size)

    def peak(self, query: Value) -> Pointer:
        return self.output(query) + self.size

    def total(self, query: Value) -> Pointer:
        return self.peak(query) + 1

    def clear(self, count: Value) -> None:
        k = self.start.kernel
        with k.loop(0, count) as query:
            self.output(query).store(k.zeros("f32", self.size))
            self.peak(query).store(k.constant([_LOWEST, 0], Type("f32", 2)))

    def copy(self, source: "Softmaxes", count: Value) -> None:
        with self.start.kernel.loop(0, count * self.words(self.size), LINE) as at:
            (self.start + at).store((source.start + at).load(LINE))

    def merge(self, other: "Softmaxes", count: Value) -> None:
        """One that has seen nothing changes no bit."""
        k = self.start.kernel
        with k.loop(0, count) as query:
            peaks = [each.peak(query).load(1) for each in (self, other)]
            peak = peaks[0].max(peaks[1]).lane(0)
            factors = exp2(join(peaks * 2) - peak)
            own, given = factors.lane(0), factors.lane(1)
            self.total(query).store(fma(other.total(query).load(), given, self.total(query).load() * own))
            self.peak(query).store(peak)
            with k.loop(0, self.size, GROUP) as at:
                output = self.output(query) + at
                output.store(fma((other.output(query) + at).load(GROUP), given, output.load(GROUP) * own))
