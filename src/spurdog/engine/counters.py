"""An engine's totals since it started."""

import time
from collections.abc import Iterable

from spurdog.core.step import SampledToken
from spurdog.engine.latency import Latency
from spurdog.engine.output.stream import Stream
from spurdog.engine.output.waiters import Waiter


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
