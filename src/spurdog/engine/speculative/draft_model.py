"""Proposes draft tokens with a smaller model, or with the model's own layer for multi-token prediction."""

import math
from collections.abc import Iterator
from weakref import WeakKeyDictionary

from spurdog.core.step import Executor, SamplingSpec, Span, StepBatch
from spurdog.engine.cache.states import MAX_DRAFT_SLOTS
from spurdog.engine.sequence import SequenceState

_RING, _RINGS = MAX_DRAFT_SLOTS + 1, 8
DRAFT_STATE_SLOTS = _RING * _RINGS
"""A recurrent draft model keeps a ring of slots for each sequence, with its state at its last positions."""


class DraftModel:
    """All its pools use the page ids of the main model's first cache group, which must keep every page.

    It computes a page only once it has to propose. A mistake here could spoil a draft, but never an output.
    """

    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self.spent = 0.0
        """Its estimated seconds so far."""
        self._limits = executor.capabilities
        self._hashes: dict[int, bytes] = {}
        """What each of its full pages holds."""
        self._fed: WeakKeyDictionary[SequenceState, tuple[list[int], int, list[int]]] = WeakKeyDictionary()
        """A sequence's page table, which a preemption replaces, its tokens computed, and the drafts after."""
        self._rings: WeakKeyDictionary[SequenceState, int] = WeakKeyDictionary()

    @property
    def token_seconds(self) -> float:
        return self.executor.cost.of_step(0, 1, 1)

    def proposals(self, sequence: SequenceState, allowance: float) -> Iterator[tuple[int, float]]:
        """Each next token and its probability. There are none if catching up exceeds `allowance`."""
        limits, cost, tokens, pages = (
            self._limits,
            self.executor.cost,
            self._tokens(sequence),
            sequence.page_tables[0],
        )
        size, start = limits.page_tokens, self._num_computed(sequence, tokens)
        if not 0 < len(tokens) < limits.max_context or max(tokens[start:]) >= limits.vocab_size:
            return
        # It catches up a chunk at a time, so that no stream stalls.
        count = min(len(tokens) - start, limits.max_num_batched_tokens)
        while count > 1 and cost.of(start, count, 1) > cost.budget:
            count //= 2
        if cost.of_step(start, count, 1) > allowance:
            return
        feed, known, drafts = tokens[start : start + count], start + count, list[int]()
        # An MTP layer's rows for its drafts are computed again, from the model's own hidden states.
        self._fed[sequence] = pages, known, [] if limits.is_mtp else drafts
        ring = self._ring(sequence) if limits.state_slots else None
        while True:
            end = start + len(feed)
            for index in range(start // size, -(-end // size)):
                self._hashes.pop(pages[index], None)
                if (index + 1) * size <= known:
                    self._hashes[pages[index]] = sequence.page_hash(index, size)
            requests = [SamplingSpec((0, 0, 0), sequence.vocab_size)] * (known == len(tokens))
            states = () if ring is None else [ring + start % _RING, *[ring + end % _RING] * len(feed)]
            span = Span(feed, start, [pages] * len(limits.cache_groups), requests, states)
            [answers] = self.executor.submit(StepBatch([span])).result()
            self.spent += cost.of_step(start, len(feed), 1)
            if not answers or math.isnan((sampled := answers[0]).logprob):
                return
            yield sampled.token, math.exp(sampled.logprob)
            if end >= limits.max_context or (ring is not None and len(drafts) == _RING - 1):
                return
            start, feed = end, [sampled.token]
            drafts.append(sampled.token)

    def _ring(self, sequence: SequenceState) -> int:
        """Its first slot. If all are taken, the sequence that used one least recently loses it."""
        ring = self._rings.pop(sequence, None)
        if ring is None and len(self._rings) == _RINGS:
            oldest = next(iter(self._rings))
            del self._rings[oldest], self._fed[oldest]
        if ring is None:
            ring = min(set(range(0, DRAFT_STATE_SLOTS, _RING)) - set(self._rings.values()))
        self._rings[sequence] = ring
        return ring

    def _tokens(self, sequence: SequenceState) -> list[int]:
        """An MTP layer is fed each token one position early, with the hidden state that predicted it."""
        return sequence.tokens[1:] if self._limits.is_mtp else sequence.tokens

    def _num_computed(self, sequence: SequenceState, tokens: list[int]) -> int:
        size, pages = self._limits.page_tokens, sequence.page_tables[0]
        fed_pages, count, drafts = self._fed.get(sequence, ([], 0, []))
        if fed_pages is pages:
            for draft, token in zip(drafts, tokens[count:], strict=False):
                if draft != token:
                    break
                count += 1
            for index in range(max(0, count - len(drafts)) // size, count // size):
                self._hashes[pages[index]] = sequence.page_hash(index, size)
            return min(count, len(tokens) - 1)
        if self._limits.state_slots:
            return 0  # Its pages may be there, but its state is not.
        whole = range((len(tokens) - 1) // size)
        stale = (n for n in whole if self._hashes.get(pages[n]) != sequence.page_hash(n, size))
        return size * next(stale, len(whole))
