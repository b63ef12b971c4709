"""Logits processors: penalties, biases, `min_tokens`, allowed tokens, bad words and a grammar's mask."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from spurdog.core.options import SamplingParams
from spurdog.core.step import LogitsAdjustment
from spurdog.engine.grammar_masks import GrammarState


def adjusts_logits(params: SamplingParams) -> bool:
    penalties = params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
    return bool(
        penalties or params.logit_bias or params.min_tokens or params.allowed_token_ids or params.bad_words
    )


class BadWords:
    """As in vLLM, a word's last token is suppressed when the reply ends with its others."""

    def __init__(self, words: Iterable[tuple[int, ...]]) -> None:
        lasts: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for word in words:
            lasts[word[:-1]].append(word[-1])
        self._lasts = {start: np.array(tokens, np.intp) for start, tokens in lasts.items()}
        self._lengths: dict[int, set[int]] = {}
        """Of the starts that end with each token."""
        for start in filter(None, lasts):
            self._lengths.setdefault(start[-1], set()).add(len(start))

    def after(self, reply: list[int]) -> list[NDArray[np.intp]]:
        lengths = self._lengths.get(reply[-1], ()) if reply else ()
        ends = [(), *(tuple(reply[-length:]) for length in lengths if length <= len(reply))]
        return [self._lasts[end] for end in ends if end in self._lasts]


class SharedAdjustments:
    """The arrays that all of a request's sequences start from."""

    def __init__(
        self, params: SamplingParams, end_ids: Iterable[int], bad_words: Iterable[tuple[int, ...]] = ()
    ) -> None:
        biases = dict(params.logit_bias)
        self.params = params
        self.end_ids = np.array(sorted(end_ids), np.intp)
        self.biased_tokens = np.fromiter(biases, np.intp, len(biases))
        self.biases = np.fromiter(biases.values(), np.float64, len(biases))
        self.bad_words = BadWords(bad_words)
        self.token_bitmask: Callable[[], NDArray[np.uint8]] | None = None
        if params.allowed_token_ids:
            bits = np.packbits(np.bincount(params.allowed_token_ids) > 0, bitorder="little")
            self.token_bitmask = lambda: bits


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
        self._bad_words, self._token_bitmask = shared.bad_words, shared.token_bitmask
        self._reply: list[int] = []
        self._recent: deque[int] | None = None
        if self._params.repetition_penalty != 1 and self._params.repeat_last_n >= 0:
            self._recent = deque(prompt, self._params.repeat_last_n)
            self._repeated = np.fromiter(set(self._recent), np.intp)

    def accept(self, token: int) -> None:
        """The engine advances the grammar, on another thread."""
        params = self._params
        self._reply.append(token)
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
        suppressed = self._end_ids[: None if len(self._reply) < self._params.min_tokens else 0]
        if self._params.bad_words:
            suppressed = np.concatenate([suppressed, *self._bad_words.after(self._reply)])
        return LogitsAdjustment(
            repeated_tokens=self._repeated,
            repetition_penalty=self._params.repetition_penalty,
            biased_tokens=self._biased_tokens,
            biases=self._biases.astype(np.float32),
            suppressed_tokens=suppressed,
            token_bitmask=self.grammar.bitmask if self.grammar else self._token_bitmask,
        )
