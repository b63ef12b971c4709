"""A model with no device, whose logits depend on what its pages hold, and an engine stepped by hand."""

import itertools
import threading
import zlib
from collections import deque
from dataclasses import replace

import numpy as np

from spurdog.core.cost import AttentionCost, StepCost
from spurdog.core.options import SamplingParams
from spurdog.core.step import NO_PAGE, Capabilities, KvCacheGroup, SamplingSpec
from spurdog.engine.loop import Engine
from spurdog.engine.output.handle import GenerationHandle
from spurdog.engine.scheduled_step import MIN_CHUNK_TOKENS
from spurdog.engine.speculative.draft_model import DRAFT_STATE_SLOTS
from spurdog.engine.speculative.speculator import Speculator
from spurdog.runtime.sampling import answer

VOCAB = 26
EOS = 25


def logits_after(cells):
    return np.random.default_rng(zlib.crc32(repr(cells).encode())).normal(0, 2, VOCAB).astype(np.float32)


def cells_of(tokens):
    """Like a key, a cell depends on its token and on all that came before."""
    cells = [0]
    for token in tokens:
        cells.append(zlib.crc32(bytes([token]), cells[-1] + 1))
    return cells[1:]


def reference(prompt, max_tokens, temperature=0.0, seed=0, choice=0):
    """The (tokens, logprobs) of a plain loop, with no pages, batch or scheduler. It ignores EOS."""
    tokens, logprobs = list(prompt), []
    for _ in range(max_tokens):
        drawn = answer(
            SamplingSpec((seed, choice, len(tokens)), VOCAB, temperature), logits_after(cells_of(tokens))
        )
        tokens.append(drawn.token)
        logprobs.append(drawn.logprob)
    return tokens[len(prompt) :], logprobs


def text_of(tokens):
    return "".join(chr(ord("a") + token) for token in tokens)


def step_cost(per_token=0, per_pair=0, per_key=0, per_output=0, window=None, **more):
    return StepCost(per_token, per_output, (AttentionCost(per_pair, per_key, window),), **more)


