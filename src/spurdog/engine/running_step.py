"""A step that has been submitted, and what lets the next one be scheduled before its tokens are known."""

import time
from collections.abc import Sequence
from typing import cast

from spurdog.core.step import Executor, OverlappedStep, SampledToken
from spurdog.engine.scheduled_step import ScheduledStep
from spurdog.engine.sequence import SequenceState

Answers = dict[SequenceState, Sequence[SampledToken]]


class RunningStep:
    def __init__(self, step: ScheduledStep, executor: Executor) -> None:
        self.step, self.started = step, time.perf_counter()
        self.placeholders: dict[SequenceState, int] | None = None
        """If its sequences have advanced early: those that end in a placeholder, with their outputs."""
        self.outputs: dict[SequenceState, int] = {}
        """The number of each sequence's last output."""
        batch, count = step.batch(), 0
        for sequence, span in zip(step.num_tokens, batch.spans, strict=True):
            if span.requests:
                count += len(span.requests)
                self.outputs[sequence] = count - 1
        self._pending = executor.submit(batch)

    @property
    def can_overlap(self) -> bool:
        """Beams and prompt logprobs change their sequences in ways that a placeholder can't stand for."""
        return all(sequence.request and not sequence.unscored for sequence in self.outputs)

    def sample(self) -> None:
        """For an executor that overlaps steps. By now the logits processors have seen the last tokens."""
        adjustments = {
            number: sequence.logits_processors.adjustment()
            for sequence, number in self.outputs.items()
            if sequence.logits_processors and sequence.page_tables and self._samples(sequence)
        }
        cast(OverlappedStep, self._pending).sample(adjustments)

    def result(self) -> Answers:
        return dict(zip(self.step.num_tokens, self._pending.result(), strict=True))

    def _samples(self, sequence: SequenceState) -> bool:
        return self.step.num_tokens[sequence] == sequence.num_pending
