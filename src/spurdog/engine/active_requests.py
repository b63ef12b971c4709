"""The requests that an engine has, and the bookkeeping for them on each side of a step."""

import math
from collections import defaultdict
from collections.abc import Callable

from spurdog.core.errors import EngineError, SpurdogError
from spurdog.core.outputs import Stats
from spurdog.core.step import Capabilities, SampledToken
from spurdog.engine.counters import Counters
from spurdog.engine.grammar_masks import GrammarState, MaskWorkers
from spurdog.engine.images import ImageQueue
from spurdog.engine.inbox import Inbox
from spurdog.engine.jobs import Job
from spurdog.engine.output.stream import Stream
from spurdog.engine.output.waiters import Waiter
from spurdog.engine.request import RequestState
from spurdog.engine.running_step import Answers, RunningStep
from spurdog.engine.scheduled_step import ScheduledStep
from spurdog.engine.scheduler import Scheduler
from spurdog.engine.sequence import SequenceState
from spurdog.engine.speculative.speculator import Speculator

_NOT_FINITE = "The model's logits are not finite. Its weights may be damaged."


class ActiveRequests:
    """The engine's lock guards it."""

    def __init__(
        self,
        limits: Capabilities,
        scheduler: Scheduler,
        inbox: Inbox,
        speculator: Speculator | None,
        images: ImageQueue | None,
        wake: Callable[[object], None],
    ) -> None:
        self.scheduler, self.counters = scheduler, Counters()
        self._limits, self._inbox, self._speculator, self._images = limits, inbox, speculator, images
        self._masks, self._wake = MaskWorkers(limits.overlaps_steps), wake
        self._live: dict[Stream, RequestState] = {}
        self._held_up: dict[RequestState, None] = {}
        """The requests that wait for a grammar's mask or for their reader."""
        self._unbuilt_jobs = 0

    @property
    def streams(self) -> list[Stream]:
        """Of all but those that the inbox holds back."""
        return [*self._inbox.arriving, *self._live]

    @property
    def any_wait_for_news(self) -> bool:
        """If so, the engine may be idle though it has requests. It needs no lock."""
        return bool(self._held_up or self._inbox.held)

    @property
    def num_waiting(self) -> int:
        preempted = sum(not each.page_tables for request in self._held_up for each in request.blocked)
        encoding = self._images.waiting if self._images else ()
        restoring = offloader.restoring if (offloader := self.scheduler.offloader) else ()
        return self._unbuilt_jobs + len(self.scheduler.waiting) + preempted + len(encoding) + len(restoring)

    def stats(self) -> Stats:
        counters, speculator, pool = self.counters, self._speculator, self.scheduler.cache.groups[0].pool
        return Stats(
            running=len(self.scheduler.running),
            waiting=self.num_waiting,
            kv_pages_used=pool.used,
            kv_pages_total=pool.total,
            steps=counters.steps,
            prompt_tokens=counters.prompt_tokens,
            cached_tokens=counters.cached_tokens,
            generated_tokens=counters.generated_tokens,
            preemptions=self.scheduler.preemptions,
            drops=counters.drops,
            drafted_tokens=speculator.drafted if speculator else 0,
            accepted_drafts=speculator.accepted if speculator else 0,
            queue_time=counters.queue_time.histogram(),
            time_to_first_token=counters.first_token.histogram(),
            token_gaps=counters.token_gaps.histogram(),
        )

    def add(self, request: RequestState) -> None:
        self._inbox.add(request)
        self._unbuilt_jobs += request.jobs_left

    def before_step(self) -> None:
        self._take_inbox()
        self._unblock()

    def start_step(self, step: ScheduledStep) -> None:
        for sequence, cached in step.started:
            stream = sequence.job.stream
            self._live[stream].start(sequence, cached, self._masks, bool(self._speculator))
            self.counters.add_prompt(stream, len(sequence.tokens), cached)

    def advance_early(self, running: RunningStep) -> None:
        """Acts as if the step had run. Whatever reads or reuses its pages comes after it on the device."""
        running.placeholders = {}
        for sequence, count in running.step.num_tokens.items():
            if not self._counts(sequence):
                continue
            self.scheduler.advance(sequence, count, ())
            if (number := running.outputs.get(sequence)) is not None:
                running.placeholders[sequence] = number
                sequence.tokens.append(-1 - number)
                if len(sequence.tokens) >= sequence.max_length:
                    self._live[sequence.job.stream].release(sequence, self.scheduler)

    def finish_step(
        self, running: RunningStep, result: Answers, seconds: float, to_wake: list[Waiter]
    ) -> None:
        self.counters.steps += 1
        if running.placeholders is None:
            answers = self._advance(running.step, result)
        else:
            answers = {}
            for sequence in running.placeholders:
                answers[sequence] = result[sequence]
                sequence.tokens.pop()
        self._publish(answers, to_wake)
        self._prepare_next_step(answers, seconds)

    def retire(self, stream: Stream) -> None:
        if request := self._live.pop(stream, None):
            self.counters.drops += not stream.ended
            self._unbuilt_jobs -= request.jobs_left
            self._held_up.pop(request, None)
            request.cancel_masks()
            for job in list(request.jobs):
                request.end(job, self.scheduler)
            if self._images and self._images.waiting:
                self._images.drop_unwanted()

    def fail_all(self, error: SpurdogError) -> None:
        # The step in progress may be using any of this state, so the scheduler is replaced, not unwound.
        requests = [*self._inbox.take_all(), *self._live.values()]
        preemptions = self.scheduler.preemptions
        self.scheduler = Scheduler(self._limits)
        self.scheduler.preemptions = preemptions
        self._live, self._held_up, self._unbuilt_jobs, self._images = {}, {}, 0, None
        for request in requests:
            request.cancel_masks()
            request.stream.fail(error)

    def close(self) -> None:
        self._masks.close()

    def _take_inbox(self) -> None:
        for stream, request in self._inbox.take():
            if request:
                self._live[stream] = request
                self._feed(request)
            if stream.dropped or stream.ended:
                self.retire(stream)

    def _feed(self, request: RequestState) -> None:
        self._unbuilt_jobs -= request.jobs_left
        request.feed(self.scheduler, self._limits.max_num_seqs)
        self._unbuilt_jobs += request.jobs_left

    def _unblock(self) -> None:
        for request in list(self._held_up):
            if error := request.unblock(self.scheduler):
                request.stream.fail(error)
                self.retire(request.stream)
                continue
            if not request.stream.is_backlogged:
                self._feed(request)
                if not request.blocked:
                    del self._held_up[request]

    def _counts(self, sequence: SequenceState) -> bool:
        """Whether its span is kept. It may have ended in the step before, or lacked its grammar's mask."""
        if not sequence.page_tables:
            return False
        if sequence.logits_processors and (grammar := sequence.grammar) and grammar.missed:
            grammar.missed = False
            self._block(sequence)
            return False
        return True

    def _advance(self, step: ScheduledStep, result: Answers) -> Answers:
        """Gives each span's answers, less those that followed a rejected draft token or lacked a mask."""
        answers: Answers = {}
        total = 0
        for sequence, count in step.num_tokens.items():
            if not self._counts(sequence):
                continue
            sampled, drafts, accepted = result[sequence], step.drafts.get(sequence, ()), 0
            while accepted < len(drafts) and sampled[accepted].token == drafts[accepted]:
                accepted += 1
            answers[sequence] = sampled[: accepted + 1] if drafts else sampled
            total += accepted
            self.scheduler.advance(sequence, count, drafts[:accepted])
        if self._speculator:
            self._speculator.record_accepted(total)
        return answers

    def _publish(self, answers: Answers, to_wake: list[Waiter]) -> None:
        new_tokens: dict[Stream, list[tuple[int, SampledToken]]] = defaultdict(list)
        for sequence, sampled in answers.items():
            job: Job = sequence.job
            for each in sampled:
                if math.isnan(each.logprob):
                    job.stream.fail(EngineError(_NOT_FINITE))
                    break
            else:
                if sampled and (tokens := job.update(sequence, sampled, self.scheduler)):
                    new_tokens[job.stream] += tokens
        for stream, tokens in new_tokens.items():
            self.counters.publish(stream, tokens, to_wake)

    def _prepare_next_step(self, answers: Answers, step_seconds: float) -> None:
        """Ends what has finished, starts the next masks, and blocks what must wait."""
        by_stream: dict[Stream, list[SequenceState]] = defaultdict(list)
        for sequence in answers:
            by_stream[sequence.job.stream].append(sequence)
        for stream, sequences in by_stream.items():
            if stream.dropped or stream.ended:
                self.retire(stream)
                continue
            request, need_masks = self._live[stream], dict[SequenceState, tuple[GrammarState, int]]()
            for sequence in sequences:
                if stream.reply(sequence.job.replies.start).finish_reason:
                    request.end(sequence.job, self.scheduler)
                elif (grammar := sequence.grammar) and grammar.length < sequence.num_generated:
                    need_masks[sequence] = grammar, sequence.tokens[-1]
            if need_masks and not self._masks.compute(list(need_masks.values()), step_seconds):
                for sequence in need_masks:
                    self._block(sequence)
            if stream.is_backlogged:
                self._held_up[request] = None
                for job in request.jobs:
                    self._block(job.sequences[0])
            elif request.jobs_left:
                self._feed(request)

    def _block(self, sequence: SequenceState) -> None:
        request = self._live[sequence.job.stream]
        self._held_up[request] = None
        request.block(sequence, self.scheduler)
        if sequence.grammar:
            sequence.grammar.mask.add_done_callback(self._wake)
