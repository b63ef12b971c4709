"""How long a step takes, as a sum over its parts. The scheduler sizes steps by it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class AttentionCost(NamedTuple):
    """The seconds that one cache group's layers take."""

    per_pair: float
    """For each query-key pair."""
    per_key: float
    """For reading each cached position that a span can see, however many tokens the span has."""
    sliding_window: int | None = None

    def pairs(self, start: int, count: int) -> float:
        window = self.sliding_window
        # The queries that see every earlier position come first. Each of the rest sees one window.
        unclipped = count if window is None else min(count, max(0, window - start))
        return unclipped * (start + (unclipped + 1) / 2) + (count - unclipped) * (window or 0)

    def keys(self, start: int) -> int:
        return start if self.sliding_window is None else min(start, self.sliding_window - 1)

    def total_keys(self, starts: Sequence[int]) -> int:
        """Of spans of one token. Each has one more pair than it has keys."""
        return sum(starts if self.sliding_window is None else map(self.keys, starts))


@dataclass(frozen=True, slots=True)
class StepCost:
    """All in seconds."""

    per_token: float
    per_output: float
    """For each row that asks for a sampled token or a logprob."""
    attention: tuple[AttentionCost, ...] = ()
    per_step: float = 0.0
    """For reading the weights, which every step does once. Matmuls overlap it, so sums are upper bounds."""
    budget: float = 1.0
    """What a step's spans should add up to at most."""
    per_draft_token: float = 0.0
    """For the experts that a draft token reads, and the recurrent state that it writes."""

    def of(self, start: int, count: int, outputs: int) -> float:
        """A span of `count` tokens from position `start`."""
        seconds = count * self.per_token + outputs * self.per_output
        for group in self.attention:
            seconds += group.per_pair * group.pairs(start, count) + group.per_key * group.keys(start)
        return seconds

    def of_decodes(self, starts: Sequence[int]) -> float:
        """The sum over spans of one token with one output."""
        seconds = len(starts) * (self.per_token + self.per_output)
        for group in self.attention:
            keys = group.total_keys(starts)
            seconds += group.per_pair * (keys + len(starts)) + group.per_key * keys
        return seconds

    def of_step(self, start: int, count: int, outputs: int) -> float:
        """A whole step with only that span."""
        return self.per_step + self.of(start, count, outputs)

    def of_draft_token(self, position: int) -> float:
        """One more row, with an output, in a span that already reads the cache."""
        return self.of(position, 2, 2) - self.of(position, 1, 1) + self.per_draft_token
