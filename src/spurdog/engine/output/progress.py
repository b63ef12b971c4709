"""One request's counts and times."""

import time

from spurdog.core.outputs import RequestMetrics


class Progress:
    """Only the engine's thread writes it."""

    def __init__(self, prompt_tokens: int) -> None:
        self.prompt_tokens = prompt_tokens
        self.cached_tokens = self.completion_tokens = 0
        self.arrived_at = time.perf_counter()
        self.started_at: float | None = None
        self.first_token_at: float | None = None
        self.latest_token_at = 0.0

    def metrics(self) -> RequestMetrics:
        started, first = self.started_at, self.first_token_at
        return RequestMetrics(
            self.prompt_tokens,
            self.cached_tokens,
            self.completion_tokens,
            queue_time=None if started is None else started - self.arrived_at,
            time_to_first_token=None if first is None else first - self.arrived_at,
            decode_time=None if first is None else self.latest_token_at - first,
        )

    def add_tokens(self, count: int) -> None:
        self.completion_tokens += count
        self.latest_token_at = time.perf_counter()
        self.first_token_at = self.first_token_at or self.latest_token_at
