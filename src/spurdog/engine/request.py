"""The engine's side of one request. It builds each part only when that is needed.

So a queued request holds little more than its prompts, however many choices it asks for.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from spurdog.core.errors import EngineError, SpurdogError
from spurdog.core.fingerprint import Fingerprint, page_key, with_adapter
from spurdog.core.images import ImageTokens
from spurdog.core.lora import Adapter
from spurdog.core.options import SamplingParams
from spurdog.core.text import OutputFormat, Tokenizer
from spurdog.engine.beams import BeamSearch
from spurdog.engine.grammar_masks import Grammar, GrammarState, MaskWorkers
from spurdog.engine.jobs import Job, Sampling
from spurdog.engine.logits_processors import LogitsProcessors, SharedAdjustments, adjusts_logits
from spurdog.engine.output.reply import Reply
from spurdog.engine.output.stream import Stream
from spurdog.engine.scheduler import Scheduler
from spurdog.engine.sequence import SequenceState, SharedPrompt
from spurdog.engine.speculative.ngram import NgramProposer

_MAX_SPECULATING_REPLIES = 16  # A larger request keeps the engine too busy for draft tokens.
_NO_TOKENS = np.empty(0, np.intp)


@dataclass(frozen=True, slots=True)
class CheckedRequest:
    prompts: list[list[int]]
    max_tokens: list[int]
    """For each prompt's replies, as are the seeds."""
    seeds: list[int]
    params: SamplingParams
    output_format: OutputFormat
    tokenizer: Tokenizer
    vocab_size: int
    adapter: Adapter | None = None
    images: Sequence[ImageTokens] = ()
    """A request that has any has one prompt."""

    def new_reply(self, index: int) -> Reply:
        n = index // self.params.num_replies
        return Reply(
            self.prompts[n],
            self.params,
            self.max_tokens[n],
            self.tokenizer,
            self.output_format,
            self.seeds[n],
        )


class RequestState:
    def __init__(self, checked: CheckedRequest, notify: Callable[[Stream], None]) -> None:
        replies = len(checked.prompts) * checked.params.num_replies
        self.stream = Stream(replies, checked.new_reply, notify, sum(map(len, checked.prompts)))
        self.jobs: dict[Job, None] = {}
        """Those in the scheduler."""
        self.jobs_left = len(checked.prompts) * checked.params.n
        """Those not yet built."""
        self.blocked: dict[SequenceState, None] = {}
        matcher = checked.output_format.matcher
        self.grammar = Grammar(matcher, checked.output_format.param) if matcher else None
        self._checked = checked
        self._new_jobs: Iterator[Job] = iter(())

    def bind(self, fingerprint: Fingerprint) -> None:
        """Says which weights it will run on. It may be called again, until the first `feed`."""
        self.stream.fingerprint = with_adapter(fingerprint, self._checked.adapter).id
        self._new_jobs = _jobs(self._checked, self.stream, page_key(fingerprint))

    def feed(self, scheduler: Scheduler, most: int) -> None:
        """Keeps up to `most` jobs in the scheduler. The others then queue behind later requests."""
        while self.jobs_left and len(self.jobs) < most:
            job = next(self._new_jobs)
            self.jobs[job], job.sequences[0].job = None, job
            self.jobs_left -= 1
            scheduler.add(job.sequences[0])

    def start(self, sequence: SequenceState, cached: int, workers: MaskWorkers, speculate: bool) -> None:
        """Equips a sequence for its first step. `cached` of its tokens came from the prefix cache."""
        params, prompt, progress = self._checked.params, sequence.prompt, self.stream.progress
        self.stream.start(sequence.job.replies, cached)
        progress.started_at = progress.started_at or time.perf_counter()
        if sequence.job.replies.start % params.num_replies == 0:
            progress.cached_tokens += cached
        if self.grammar or adjusts_logits(params):
            repeated = prompt.distinct_tokens if params.repetition_penalty != 1 else _NO_TOKENS
            grammar = GrammarState(self.grammar, workers) if self.grammar else None
            sequence.logits_processors = LogitsProcessors(self._adjustments, repeated, grammar, prompt.tokens)
        elif (  # Logits processors need each token before they can adjust the next row.
            speculate
            and params.num_beams == 1
            and sequence.max_length > len(sequence.tokens) + 2
            and self.stream.num_replies <= _MAX_SPECULATING_REPLIES
        ):
            sequence.proposer = NgramProposer(sequence.tokens, prompt.ngrams)

    def block(self, sequence: SequenceState, scheduler: Scheduler) -> None:
        if sequence.request and sequence not in self.blocked:
            self.blocked[sequence] = None
            scheduler.block(sequence)

    def unblock(self, scheduler: Scheduler) -> SpurdogError | None:
        """Resumes the sequences that can go on. Returns the error of a grammar that can't."""
        if self.stream.is_backlogged:
            return None
        for sequence in list(self.blocked):
            if grammar := sequence.grammar:
                if not grammar.mask.done():
                    continue
                if error := grammar.mask.exception():
                    if isinstance(error, SpurdogError):
                        return error
                    return EngineError(f"The grammar's matcher failed ({error}). Simplify the grammar.")
            del self.blocked[sequence]
            scheduler.resume(sequence)
        return None

    def end(self, job: Job, scheduler: Scheduler) -> None:
        self.jobs.pop(job, None)
        while job.sequences:
            self.release(job.sequences.pop(), scheduler)

    def release(self, sequence: SequenceState, scheduler: Scheduler) -> None:
        """It may be called again."""
        self.blocked.pop(sequence, None)
        scheduler.remove(sequence)

    def cancel_masks(self) -> None:
        if self.grammar:
            self.grammar.cancelled = True

    @cached_property
    def _adjustments(self) -> SharedAdjustments:
        end_ids = (token for token in self.stream.reply(0).end_ids if token < self._checked.vocab_size)
        words = (
            word for word in self._checked.output_format.bad_words if max(word) < self._checked.vocab_size
        )
        return SharedAdjustments(self._checked.params, end_ids, words)


def _jobs(checked: CheckedRequest, stream: Stream, model_key: str) -> Iterator[Job]:
    params, per_prompt = checked.params, checked.params.num_replies
    for number, (tokens, max_tokens) in enumerate(zip(checked.prompts, checked.max_tokens, strict=True)):
        prompt, first = SharedPrompt(tokens, checked.adapter, checked.images, model_key), number * per_prompt
        # Choices share their prompt's full pages as any equal prompts do.
        for choice in range(params.n):
            sequence = SequenceState(prompt, params, checked.vocab_size, choice)
            sequence.seed = checked.seeds[number]
            sequence.max_length = len(tokens) + max_tokens
            sequence.scored_tokens = checked.output_format.scored_tokens
            if params.num_beams > 1:
                yield BeamSearch(stream, range(first, first + per_prompt), sequence, params.top_logprobs or 0)
            else:
                sequence.request = stream
                yield Sampling(stream, first + choice, sequence)
