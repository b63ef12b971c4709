"""Continuous batching with chunked prefill. The scheduler knows no threads, clocks or devices.

There are no phases: each step spends one budget on the tokens that sequences have not yet computed.
Decoding sequences go first. Of what is left for prompts, the oldest gets half, and the rest goes to the
shortest first. When pages run out, a newer sequence is preempted. So the oldest always progresses, and
nothing can livelock.
"""

import itertools
from bisect import insort
from collections import Counter
from collections.abc import Sequence
from operator import attrgetter

from spurdog.core.cost import StepCost
from spurdog.core.step import Capabilities, PageStore
from spurdog.engine.cache.manager import KvCacheManager, PageTables
from spurdog.engine.cache.offloading import Offloader
from spurdog.engine.scheduled_step import ScheduledStep
from spurdog.engine.sequence import SequenceState
from spurdog.engine.waiting import WaitingQueue

_PREFILL_SHARE = 0.5
"""Of the budget, what prompts get even if decoding has spent it all."""
_OLDEST_SHARE = 0.5
"""Of the prompts' budget, what the oldest gets however many shorter ones there are."""
_REQUEST_SHARE, _MIN_REQUEST_SEQUENCES = 0.25, 4
"""Of the running sequences, what one request keeps when another has none. The rest give way."""
_STALLED_STEPS = 4
"""A sequence that has been blocked for this long is the first to give up its pages."""


