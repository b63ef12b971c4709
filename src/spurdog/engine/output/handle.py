"""The reader's end of one request."""

import asyncio
import threading
import time
import weakref
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Self

from spurdog.core.config import check_count
from spurdog.core.outputs import GenerationOutput, GenerationStatus, RequestMetrics
from spurdog.engine.output.stream import Outputs, Stream


class GenerationHandle:
    """A request in flight, from `LLM.submit`. Any number of threads and tasks may share it.

    Losing the last reference drops the request, and so does leaving a `with` block.
    """

    def __init__(self, stream: Stream, owner: object = None) -> None:
        self._stream = stream
        self._owner = owner  # Keeps the model open for `LLM(...).submit(...)`.
        # Not at exit: a thread that is still reading should then get a shutdown error, not a drop error.
        weakref.finalize(self, stream.drop).atexit = False

    @property
    def num_sequences(self) -> int:
        """One for each prompt, or `n` or `num_beams` for each. They are numbered from 0, prompt by prompt."""
        return self._stream.num_replies

    def read(self, timeout: float | None = None) -> dict[int, GenerationOutput]:
        """Waits until something is unread and takes all of it, by sequence. After the end it gives `{}`.

        A request that failed gives what it had made, then raises `EngineError` or `ClosedError`.
        """
        return self._wait(False, timeout)

    def read_all(self, timeout: float | None = None) -> list[GenerationOutput]:
        """Waits for the end, and gives each sequence's whole output, with any part already read."""
        return list(self._wait(True, timeout).values())

    async def aread(self) -> dict[int, GenerationOutput]:
        """`read` for a coroutine. Cancelling it loses nothing, and leaves the request running."""
        return await self._await(False)

    async def aread_all(self) -> list[GenerationOutput]:
        """`read_all` for a coroutine."""
        return list((await self._await(True)).values())

    def limit_unread(self, count: int) -> None:
        """Applies backpressure: the request pauses while more than `count` tokens are unread.

        Each alternative in `top_logprobs` counts as a token. `read_all` could then wait for ever, so it
        raises `RequestError` once the limit is passed.
        """
        check_count("count", count)
        self._stream.limit_unread(count)

    def back(self) -> dict[int, GenerationOutput]:
        """The latest step's outputs, without taking them or waiting. Before the first it gives `{}`."""
        return self._stream.latest()

    def can_read(self) -> bool:
        """Whether any output is unread."""
        return self._stream.can_read()

    def get_status(self) -> GenerationStatus:
        return self._stream.status()

    def get_metrics(self) -> RequestMetrics:
        """It works after a drop too."""
        return self._stream.progress.metrics()

    def is_dropped(self) -> bool:
        return self._stream.dropped

    def stop(self) -> None:
        """Ends the request now. What it has made stays readable, with the stop reason "cancelled"."""
        self._stream.stop()

    def drop(self) -> None:
        """Ends the request and all reading of it. It takes no lock, so it is safe from any callback."""
        self._stream.drop()

    def __iter__(self) -> Iterator[dict[int, GenerationOutput]]:
        while outputs := self.read():
            yield outputs

    def __aiter__(self) -> AsyncIterator[dict[int, GenerationOutput]]:
        return self

    async def __anext__(self) -> dict[int, GenerationOutput]:
        if outputs := await self._await(False):
            return outputs
        raise StopAsyncIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.drop()

    def __repr__(self) -> str:
        return f"<GenerationHandle {self.get_status().name}, {self.num_sequences} sequence(s)>"

    def _wait(self, whole: bool, timeout: float | None) -> Outputs:
        deadline = None if timeout is None else time.monotonic() + timeout
        waiter: SimpleQueue[None] = SimpleQueue()
        try:
            while (outputs := self._stream.take(whole, waiter)) is None:
                left = None if deadline is None else min(deadline - time.monotonic(), threading.TIMEOUT_MAX)
                if left is not None and not left > 0:
                    raise TimeoutError(f"Nothing to read after {timeout} s. The request is still in flight.")
                with suppress(Empty):
                    waiter.get(timeout=left)
            return outputs
        finally:
            self._stream.forget(waiter)

    async def _await(self, whole: bool) -> Outputs:
        loop = asyncio.get_running_loop()
        while True:
            waiter: asyncio.Future[None] = loop.create_future()
            try:
                if (outputs := self._stream.take(whole, waiter)) is not None:
                    return outputs
                await waiter
            finally:
                self._stream.forget(waiter)
