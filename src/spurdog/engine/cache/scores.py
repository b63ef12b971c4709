"""Keeps prompt logprobs beside the prefix cache, so that a prompt that is scored can reuse pages too."""

from collections import OrderedDict
from dataclasses import replace
from typing import NamedTuple

from spurdog.core.step import SampledToken
from spurdog.engine.sequence import SequenceState

MAX_LOGPROBS = 2**19
"""Each alternative counts as one. That many take about 80 MB."""
_Key = tuple[bytes, int]
"""A page's hash, and the token after it, which its last row scores."""


class _Entry(NamedTuple):
    top_logprobs: int
    scores: list[SampledToken]

    @property
    def size(self) -> int:
        return len(self.scores) * (1 + self.top_logprobs)


class ScoreCache:
    """An entry has a full page's rows, and serves any request for no more alternatives than it has."""

    def __init__(self, page_tokens: int, prefix_caching: bool) -> None:
        self._page_tokens, self._prefix_caching = page_tokens, prefix_caching
        self._entries: OrderedDict[_Key, _Entry] = OrderedDict()
        """Least recently used first."""
        self._size = 0

    def fill(self, sequence: SequenceState) -> None:
        """Gives a sequence those of its next scores that are known, so their rows needn't be computed."""
        size, top, used = self._page_tokens, sequence.prompt_top_logprobs, []
        while sequence.unscored and (index := len(sequence.scores) // size) < sequence.unscored.stop // size:
            entry = self._entries.get(key := self._key(sequence, index))
            if not entry or entry.top_logprobs < top:
                break
            scores = entry.scores[len(sequence.scores) % size :]
            if entry.top_logprobs > top:
                scores = [replace(each, top=each.top[:top]) for each in scores]
            sequence.add_scores(scores)
            used.append(key)
        # Last page first, so that it is evicted first: an entry is useless without those before it.
        for key in reversed(used):
            self._entries.move_to_end(key)

    def keep(self, sequence: SequenceState, start: int) -> None:
        """Caches the pages that its scores from row `start` on have completed."""
        size, top = self._page_tokens, sequence.prompt_top_logprobs
        for index in range(start // size, len(sequence.scores) // size) if self._prefix_caching else ():
            old = self._entries.get(key := self._key(sequence, index))
            if not old or old.top_logprobs < top:
                new = self._entries[key] = _Entry(top, sequence.scores[index * size : (index + 1) * size])
                self._size += new.size - (old.size if old else 0)
        while self._size > MAX_LOGPROBS:
            self._size -= self._entries.popitem(last=False)[1].size

    def clear(self) -> None:
        self._entries.clear()
        self._size = 0

    def _key(self, sequence: SequenceState, index: int) -> _Key:
        size = self._page_tokens
        return sequence.page_hash(index, size), sequence.tokens[(index + 1) * size]
