"""Logits processors: penalties, `logit_bias`, `min_tokens` and a grammar's token mask."""

from collections import Counter, deque
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from spurdog.core.options import SamplingParams
from spurdog.core.step import LogitsAdjustment
from spurdog.engine.grammar_masks import GrammarState


def adjusts_logits(params: SamplingParams) -> bool:
    penalties = params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
    return bool(penalties or params.logit_bias or params.min_tokens)


class SharedAdjustments:
    """The arrays that all of a request's sequences start from."""

    def __init__(self, params: SamplingParams, end_ids: Iterable[int]) -> None:
        biases = dict(params.logit_bias)
        self.params = params
        self.end_ids = np.array(sorted(end_ids), np.intp)
        self.biased_tokens = np.fromiter(biases, np.intp, len(biases))
        self.biases = np.fromiter(biases.values(), np.float64, len(biases))


class LogitsProcessors:
    """One sequence's. They depend on its tokens alone, so no history of steps can change them.

    An array is replaced, never changed, so it is shared until this sequence's differs.
    """

    def __init__(
        self,
        shared: SharedAdjustments,
        repeated: NDArray[np.intp],
        grammar: GrammarState | None,
        prompt: Sequence[int] = (),
    ) -> None:
        """`repeated` has each of the prompt's tokens once, if there is a repetition penalty."""
        self.grammar = grammar
        self._params, self._end_ids, self._repeated = shared.params, shared.end_ids, repeated
        self._biased_tokens, self._biases = shared.biased_tokens, shared.biases
        self._counts: Counter[int] = Counter()
        self._length = 0
        self._recent: deque[int] | None = None
        if self._params.repetition_penalty != 1 and self._params.repeat_last_n >= 0:
            self._recent = deque(prompt, self._params.repeat_last_n)
            self._repeated = np.fromiter(set(self._recent), np.intp)

    def accept(self, token: int) -> None:
        """The engine advances the grammar, on another thread."""
        params = self._params
        self._length += 1
        if self._recent is not None:
            self._recent.append(token)
            self._repeated = np.fromiter(set(self._recent), np.intp)
        elif params.repetition_penalty != 1 and token not in self._repeated:
            self._repeated = np.append(self._repeated, token)
        if params.presence_penalty or params.frequency_penalty:
            self._counts[token] += 1
            penalty = params.frequency_penalty + params.presence_penalty * (self._counts[token] == 1)
            if (is_token := self._biased_tokens == token).any():
                self._biases = np.where(is_token, self._biases - penalty, self._biases)
            else:
                self._biased_tokens = np.append(self._biased_tokens, token)
                self._biases = np.append(self._biases, 0.0 - penalty)

    def adjustment(self) -> LogitsAdjustment:
        return LogitsAdjustment(
            repeated_tokens=self._repeated,
            repetition_penalty=self._params.repetition_penalty,
            biased_tokens=self._biased_tokens,
            biases=self._biases.astype(np.float32),
            suppressed_tokens=self._end_ids[: None if self._length < self._params.min_tokens else 0],
            token_bitmask=self.grammar.bitmask if self.grammar else None,
        )