def random_windows(rng, page_tokens):
    """Arguments of `Rig`. A window's pool may have no more than the pages that one token can see."""
    windows = sorted(rng.sample(range(2, 20), 3), reverse=True)
    groups = [(-(-(each - 1) // page_tokens) + rng.choice([1, 2, 8, 100]), each) for each in windows[1:]]
    return {
        "window": rng.choice([None, None, windows[0]]),
        "groups": groups[: rng.randrange(3)],
        "slots": rng.choice([0, 0, 0, 2, 3, 6, 40]),
        "overlaps": rng.random() < 0.5,
    }


class _FakeStep:
    """It asserts the order of calls that `OverlappedStep` lays down."""

    def __init__(self, rows, earlier):
        assert not earlier or earlier._answers is not None
        self._rows, self._earlier, self._answers, self._is_taken = rows, earlier, None, False

    def sample(self, adjustments=None):
        assert not self._earlier or self._earlier._is_taken
        numbers, self._earlier = itertools.count(), None

        def adjusted(request, number):
            is_replaced = adjustments is not None and isinstance(request, SamplingSpec)
            assert is_replaced or number not in (adjustments or ())
            return replace(request, adjustment=adjustments.get(number)) if is_replaced else request

        self._answers = [
            [answer(adjusted(request, next(numbers)), logits) for request, logits in span]
            for span in self._rows
        ]

    def chosen(self, number):
        return [each.token for span in self._answers for each in span][number]

    def result(self):
        if self._answers is None:
            self.sample()
        self._is_taken = True
        return self._answers


class PagedModel:
    """It asserts that each step keeps to the capabilities, and that each visible slot has the right cell."""

    def __init__(self, limits, cost):
        self.capabilities, self.cost = limits, cost
        self.pools = [[[None] * limits.page_tokens for _ in range(pages)] for pages, _ in limits.cache_groups]
        self.states = [None] * limits.state_slots
        """Each holds the cell of the last token that went into it."""
        self.batches = []
        """For each step, each span's (start, length)."""
        self.closed, self._last = 0, None
        self._histories = {0: []}
        """For each cell, those up to it. A model with only sliding windows can't read them all."""

    def submit(self, batch):
        limits, spans = self.capabilities, [self._resolved(span) for span in batch.spans]
        assert 0 < sum(len(span.tokens) for span in spans) <= limits.max_num_batched_tokens
        assert len(spans) <= limits.max_num_seqs
        assert sum(len(span.requests) for span in spans) <= limits.max_outputs
        # Only a decode and two of the smallest chunks may overrun the budget, beside the prompts' half.
        costs = sorted(self.cost.of(span.start, len(span.tokens), len(span.requests)) for span in spans)
        assert sum(costs[:-3]) <= 1.5 * self.cost.budget + 1e-9
        for span in spans:
            is_smallest = (
                len(span.tokens) <= max(MIN_CHUNK_TOKENS, limits.span_alignment) or limits.whole_prompts
            )
            assert (
                is_smallest
                or self.cost.of(span.start, len(span.tokens), len(span.requests)) <= self.cost.budget + 1e-9
            )
            assert len(span.tokens) == 1 or span.start % limits.span_alignment == 0
            assert not limits.whole_prompts or (span.requests and (len(span.tokens) == 1 or span.start == 0))
        for group, source, target in batch.copies:
            self.pools[group][target] = list(self.pools[group][source])
        self.batches.append([(span.start, len(span.tokens)) for span in spans])
        # All writes come before all reads, so that two spans given one page corrupt each other.
        for span in spans:
            for position, token in enumerate(span.tokens, span.start):
                before = self._cells(span, 0, position - 1, position)[0] if position else 0
                cell = zlib.crc32(bytes([token]), before + 1)
                self._histories[cell] = [*self._histories[before], cell]
                index, slot = divmod(position, limits.page_tokens)
                for pool, table in zip(self.pools, span.page_tables, strict=True):
                    pool[table[index]][slot] = cell
        for span in spans:
            end = span.start + len(span.tokens)
            for group, (_, window) in enumerate(limits.cache_groups):
                first = max(0, span.start + 1 - window) if window else 0
                assert self._cells(span, group, first, end) == self._history(span, end - 1)[first:]
        if limits.state_slots:
            self._update_states(spans)
        rows = [list(self._rows(span)) for span in spans]
        self._last = _FakeStep(rows, self._last if limits.overlaps_steps else None)
        return self._last

    def _resolved(self, span):
        return replace(
            span, tokens=[each if each >= 0 else self._last.chosen(-1 - each) for each in span.tokens]
        )

    def _update_states(self, spans):
        for span in spans:
            others = {slot for other in spans if other is not span for slot in other.states}
            assert NO_PAGE not in span.states[1:] and others.isdisjoint(span.states[1:])
            history = self._history(span, span.start + len(span.tokens) - 1)
            assert not span.start or self.states[span.states[0]] == history[span.start - 1]
            for slot, cell in zip(span.states[1:], history[span.start :], strict=True):
                self.states[slot] = cell

    def _rows(self, span):
        end = span.start + len(span.tokens)
        for row, request in enumerate(span.requests, end - len(span.requests)):
            yield request, self.logits(span, row)

    def logits(self, span, row):
        return logits_after(self._history(span, row))

    def check(self):
        pass

    def close(self):
        self.closed += 1

    def _history(self, span, row):
        return self._histories[self._cells(span, 0, row, row + 1)[0]]

    def _cells(self, span, group, start, end):
        size = self.capabilities.page_tokens
        pages = span.page_tables[group][start // size : -(-end // size)]
        assert NO_PAGE not in pages
        return [cell for page in pages for cell in self.pools[group][page]][start % size :][: end - start]


class Letters:
    """A token is a letter. Like a real detokenizer it holds text back: here, always the last letter."""

    vocab_size = VOCAB
    eos_ids = frozenset({EOS})

    class _Detokenizer:
        stopped = None
        held = ""

        def push(self, token, stoppable=True):
            text, self.held = self.held, text_of([token])
            return text

        def flush(self):
            return self.held

    def detokenizer(self, prompt_ids, stops=(), markers=None, skip_special_tokens=True):
        return self._Detokenizer()


class ManualHost:
    def __init__(self):
        self.thread = threading.current_thread()
        self.calls = deque()

    def call_soon(self, callback):
        self.calls.append(callback)


class Rig:
    """An engine that moves only when told to, and whose pools are checked after each step.

    `pages` and `window` describe the first cache group, and `groups` has the same pair for any others.
    """

    def __init__(
        self,
        *,
        pages=64,
        page_tokens=4,
        context=128,
        rows=16,
        spans=8,
        cost=None,
        window=None,
        groups=(),
        slots=0,
        overlaps=False,
        limits=(),
        speculate=False,
        **engine,
    ):
        cost, groups = cost or step_cost(), (KvCacheGroup(pages, window), *(KvCacheGroup(*g) for g in groups))
        capabilities = Capabilities(
            VOCAB,
            context,
            page_tokens,
            groups,
            rows,
            spans,
            spans,
            state_slots=slots,
            overlaps_steps=overlaps,
            **dict(limits),
        )
        self.model = PagedModel(capabilities, cost)
        self.host = ManualHost()
        settings = {"max_queue": 1000, "step_timeout": 300.0, **engine}
        if speculate:
            small = StepCost(
                cost.per_token / 50, cost.per_output / 50, per_step=cost.per_step / 50, budget=1 / 50
            )
            self.draft = (
                speculate(
                    replace(capabilities, cache_groups=groups[:1], state_slots=slots and DRAFT_STATE_SLOTS),
                    small,
                )
                if callable(speculate)
                else None
            )
            settings["speculator"] = Speculator(cost, self.draft)
        self.engine = Engine(self.model, Letters(), self.host, **settings)
        self.stats = self.engine.stats

    def submit(self, *prompts, form=None, **options):
        params = SamplingParams.of({"temperature": 0, "ignore_eos": True, **options})
        return GenerationHandle(self.engine.submit([list(prompt) for prompt in prompts], params, form))

    def step(self, count=1):
        for _ in range(count):
            if self.host.calls:
                self.host.calls.popleft()()
                self.engine.check_pool()

    def drain(self):
        for _ in range(20_000):
            if not self.host.calls:
                return
            self.step()
        raise AssertionError("the engine never went idle")

    def close(self):
        self.engine.close()
        self.drain()
