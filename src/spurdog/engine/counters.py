"""An engine's totals since it started."""

import time
from collections.abc import Iterable

from spurdog.core.outputs import Stats
from spurdog.core.step import SampledToken
from spurdog.engine.latency import Latency
from spurdog.engine.output.stream import Stream
from spurdog.engine.output.waiters import Waiter
from spurdog.engine.scheduler import Scheduler
from spurdog.engine.speculative.speculator import Speculator


class Counters:
    def __init__(self) -> None:
        self.steps = self.prompt_tokens = self.cached_tokens = self.generated_tokens = self.drops = 0
        self.queue_time, self.first_token, self.token_gaps = Latency(), Latency(), Latency()

    def add_prompt(self, stream: Stream, tokens: int, cached: int) -> None:
        self.prompt_tokens += tokens
        self.cached_tokens += cached
        self.queue_time.add(time.perf_counter() - stream.progress.arrived_at)

    def publish(
        self, stream: Stream, tokens: Iterable[tuple[int, SampledToken]], to_wake: list[Waiter]
    ) -> None:
        """Gives a stream its tokens, and counts those that it keeps."""
        progress = stream.progress
        before = progress.latest_token_at
        if kept := stream.publish(tokens, to_wake):
            self.generated_tokens += kept
            latency = self.token_gaps if before else self.first_token
            latency.add(progress.latest_token_at - (before or progress.arrived_at))

    def stats(self, scheduler: Scheduler, waiting: int, speculator: Speculator | None) -> Stats:
        pool = scheduler.cache.groups[0].pool
        return Stats(
            running=len(scheduler.running),
            waiting=waiting,
            kv_pages_used=pool.used,
            kv_pages_total=pool.total,
            steps=self.steps,
            prompt_tokens=self.prompt_tokens,
            cached_tokens=self.cached_tokens,
            generated_tokens=self.generated_tokens,
            preemptions=scheduler.preemptions,
            drops=self.drops,
            drafted_tokens=speculator.drafted if speculator else 0,
            accepted_drafts=speculator.accepted if speculator else 0,
            queue_time=self.queue_time.histogram(),
            time_to_first_token=self.first_token.histogram(),
            token_gaps=self.token_gaps.histogram(),
        )
