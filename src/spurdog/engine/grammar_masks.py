"""Computes grammars' token masks off the step's path, so that a costly grammar slows only its own request.

A mask is computed on another thread during the forward pass, and the sampler waits briefly for it. A
sequence whose mask is still not ready sits steps out until it is. That changes no output.
"""

import os
import sys
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial

import numpy as np
from numpy.typing import NDArray

from spurdog.core.errors import RequestError
from spurdog.core.text import GrammarMatcher
from spurdog.engine.thread_pool import ThreadPool

BUDGET_SECONDS = 10.0
BUDGET_SECONDS_PER_TOKEN = 0.02
"""A request's masks may take the sum of the two in CPU time. An ordinary schema takes 0.1 ms a token."""
GRACE_SECONDS, _GRACE_SHARE = 0.002, 0.2
"""After its forward pass, a step waits for its masks for this long, plus this share of a step."""
_THREADS = 16
_SLOW_NICENESS = 10


class Grammar:
    """One request's grammar, and the CPU time that its masks have taken."""

    def __init__(self, start: GrammarMatcher, param: str | None) -> None:
        self.start, self.first_mask = start, start.allowed()
        self.mask_seconds = 0.0
        """What a mask has taken lately."""
        self.cancelled = False
        self._param = param
        self._seconds, self._tokens = 0.0, 0

    def charge(self, seconds: float) -> None:
        self.mask_seconds = max(seconds, (self.mask_seconds + seconds) / 2)
        self._seconds += seconds
        self._tokens += 1
        if self._seconds > BUDGET_SECONDS + BUDGET_SECONDS_PER_TOKEN * self._tokens:
            raise RequestError(
                f"{self._param} is too costly to enforce: it took {self._seconds:.0f} s of CPU time for "
                f"{self._tokens:,} tokens, and the limit is {BUDGET_SECONDS:g} s plus "
                f"{BUDGET_SECONDS_PER_TOKEN * 1000:g} ms a token. Make it less ambiguous, or match whole "
                "words in place of single characters.",
                param=self._param,
                code="grammar_too_costly",
            )


class GrammarState:
    """One sequence's place in its request's grammar."""

    def __init__(self, grammar: Grammar, workers: "MaskWorkers") -> None:
        self.grammar = grammar
        self.mask: Future[NDArray[np.uint8]] = Future()
        """For the next token."""
        self.mask.set_result(grammar.first_mask)
        self.length = 0
        """How many tokens come before that one."""
        self.missed = False
        """Whether the step in progress had to go on without the mask."""
        self.is_slow = False
        """Whether the mask is on the slow thread, so that no step should wait for it."""
        self._workers = workers
        self._matcher: GrammarMatcher | None = None

    def bitmask(self) -> NDArray[np.uint8] | None:
        """For the sampler."""
        if not (self.mask.done() or self.is_slow):
            wait([self.mask], self._workers.grace_left())
        self.missed = self.missed or not self.mask.done() or self.mask.exception() is not None
        return None if self.missed else self.mask.result()

    def advance(self, token: int) -> None:
        """On a worker's thread."""
        start = time.thread_time()
        try:
            self._matcher = self._matcher or self.grammar.start.copy()
            self._matcher.accept(token)
            self.grammar.charge(time.thread_time() - start)
            self.mask.set_result(self._matcher.allowed())
        except BaseException as error:  # A panic in Rust is no Exception, and must fail the request too.
            self.mask.set_exception(error)


class MaskWorkers:
    def __init__(self, overlaps_steps: bool) -> None:
        """If steps overlap, the sampler asks for its masks as the forward pass starts, not as it ends."""
        self._grace_share = _GRACE_SHARE + overlaps_steps
        self._overlapped = ThreadPool("spurdog-masks", _THREADS)
        self._slow = ThreadPool("spurdog-slow-masks", 1, _lower_priority)
        self._grace = 0.0
        self._deadline: float | None = None

    def compute(self, tokens: Sequence[tuple[GrammarState, int]], step_seconds: float) -> bool:
        """Starts the masks that follow one request's latest tokens. Says whether the next step can use them.

        Those that would outlast a step take turns on one thread of low priority.
        """
        self._grace, self._deadline = GRACE_SECONDS + self._grace_share * step_seconds, None
        is_slow = tokens[0][0].grammar.mask_seconds * len(tokens) > step_seconds + GRACE_SECONDS
        for state, _ in tokens:
            state.mask, state.length, state.is_slow = Future(), state.length + 1, is_slow
        if not is_slow:
            self._overlapped.submit(partial(_advance, tokens))
            return True
        for each in tokens:
            self._slow.submit(partial(_advance, [each]))
        return False

    def grace_left(self) -> float:
        self._deadline = self._deadline or time.monotonic() + self._grace
        return max(0.0, self._deadline - time.monotonic())

    def close(self) -> None:
        self._overlapped.close()
        self._slow.close()


def _advance(tokens: Sequence[tuple[GrammarState, int]]) -> None:
    for state, token in tokens:
        if not state.grammar.cancelled:
            state.advance(token)


def _lower_priority() -> None:
    if sys.platform == "linux":  # Elsewhere a priority belongs to the whole process.
        with suppress(OSError):
            os.nice(_SLOW_NICENESS)
