"""One step as the scheduler fills it: how many tokens each sequence gets, and what is left of the budget."""

import math
from bisect import bisect_right

from spurdog.core.cost import StepCost
from spurdog.core.step import Capabilities, PageCopy, Span, StepBatch
from spurdog.engine.sequence import SequenceState

MIN_CHUNK_TOKENS = 16
"""Every chunk reads its sequence's whole cache, so smaller ones would spend their time on that."""


class ScheduledStep:
    def __init__(self, limits: Capabilities, cost: StepCost) -> None:
        self.cost = cost
        self.num_tokens: dict[SequenceState, int] = {}
        self.drafts: dict[SequenceState, list[int]] = {}
        """Draft tokens, which follow the one token of a sequence that is decoding."""
        self.started: list[tuple[SequenceState, int]] = []
        """Those that run for the first time, each with its cached tokens."""
        self.copies: list[PageCopy] = []
        self.seconds = 0.0
        """The estimated time of the spans so far."""
        self.seconds_left = cost.budget
        self._limits = limits
        self._tokens_left = limits.max_num_batched_tokens
        self._outputs_left = limits.max_outputs

    def batch(self) -> StepBatch:
        """Its spans are in the order of `num_tokens`."""
        spans = []
        for sequence, count in self.num_tokens.items():
            start = sequence.num_computed
            end = start + count
            # Python reuses tuples, whereas new lists would bring on its garbage collector.
            tokens, requests = tuple(sequence.tokens[start:end]), sequence.requests(end)
            if drafts := self.drafts.get(sequence):
                tokens += tuple(drafts)
                requests += tuple(map(sequence.sampling_spec, range(end + 1, end + 1 + len(drafts))))
            rows = sequence.state.rows
            states = [sequence.state.current, *rows] if rows else ()
            adapter, images = sequence.prompt.adapter_start, sequence.prompt.images
            spans.append(Span(tokens, start, sequence.page_tables, requests, states, adapter, images))
        return StepBatch(spans, self.copies)

    def add_all_decodes(self, sequences: list[SequenceState]) -> bool:
        """Adds each one's pending token, if they all fit."""
        count, seconds = len(sequences), self.cost.of_decodes([each.num_computed for each in sequences])
        room = min(self._tokens_left, self._outputs_left, self._limits.max_num_seqs - len(self.num_tokens))
        if count > room or seconds > self.seconds_left:
            return False
        self.num_tokens.update(dict.fromkeys(sequences, 1))
        self._spend(count, count, seconds)
        return True

    def add_decode(self, sequence: SequenceState, required: bool) -> bool:
        """Adds a sequence's one pending token if it fits. If it is `required`, it may overrun the time."""
        seconds = self.cost.of(sequence.num_computed, 1, 1)
        has_room = (
            self._tokens_left and self._outputs_left and len(self.num_tokens) < self._limits.max_num_seqs
        )
        if not has_room or (seconds > self.seconds_left and not required):
            return False
        self.num_tokens[sequence] = 1
        self._spend(1, 1, seconds)
        return True

    def chunk_size(self, sequence: SequenceState, start: int, share: float, required: bool) -> int:
        """How many of a prompt's tokens from `start` the step could have, with `share` of what is left.

        A `required` prompt gets the smallest chunk even if there is no time for it.
        """
        limits, scheduled = self._limits, self.num_tokens.get(sequence, 0)
        if not scheduled and len(self.num_tokens) == limits.max_num_seqs:
            return 0
        pending, without_outputs = len(sequence.tokens) - start, sequence.first_output - start
        unit = pending if limits.whole_prompts else limits.span_alignment

        def seconds(count: int) -> float:
            return self._seconds(start, count, without_outputs)

        tokens = min(self._tokens_left, max(unit, math.ceil(self._tokens_left * share)))
        most = min(pending, scheduled + tokens, max(scheduled, without_outputs) + self._outputs_left)
        most = most if most == pending else most - most % unit
        allowed = seconds(scheduled) + self.seconds_left * share
        if seconds(most) > allowed:
            fitting = unit * bisect_right(range(unit, most, unit), allowed, key=seconds)
        else:
            fitting = most
        smallest = min(pending, MIN_CHUNK_TOKENS + -MIN_CHUNK_TOKENS % unit)
        if fitting < smallest:
            fitting = min(smallest, most) if required else 0
        if limits.whole_images and (image := sequence.image_around(start + fitting)):
            # However long the image takes, the prompt must get past it.
            is_next = required and image.start - start < smallest
            fits = image.end - start <= scheduled + self._tokens_left
            fitting = (image.end if is_next and fits else image.start) - start
        return max(fitting, scheduled)

    def set_chunk(self, sequence: SequenceState, count: int) -> None:
        """Adds a chunk of a prompt, or lengthens the one that it has."""
        start, before = sequence.num_computed, self.num_tokens.get(sequence, 0)
        if count > before:
            without_outputs = sequence.first_output - start
            outputs = max(count, without_outputs) - max(before, without_outputs)
            old, new = (self._seconds(start, each, without_outputs) for each in (before, count))
            self.num_tokens[sequence] = count
            self._spend(count - before, outputs, new - old)

    def add_drafts(self, sequence: SequenceState, tokens: list[int]) -> int:
        """Returns how many fitted."""
        each = self.cost.of_draft_token(sequence.num_computed + len(tokens))
        in_time = max(0, int(self.seconds_left / each)) if each else len(tokens)
        if count := min(len(tokens), self._tokens_left, self._outputs_left, in_time):
            self.drafts[sequence] = tokens[:count]
            self._spend(count, count, count * each)
        return count

    def _seconds(self, start: int, count: int, without_outputs: int) -> float:
        return self.cost.of(start, count, max(0, count - without_outputs)) if count else 0.0

    def _spend(self, tokens: int, outputs: int, seconds: float) -> None:
        self._tokens_left -= tokens
        self._outputs_left -= outputs
        self.seconds_left -= seconds
        self.seconds += seconds
