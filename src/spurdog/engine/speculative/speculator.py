"""Speculative decoding: adds draft tokens to a step that has time to verify them. It changes no output.

A sampled token depends only on its row's logits and its position. So a draft token is accepted exactly when
the model samples it too, and no rejection sampling is needed.
"""

from collections.abc import Iterator
from itertools import islice

from spurdog.core.cost import StepCost
from spurdog.core.step import Executor
from spurdog.engine.scheduled_step import ScheduledStep
from spurdog.engine.scheduler import Scheduler
from spurdog.engine.sequence import SequenceState
from spurdog.engine.speculative.draft_model import DraftModel

MAX_DRAFT_TOKENS = 15
MAX_STREAMS = 8
"""With more, a step is bound by arithmetic, and a draft token costs as much as it saves."""
_MARGIN = 1.3
_MAX_LOSS = 0.02
_FIRST_CREDIT, _MAX_CREDIT = 2, 40  # In steps of one token.
_LIKELY = 0.6


class Speculator:
    """Drafts are paid for from a credit of seconds: what accepted ones saved, and 2% of every step."""

    def __init__(self, cost: StepCost, draft: Executor | None = None) -> None:
        self.drafted = self.accepted = 0
        self._model = DraftModel(draft) if draft else None
        # A draft model must catch up on a prompt before it can propose anything.
        self._credit = cost.of_step(0, 1, 1) * (_MAX_CREDIT / 4 if draft else _FIRST_CREDIT)
        self._token_seconds = 0.0

    @property
    def executor(self) -> Executor | None:
        """The draft model's."""
        return self._model.executor if self._model else None

    def reserve(self, step: ScheduledStep, scheduler: Scheduler) -> dict[SequenceState, int]:
        """How many draft tokens each sequence has slots for. It is empty if the engine is busy."""
        seconds = step.cost.per_step + step.seconds
        self._credit = min(self._credit + _MAX_LOSS * seconds, _MAX_CREDIT * step.cost.of_step(0, 1, 1))
        self._token_seconds = seconds / len(step.num_tokens)
        busy = scheduler.waiting or len(step.num_tokens) > MAX_STREAMS or self._credit <= 0
        if busy or any(sequence.num_pending > 1 for sequence in step.num_tokens):
            return {}
        return {
            each: scheduler.reserve_draft_slots(each, MAX_DRAFT_TOKENS)
            for each in step.num_tokens
            if each.proposer
        }

    def propose(self, step: ScheduledStep, slots: dict[SequenceState, int]) -> None:
        """It may run the draft model, so it is called without the engine's lock."""
        before = step.seconds
        for sequence, count in slots.items():
            if not (count and sequence.proposer):
                continue
            row = step.cost.of_draft_token(sequence.num_computed)
            draft, first = self._worthwhile(islice(sequence.proposer.proposals(), count), row, 0)
            if self._model and first < _LIKELY:
                spent, effort = self._model.spent, self._model.token_seconds
                if self._token_seconds * _LIKELY > _MARGIN * (row + effort):
                    proposals = islice(self._model.proposals(sequence, self._credit), count)
                    draft = self._worthwhile(proposals, row, effort)[0] or draft
                self._credit -= self._model.spent - spent
            self.drafted += step.add_drafts(sequence, draft)
        self._credit -= step.seconds - before

    def record_accepted(self, count: int) -> None:
        self.accepted += count
        self._credit += count * self._token_seconds

    def close(self) -> None:
        if self._model:
            self._model.executor.close()

    def _worthwhile(
        self, proposals: Iterator[tuple[int, float]], row: float, effort: float
    ) -> tuple[list[int], float]:
        """The draft tokens that should save more time than their rows cost, and the first one's probability.

        `row` is the seconds to verify one, and `effort` the seconds to propose one.
        """
        draft, first, probability = list[int](), 0.0, 1.0
        for token, conditional in proposals:
            probability *= conditional
            if probability * self._token_seconds < _MARGIN * row:
                break
            draft.append(token)
            first = first or probability
            if effort and probability * _LIKELY * self._token_seconds < row + effort:
                break  # Another is too unlikely to be worth proposing.
        return draft, first
