"""Steps that can be repeated, to time a kernel's tiles and to compare their bits."""

import numpy as np

from spurdog.core.config import EngineConfig
from spurdog.core.step import ScoringSpec, Span, StepBatch
from spurdog.runtime.recorded.executor import RecordedExecutor

DEPTH = 512
"""Tokens in each prompt."""
STATE_SLOTS = 2
_REPEATS = 4


def _prompt_pages(context: int, page_tokens: int) -> int:
    return min(DEPTH, context - 1) // page_tokens


def pages_needed(prompts: int, config: EngineConfig, context: int, page_tokens: int) -> int:
    """For that many cached prompts, but for no fewer than a full step computes."""
    each = _prompt_pages(context, page_tokens)
    return max(prompts, -(-config.tokens_per_step // (each * page_tokens))) * each + config.seqs_per_step


class TrialSteps:
    """A step of up to `max_num_seqs` rows decodes after cached prompts. A larger one computes prompts."""

    def __init__(self, executor: RecordedExecutor) -> None:
        self._executor, limits = executor, executor.capabilities
        self._limits, self._pages = limits, _prompt_pages(limits.max_context, limits.page_tokens)
        self._depth = self._pages * limits.page_tokens
        self._prompts = (limits.cache_groups[0].total_pages - limits.max_num_seqs) // self._pages
        for number in range(min(self._prompts, limits.max_num_seqs)):
            executor.logits(StepBatch([self._prompt(number, self._depth, seed=0, state=0)]))

    def bits(self, rows: int) -> bytes:
        """Other tokens go first, so that a kernel which leaves old results in place is found out."""
        chosen = dict(self._executor.tiles)
        self._executor.tiles.update(dict.fromkeys(chosen, 0))
        self._executor.logits(self._batch(rows, seed=1))
        self._executor.tiles.update(chosen)
        return self._executor.logits(self._batch(rows, seed=0)).tobytes()

    def seconds(self, rows: int) -> float:
        batch = self._batch(rows, seed=0)
        return min(self._executor.seconds(batch) for _ in range(_REPEATS))

    def _batch(self, rows: int, seed: int) -> StepBatch:
        if rows > self._limits.max_num_seqs or not self._limits.overlaps_steps:
            starts = enumerate(range(0, rows, self._depth))
            return StepBatch(
                [self._prompt(n, min(self._depth, rows - at), seed, state=1) for n, at in starts]
            )
        spans = []
        for number, token in enumerate(self._tokens(rows, seed)):
            pages = [*self._table(number % self._prompts), self._prompts * self._pages + number]
            spans.append(self._span([token], self._depth, pages, [0, 1]))
        return StepBatch(spans)

    def _prompt(self, number: int, length: int, seed: int, state: int) -> Span:
        return self._span(self._tokens(length, seed, number), 0, self._table(number), [state] * (length + 1))

    def _span(self, tokens: list[int], start: int, pages: list[int], states: list[int]) -> Span:
        return Span(tokens, start, [pages] * len(self._limits.cache_groups), [ScoringSpec(0)], states)

    def _table(self, prompt: int) -> list[int]:
        return list(range(prompt * self._pages, (prompt + 1) * self._pages))

    def _tokens(self, count: int, *seed: int) -> list[int]:
        tokens: list[int] = np.random.default_rng(seed).integers(self._limits.vocab_size, size=count).tolist()
        return tokens
