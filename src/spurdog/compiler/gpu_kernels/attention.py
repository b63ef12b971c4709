"""Causal attention over the paged cache, for a tile of queries at a time."""

from collections.abc import Sequence

from spurdog.compiler.gpu_kernels.formats import unpack_halves
from spurdog.compiler.gpu_kernels.memory import GpuGeometry, Step
from spurdog.compiler.kernels.memory import PAGE
from spurdog.compiler.kernels.numerics import capped
from spurdog.compiler.mlir.gpu import THREADS, GpuKernel
from spurdog.compiler.mlir.values import Value, fma

_LOWEST = -1e30


def attention(geometry: GpuGeometry) -> GpuKernel:
    """Query head `x` for the rows of tile `y`."""
    k = GpuKernel("attention", ["work", "plan", "pool"], ["rows", "outputs", "layer", "window"])
    _Attention(k, geometry).write()
    return k


class _Attention:
    """An online softmax over chunks of 128 positions. A thread scores one position, then mixes one word.

    Chunks and threads' shares are fixed by position, and a position that a query can't see adds
    exactly zero, so a query's bits don't depend on its tile. One that none of the tile sees isn't read.
    """

    def __init__(self, k: GpuKernel, geometry: GpuGeometry) -> None:
        self._k, self._geometry, self._step = k, geometry, Step(k, geometry)
        self._first_row, self._count, self._table = self._step.tile(k.y)
        self._kv_head = k.x // (geometry.shape.heads // geometry.shape.kv_heads)
        first = self._step.position(self._first_row)
        # A short tile repeats its last row.
        self._rows = [(self._count - 1).min(n) for n in range(geometry.tile_rows)]
        self._positions = [first + row for row in self._rows]
        self._start, self._stop = (first + 1 - k.size("window")).max(0), first + self._count

        self._queries = k.shared(geometry.tile_rows * geometry.head_size)
        self._weights = k.shared(geometry.tile_rows * THREADS)
        # A small head leaves threads over, so teams of them take the positions in turn.
        self._team = min(geometry.head_words, THREADS)
        self._teams = THREADS // self._team
        self._words = [k.thread % self._team + n for n in range(0, geometry.head_words, self._team)]
        self._peaks = [k.register(_LOWEST) for _ in self._rows]
        self._totals = [k.register(0) for _ in self._rows]
        self._mixed = [[(k.register(0), k.register(0)) for _ in self._words] for _ in self._rows]

    def write(self) -> None:
        k, size = self._k, self._geometry.head_size
        with k.loop(k.thread, size, THREADS) as at:
            for n, row in enumerate(self._rows):
                query = self._step.work("product", self._first_row + row) + k.x * size
                (self._queries + at + n * size).store((query + at).load())
        k.barrier()
        with k.loop(self._start - self._start % THREADS, self._stop, THREADS) as chunk:
            self._soften(chunk + k.thread, self._score(chunk + k.thread))
            k.barrier()
            self._mix(chunk)
            k.barrier()
        self._finish()

    def _page(self, position: Value) -> Value:
        return (self._table + position // PAGE).index()

    def _score(self, position: Value) -> list[Value]:
        k, geometry, shape = self._k, self._geometry, self._geometry.shape
        dots = [k.register(0) for _ in self._rows]
        with k.when((position >= self._start) & (position < self._stop)):
            key = self._step.key(self._page(position), self._kv_head, position)
            with k.loop(0, geometry.head_words) as word:
                low, high = unpack_halves((key + word * PAGE).load())
                for n, dot in enumerate(dots):
                    query = self._queries + word + n * geometry.head_size
                    dot.value = fma(
                        high, (query + geometry.head_words).load(), fma(low, query.load(), dot.value)
                    )
        scores = [dot.value * shape.attention_scale for dot in dots]
        return [capped(score, shape.attention_cap) for score in scores] if shape.attention_cap else scores

    def _soften(self, position: Value, scores: Sequence[Value]) -> None:
        """Shares the chunk's weights, and scales what came before to match."""
        k = self._k
        seen = [(own >= position) & (own - position < k.size("window")) for own in self._positions]
        scores = [score.where(visible, _LOWEST) for score, visible in zip(scores, seen, strict=True)]
        for n, highest in enumerate(k.across(Value.max, *scores)):
            earlier = self._peaks[n].value
            peak = self._peaks[n].value = earlier.max(highest)
            # A GPU's exponential need not be exact at 0.
            decay = (earlier - peak).max(-100).math("exp").where(peak > earlier, 1)
            weight = (scores[n] - peak).max(-100).math("exp").where(seen[n], 0)
            (self._weights + k.thread + n * THREADS).store(weight)
            self._totals[n].value = fma(self._totals[n].value, decay, weight)
            for register in (register for pair in self._mixed[n] for register in pair):
                register.value *= decay

    def _mix(self, chunk: Value) -> None:
        k, team = self._k, self._k.thread // self._team
        end = (self._stop - chunk).min(THREADS).where(team < self._teams, 0)
        with k.loop(team, end, self._teams) as at, k.when(chunk + at >= self._start):
            value = self._step.value(self._page(chunk + at), self._kv_head, chunk + at)
            weights = [(self._weights + at + n * THREADS).load() for n in range(len(self._rows))]
            for w, word in enumerate(self._words):
                halves = unpack_halves((value + word.min(self._geometry.head_words - 1)).load())
                for weight, mixed in zip(weights, self._mixed, strict=True):
                    for half, register in zip(halves, mixed[w], strict=True):
                        register.value = fma(weight, half, register.value)

    def _finish(self) -> None:
        """Adds up the teams' sums, and stores them as the next product's input."""
        k, size, half = self._k, self._geometry.head_size, self._geometry.head_words
        room, team = self._teams * size, k.thread // self._team
        sums = k.shared(len(self._rows) * room)
        for n, total in enumerate(k.across(Value.__add__, *(total.value for total in self._totals))):
            for word, (low, high) in zip(self._words, self._mixed[n], strict=True):
                with k.when((team < self._teams) & (word < half)):
                    (sums + team * size + word + n * room).store(low.value / total)
                    (sums + team * size + word + (n * room + half)).store(high.value / total)
        k.barrier()
        with k.loop(0, self._count) as row, k.loop(0, size, THREADS) as start:
            at = start + k.thread
            parts = [(sums + row * room + at.min(size - 1) + n * size).load() for n in range(self._teams)]
            value = self._step.encode(sum(parts[1:], parts[0]))
            with k.when(at < size):
                (self._step.work("input", self._first_row + row) + k.x * size + at).store(value)
