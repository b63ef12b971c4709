"""A job turns sampled tokens into a stream's replies. Sampling has one sequence, and beam search several."""

from collections.abc import Sequence
from typing import Protocol

from spurdog.core.step import SampledToken
from spurdog.engine.output.stream import Stream
from spurdog.engine.scheduler import Scheduler
from spurdog.engine.sequence import SequenceState


class Job(Protocol):
    stream: Stream
    replies: range
    """The indices of the stream's replies that it generates. They end together."""
    sequences: list[SequenceState]
    """Its sequences that are in the scheduler."""

    def update(
        self, sequence: SequenceState, sampled: Sequence[SampledToken], scheduler: Scheduler
    ) -> list[tuple[int, SampledToken]]:
        """Takes a step's answers for one of its sequences. Gives the tokens that are final, by reply."""


class Sampling:
    def __init__(self, stream: Stream, index: int, sequence: SequenceState) -> None:
        self.stream, self.replies, self.sequences = stream, range(index, index + 1), [sequence]

    def update(
        self, sequence: SequenceState, sampled: Sequence[SampledToken], scheduler: Scheduler
    ) -> list[tuple[int, SampledToken]]:
        index = self.replies.start
        if sequence.unscored:
            scores, sampled = sampled[: len(sequence.unscored)], sampled[len(sequence.unscored) :]
            sequence.add_scores(scores)
            scheduler.cache.scores.keep(sequence, len(sequence.scores) - len(scores))
        if not sampled:
            return []
        if sequence.scores:
            self.stream.reply(index).prompt_scores = sequence.scores
        last = sampled[-1]  # Any before it were draft tokens, which the sequence has already.
        sequence.tokens.append(last.token)
        if sequence.logits_processors and last.token not in self.stream.reply(index).end_ids:
            sequence.logits_processors.accept(last.token)
        return [(index, last)] if len(sampled) == 1 else [(index, each) for each in sampled]