class Scheduler:
    def __init__(
        self,
        limits: Capabilities,
        prefix_caching: bool = True,
        max_idle_tokens: int | None = None,
        store: PageStore | None = None,
    ) -> None:
        self.cache = KvCacheManager(limits, prefix_caching, max_idle_tokens)
        self.offloader = Offloader(self.cache, store, limits.page_tokens) if store else None
        self.running: list[SequenceState] = []
        """Those that hold pages, oldest first."""
        self.waiting = WaitingQueue()
        self.preemptions = 0
        self.needing_images: list[SequenceState] = []
        """Those that it has blocked for their `missing_images`. The engine takes them from here."""
        self._limits = limits
        self._max_running = min(limits.max_num_seqs, limits.max_outputs, limits.max_num_batched_tokens)
        self._serial = itertools.count()
        self._next_decode = 0
        self._steps = 0
        self._blocked: dict[SequenceState, int] = {}
        """The blocked sequences that hold pages, each with the step at which it stopped, earliest first."""

    def add(self, sequence: SequenceState) -> None:
        """The sequence must fit the pool alone, at its longest."""
        sequence.arrival = next(self._serial), 0
        self._enqueue(sequence)

    def remove(self, sequence: SequenceState) -> None:
        sequence.missing_images = []
        if self.offloader:
            self.offloader.restoring.pop(sequence, None)
            self.offloader.save(sequence)
        if sequence.page_tables:
            self._blocked.pop(sequence, None)
            self.running.remove(sequence)
            self.cache.release(sequence)
        else:
            self.waiting.discard(sequence)

    def fork(self, parent: SequenceState) -> SequenceState:
        """A copy of a paused sequence. They share every page, until one writes to the last."""
        fork = parent.copy()
        fork.arrival = parent.arrival[0], next(self._serial)
        if fork.page_tables:
            self.cache.fork(fork)
            insort(self.running, fork, key=attrgetter("arrival"))
        return fork

    def block(self, sequence: SequenceState) -> None:
        """Leaves a sequence out until `resume`. Others may take its slot at once, and soon its pages too."""
        sequence.paused = True
        if sequence.page_tables:
            self._blocked[sequence] = self._steps
        else:
            self.waiting.discard(sequence)

    def resume(self, sequence: SequenceState) -> None:
        sequence.paused = False
        self._blocked.pop(sequence, None)
        if not sequence.page_tables:
            self._enqueue(sequence)

    def schedule(self, cost: StepCost) -> ScheduledStep:
        """The step is empty only if every sequence is blocked, or one has just been for its inputs."""
        step = ScheduledStep(self._limits, cost)
        self._steps += 1
        for sequence in list(self.running):
            while sequence.page_tables and not (sequence.paused or self._prepare_next_slots(sequence, step)):
                self._preempt(self._stalled() or (self._excess() or self.running)[-1])
        newcomer = None
        if self.waiting:
            self._make_room_if_oldest(self.waiting.oldest())
            newcomer = self._make_room_for_newcomer()
        active = [sequence for sequence in self.running if not sequence.paused]
        prompts, decoding = list[SequenceState](), list[SequenceState]()
        for sequence in active:
            if pending := sequence.num_pending:
                (prompts if pending > 1 else decoding).append(sequence)
        if prompts and prompts[0] is active[0]:  # Or newer beams could take every row of the step.
            self._add_chunk(prompts[0], step, 0, required=True)
        # Rows of one adapter go side by side, so that a worker reads its weights once.
        decoding.sort(key=attrgetter("prompt.adapter_start"))
        self._schedule_decodes(step, decoding)
        if newcomer:
            self._admit(newcomer, step, 1 - _OLDEST_SHARE, required=True)
        if prompts or self.waiting:
            self._schedule_prompts(step, prompts)
        return step

    def reserve_draft_slots(self, sequence: SequenceState, count: int) -> int:
        """Finds slots after a sequence's tokens, if there are pages to spare. Returns how many."""
        length = len(sequence.tokens)
        if self.cache.states:
            count = min(count, self.cache.states.draft_slots(len(self.running)))
        end = min(length + count, sequence.max_length - 1)
        return max(0, self.cache.allocate_slots(sequence, end, spare=len(self.running)) - length)

    def plan_states(self, step: ScheduledStep) -> None:
        """For a model with recurrent layers. It follows any draft tokens, and precedes `step.batch`."""
        if self.cache.states:
            self.cache.states.plan(step.num_tokens, step.drafts)

    def advance(self, sequence: SequenceState, count: int, accepted: Sequence[int]) -> None:
        """Marks `count` tokens as computed, appends the accepted draft tokens, and updates the cache."""
        start = sequence.num_computed
        sequence.num_computed += count + len(accepted)
        sequence.tokens += accepted
        self.cache.advance(sequence, start)

    def check(self) -> None:
        self.cache.check(self.running)

    def _prepare_next_slots(self, sequence: SequenceState, step: ScheduledStep) -> bool:
        """Says whether there is room for the least that the sequence can compute."""
        if not self.cache.prepare_next_slot(sequence, step.copies):
            return False
        image = sequence.image_around(sequence.num_computed + 1) if self._limits.whole_images else None
        return not image or self.cache.allocate_slots(sequence, image.end) == image.end

    def _enqueue(self, sequence: SequenceState) -> None:
        cached = len(self.cache.find_prefix(sequence)[0]) * self._limits.page_tokens
        self.waiting.add(sequence, len(sequence.tokens) - cached)

    def _preempt(self, victim: SequenceState) -> None:
        # Its full pages stay in the prefix cache, so often little of it is computed again.
        self.remove(victim)
        if not victim.paused:
            self._enqueue(victim)
        self.preemptions += 1

    def _stalled(self) -> SequenceState | None:
        sequence, since = next(iter(self._blocked.items()), (None, self._steps))
        return sequence if self._steps - since >= _STALLED_STEPS else None

    def _excess(self) -> list[SequenceState]:
        """What the request with the most running sequences has beyond its share, oldest first."""
        share = max(_MIN_REQUEST_SEQUENCES, int(_REQUEST_SHARE * len(self.running)))
        active = [each for each in self.running if each.request and not each.paused]
        [(largest, _)] = Counter(each.request for each in active).most_common(1) or [(None, 0)]
        return [each for each in active if each.request is largest][share:]

    def _has_slot(self) -> bool:
        return len(self.running) - len(self._blocked) < self._max_running

    def _fits(self, sequence: SequenceState, spare: int = 0, without: Sequence[SequenceState] = ()) -> bool:
        return self.cache.can_admit(sequence, self.cache.find_prefix(sequence), self.running, spare, without)

    def _older_than(self, sequence: SequenceState) -> list[SequenceState]:
        """The running sequences that it has to wait for. A paused beam is itself waiting for another."""
        return [other for other in self.running if other.arrival < sequence.arrival and not other.paused]

    def _make_room_if_oldest(self, sequence: SequenceState) -> None:
        """Sequences that overtook a waiting one give way once nothing older is left."""
        if self._older_than(sequence):
            return
        while self.running and not (self._has_slot() and self._fits(sequence)):
            self._preempt(self._stalled() or self.running[-1])

    def _make_room_for_newcomer(self) -> SequenceState | None:
        """A request with many sequences gives way to one that has none running. Returns that one's first."""
        if not (excess := self._excess()):
            return None
        served, spare = {each.request for each in self.running}, len(self.running)
        newcomer = next((each for each in self.waiting if each.request not in served), None)
        if not (newcomer and self._fits(newcomer, spare, without=excess)):
            return None
        while excess and not (self._has_slot() and self._fits(newcomer, spare)):
            self._preempt(excess.pop())
        return newcomer

    def _schedule_decodes(self, step: ScheduledStep, decoding: list[SequenceState]) -> None:
        if step.add_all_decodes(decoding):
            return
        for offset in range(len(decoding)):
            index = (self._next_decode + offset) % len(decoding)
            if not step.add_decode(decoding[index], required=not offset):
                self._next_decode = index  # Deep contexts have outgrown the budget, so they take turns.
                return

    def _schedule_prompts(self, step: ScheduledStep, prompts: list[SequenceState]) -> None:
        step.seconds_left = max(step.seconds_left, _PREFILL_SHARE * step.cost.budget)
        for_others = (1 - _OLDEST_SHARE) * step.seconds_left
        oldest, admitting = self._schedule_oldest_prompt(step, prompts)
        # Deep in a prompt, even the smallest chunk overruns its share. The shorter ones don't pay for that.
        overrun = max(0.0, for_others - step.seconds_left)
        step.seconds_left += overrun

        prompts.sort(key=attrgetter("num_pending"))
        is_first = True
        while prompts or (admitting and self.waiting):
            length, sequence = self.waiting.shortest() if admitting and self.waiting else (0, None)
            if sequence and not (prompts and prompts[0].num_pending <= length):
                if not self._admit(sequence, step, 1, required=is_first):
                    admitting = False
                    continue
            else:
                sequence = prompts.pop(0)
                step.seconds_left -= overrun * (sequence is oldest)
                self._add_chunk(sequence, step, 1, required=is_first)
            is_first = False
            admitting &= step.num_tokens.get(sequence) == sequence.num_pending

    def _schedule_oldest_prompt(
        self, step: ScheduledStep, prompts: list[SequenceState]
    ) -> tuple[SequenceState | None, bool]:
        """Returns the prompt that got the oldest's share, and whether others may be admitted.

        If it admits one, it adds that to `prompts`.
        """
        admitting = True
        if self.waiting and not (prompts and prompts[0].arrival < self.waiting.oldest().arrival):
            first = self.waiting.oldest()
            if self._admit(first, step, _OLDEST_SHARE, required=True):
                prompts.append(first)
                return first, True
            # Others may overtake it only while it must wait for older sequences in any case.
            admitting = not self.cache.could_fit_beside(first, self._older_than(first))
        if prompts:
            self._add_chunk(prompts[0], step, _OLDEST_SHARE, required=True)
        return prompts[0] if prompts else None, admitting

    def _admit(self, sequence: SequenceState, step: ScheduledStep, share: float, required: bool) -> bool:
        if not self._has_slot():
            return False
        self.cache.scores.fill(sequence)
        prefix = self.cache.find_prefix(sequence)
        cached = len(prefix[0]) * self._limits.page_tokens
        if self._waits_for_stored_pages(sequence, prefix):
            return False
        # The vision tower runs only for the images that the prefix cache doesn't cover.
        needed = dict.fromkeys(run.image for run in sequence.prompt.images if run.end > cached)
        if missing := [image for image in needed if image.embeddings is None]:
            sequence.missing_images = missing
            self.block(sequence)
            self.needing_images.append(sequence)
            return False
        # One that overtakes leaves a page for each running sequence, or it would soon be preempted.
        spare = 0 if sequence is self.waiting.oldest() else len(self.running)
        has_time = step.chunk_size(sequence, cached, share, required)
        if not has_time or self._is_being_computed(sequence, self.cache.shared_pages(sequence, prefix)):
            return False
        while not self.cache.can_admit(sequence, prefix, self.running, spare):
            if not (stalled := self._stalled()):
                return False
            self._preempt(stalled)
        if self.offloader:
            self.offloader.restoring.pop(sequence, None)  # Its reader may have resumed it early.
        self.waiting.discard(sequence)
        insort(self.running, sequence, key=attrgetter("arrival"))
        self.cache.admit(sequence, prefix)
        if not sequence.started:
            sequence.start()
            step.started.append((sequence, cached))
        self._add_chunk(sequence, step, share, required)
        return True

    def _waits_for_stored_pages(self, sequence: SequenceState, prefix: PageTables) -> bool:
        """They are fetched once, and only when they fit, or a long queue would evict them again."""
        if not self.offloader or sequence.asked_store:
            return False
        sequence.asked_store = self.cache.can_admit(sequence, prefix, self.running)
        if is_waiting := sequence.asked_store and self.offloader.restore(sequence):
            self.block(sequence)
        return is_waiting

    def _is_being_computed(self, sequence: SequenceState, index: int) -> bool:
        """Whether an older prompt has yet to compute an equal page, which this one could then share."""
        size = self._limits.page_tokens
        end = (index + 1) * size
        return (
            self.cache.prefix_caching
            and end < len(sequence.tokens)
            and any(
                other.num_computed < end <= len(other.tokens)
                and (end <= sequence.first_output or other.will_score_for(sequence, end))
                and other.tokens[end - 1] >= 0
                and other.page_hash(index, size) == sequence.page_hash(index, size)
                for other in self._older_than(sequence)
            )
        )

    def _add_chunk(self, sequence: SequenceState, step: ScheduledStep, share: float, required: bool) -> None:
        start = sequence.num_computed
        count = step.chunk_size(sequence, start, share, required)
        end = self.cache.allocate_slots(sequence, start + count)
        if self._limits.whole_images and (image := sequence.image_around(end)):
            end = image.start
        step.set_chunk(sequence, end - start)
