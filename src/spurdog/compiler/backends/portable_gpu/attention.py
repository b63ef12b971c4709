"""Paged attention, for a tile of queries at a time."""

from collections.abc import Sequence

from spurdog.compiler.backends.common.numerics import sigmoid, softcap
from spurdog.compiler.backends.common.plan import PAGE
from spurdog.compiler.backends.common.workspace import Activations, Floats
from spurdog.compiler.backends.portable_gpu.unpacking import unpack_halves
from spurdog.compiler.backends.portable_gpu.workspace import TILE_ROWS, Step, Workspace, encode, head_words
from spurdog.compiler.mlir.gpu import THREADS, GpuKernel
from spurdog.compiler.mlir.values import Type, Value, fma
from spurdog.core.bundle import Extra
from spurdog.core.spec import Attention

_LOWEST = -1e30


def paged_attention(
    workspace: Workspace, attention: Attention, qkv: Floats, target: Activations
) -> GpuKernel:
    """Query head `x` for the rows of tile `y`."""
    k = GpuKernel("attention")
    _Tile(k, workspace, attention).write(qkv, target)
    return k


class _Tile:
    """An online softmax over chunks of 128 positions. A thread scores one key, then sums one word of values.

    Chunks and threads' shares are fixed by position, and a position that a query can't see adds exactly
    zero, which makes it batch invariant. A position that no query of the tile sees isn't read.
    """

    def __init__(self, k: GpuKernel, workspace: Workspace, attention: Attention) -> None:
        self._k, self._attention, self._step = k, attention, Step(k, workspace)
        self._head_size, self._head_words = attention.padded_head_dim, head_words(attention)
        self._first_row, self._count, self._table = self._step.tile(k.y)
        self._kv_head = k.x // (attention.num_heads // attention.num_kv_heads)
        first = self._step.position(self._first_row)
        # A short tile repeats its last row.
        self._rows = [(self._count - 1).min(n) for n in range(TILE_ROWS)]
        self._positions = [first + row for row in self._rows]
        self._start, self._stop = (first + 1 - k.size("window")).max(0), first + self._count
        if attention.image_blocks:
            self._ends = [self._step.extra(self._first_row + row, Extra.VISIBLE_END) for row in self._rows]
            self._stop = self._ends[-1]
        elif not attention.causal:
            self._stop = (self._table + -1).index().min(self._stop - 1 + k.size("window"))

        self._queries = k.shared(TILE_ROWS * self._head_size)
        self._weights = k.shared(TILE_ROWS * THREADS)
        # A small head leaves threads over, so teams of them take the positions in turn.
        self._team = min(self._head_words, THREADS)
        self._teams = THREADS // self._team
        self._words = [k.thread % self._team + n for n in range(0, self._head_words, self._team)]
        # The threads' totals are added up at the end, so only one counts a sink.
        peak = (k.view("sinks", "f32") + k.x).load() if attention.sinks else _LOWEST
        total = k.constant(int(attention.sinks), Type("f32")).where(k.thread.equals(0), 0)
        self._peaks = [k.register(peak) for _ in self._rows]
        self._totals = [k.register(total) for _ in self._rows]
        self._outputs = [[(k.register(0), k.register(0)) for _ in self._words] for _ in self._rows]

    def write(self, qkv: Floats, target: Activations) -> None:
        k, size = self._k, self._head_size
        with k.loop(k.thread, size, THREADS) as at:
            for n, row in enumerate(self._rows):
                query = self._step.row(qkv, self._first_row + row) + k.x * size
                (self._queries + at + n * size).store((query + at).load())
        k.barrier()
        with k.loop(self._start - self._start % THREADS, self._stop, THREADS) as chunk:
            self._softmax(chunk + k.thread, self._score(chunk + k.thread))
            k.barrier()
            self._accumulate_values(chunk)
            k.barrier()
        self._finish(qkv, target)

    def _page(self, position: Value) -> Value:
        return (self._table + position // PAGE).index()

    def _score(self, position: Value) -> list[Value]:
        k, attention = self._k, self._attention
        dots = [k.register(0) for _ in self._rows]
        with k.when((position >= self._start) & (position < self._stop)):
            key = self._step.key(attention, self._page(position), self._kv_head, position)
            with k.loop(0, self._head_words) as word:
                low, high = unpack_halves((key + word * PAGE).load())
                for n, dot in enumerate(dots):
                    query = self._queries + word + n * self._head_size
                    dot.value = fma(
                        high, (query + self._head_words).load(), fma(low, query.load(), dot.value)
                    )
        scores = [dot.value * attention.scale for dot in dots]
        if bias := attention.relative_bias:
            table = k.view("relative_bias", "f32") + k.x * bias.axis.padded + (position + bias.axis.reach)
            scores = [s + (table + own * -1).load() for s, own in zip(scores, self._positions, strict=True)]
        return [softcap(score, attention.softcap) for score in scores] if attention.softcap else scores

    def _softmax(self, position: Value, scores: Sequence[Value]) -> None:
        """Stores the chunk's attention weights in shared memory, and rescales the running sums."""
        k = self._k
        seen = [(own >= position) & (own - position < k.size("window")) for own in self._positions]
        if self._attention.image_blocks:
            rows = zip(self._positions, self._ends, strict=True)
            seen = [(position < end) & (position + k.size("window") > own) for own, end in rows]
        elif not self._attention.causal:
            window, exists = k.size("window"), position < self._stop
            seen = [(own + window > position) & (position + window > own) & exists for own in self._positions]
        scores = [score.where(visible, _LOWEST) for score, visible in zip(scores, seen, strict=True)]
        for n, highest in enumerate(k.reduce(Value.max, *scores)):
            earlier = self._peaks[n].value
            peak = self._peaks[n].value = earlier.max(highest)
            # A GPU's exponential need not be exact at 0.
            decay = (earlier - peak).max(-100).math("exp").where(peak > earlier, 1)
            weight = (scores[n] - peak).max(-100).math("exp").where(seen[n], 0)
            (self._weights + k.thread + n * THREADS).store(weight)
            self._totals[n].value = fma(self._totals[n].value, decay, weight)
            for register in (register for pair in self._outputs[n] for register in pair):
                register.value *= decay

    def _accumulate_values(self, chunk: Value) -> None:
        k, team = self._k, self._k.thread // self._team
        end = (self._stop - chunk).min(THREADS).where(team < self._teams, 0)
        with k.loop(team, end, self._teams) as at, k.when(chunk + at >= self._start):
            place = self._attention, self._page(chunk + at), self._kv_head, chunk + at
            weights = [(self._weights + at + n * THREADS).load() for n in range(len(self._rows))]
            for w, word in enumerate(self._words):
                halves = unpack_halves(self._step.value(*place, word.min(self._head_words - 1)).load())
                for weight, outputs in zip(weights, self._outputs, strict=True):
                    for half, register in zip(halves, outputs[w], strict=True):
                        register.value = fma(weight, half, register.value)

    def _finish(self, qkv: Floats, target: Activations) -> None:
        """Adds up the teams' sums, and stores them as the next matmul's input."""
        k, size, half = self._k, self._head_size, self._head_words
        room, team = self._teams * size, k.thread // self._team
        sums = k.shared(len(self._rows) * room)
        for n, total in enumerate(k.reduce(Value.__add__, *(total.value for total in self._totals))):
            for word, (low, high) in zip(self._words, self._outputs[n], strict=True):
                with k.when((team < self._teams) & (word < half)):
                    (sums + team * size + word + n * room).store(low.value / total)
                    (sums + team * size + word + (n * room + half)).store(high.value / total)
        k.barrier()
        attention, count = self._attention, self._attention.latent_dim or size
        with k.loop(0, self._count) as row, k.loop(0, count, THREADS) as start:
            at = start + k.thread
            source = at.min(count - 1)
            if attention.latent_dim:
                source += (source // (count // 2) + 1) * ((size - count) // 2)
            parts = [(sums + row * room + source + n * size).load() for n in range(self._teams)]
            value = sum(parts[1:], parts[0])
            if attention.output_gate:
                heads = attention.num_heads + attention.num_keys + attention.num_values
                gates = self._step.row(qkv, self._first_row + row) + heads * size
                value *= sigmoid(
                    (gates + (k.x if attention.output_gate == "head" else k.x * size + source)).load()
                )
            value = encode(k, value, target.encoding.rotated)
            with k.when(at < count):
                (self._step.input(target, self._first_row + row) + k.x * count + at).store(value)
