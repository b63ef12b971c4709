"""The step loop: take new requests from the inbox, schedule, run the model, and publish its tokens.

If the executor overlaps steps, each is submitted before the tokens of the one before it are published.
"""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

from spurdog.core.errors import ClosedError, EngineError, QueueFullError, RequestError, SpurdogError
from spurdog.core.fingerprint import Fingerprint
from spurdog.core.images import ImageEncoder, ImageTokens
from spurdog.core.lora import Adapter
from spurdog.core.options import SamplingParams
from spurdog.core.outputs import Stats
from spurdog.core.step import Executor, PageStore
from spurdog.core.text import OutputFormat, Tokenizer
from spurdog.engine.active_requests import ActiveRequests
from spurdog.engine.admission import check_images, check_request
from spurdog.engine.cache.offloading import Offloader
from spurdog.engine.images import ImageQueue
from spurdog.engine.inbox import Inbox
from spurdog.engine.output.stream import Stream
from spurdog.engine.output.waiters import Waiter, wake
from spurdog.engine.request import RequestState
from spurdog.engine.running_step import RunningStep
from spurdog.engine.scheduler import Scheduler
from spurdog.engine.speculative.speculator import Speculator
from spurdog.engine.watchdog import Watchdog

_log = logging.getLogger(__name__)
_JOIN_SECONDS = 30.0
_POLL_SECONDS = 0.1
"""How often a thread that waits for the engine checks that it is still healthy."""
_PIECE_SECONDS = 0.04
"""After this long, the vision tower and the moving of pages wait until the streams have had a step."""


class Host(Protocol):
    """The thread that steps run on. Each step is one call, so engines that share a host take turns."""

    @property
    def thread(self) -> threading.Thread: ...

    def call_soon(self, callback: Callable[[], object]) -> None: ...


class Engine:
    """Only the host's thread changes sequences and pages, and other threads reach it through the inbox.

    The lock covers the bookkeeping on each side of a step, never the step itself. So `stats` is quick,
    and a reader who has seen a request finish also sees its pages returned.
    """

    def __init__(
        self,
        executor: Executor,
        tokenizer: Tokenizer,
        host: Host,
        max_queue: int,
        step_timeout: float,
        *,
        prefix_caching: bool = True,
        max_idle_tokens: int | None = None,
        speculator: Speculator | None = None,
        image_encoder: ImageEncoder | None = None,
        page_store: PageStore | None = None,
        fingerprint: Fingerprint | None = None,
    ) -> None:
        self._executor = executor
        self._limits = executor.capabilities
        self._tokenizer = tokenizer
        self._speculator = speculator
        self._host = host
        self._max_queue = max_queue
        self._step_timeout = step_timeout
        scheduler = Scheduler(self._limits, prefix_caching, max_idle_tokens, page_store)
        self._offloader = scheduler.offloader
        self._images = ImageQueue(image_encoder, prefix_caching, self._wake) if image_encoder else None
        self._inbox = Inbox(fingerprint or Fingerprint())
        self._requests = ActiveRequests(
            self._limits, scheduler, self._inbox, speculator, self._images, self._wake
        )

        self._lock = threading.RLock()
        self._went_idle = threading.Condition(self._lock)
        self._in_flight: RunningStep | None = None
        """A step whose sequences have advanced, but whose tokens have yet to come back."""
        self._finished_at = 0.0
        self._stepping = False
        self._error: SpurdogError | None = None
        self._stuck = self._has_failed = False
        self._released = threading.Event()
        self._watchdog = Watchdog(step_timeout, self._work_done, self._on_stuck)
        if page_store:
            page_store.start(self._wake)

    # From any thread.

    def submit(
        self,
        prompts: list[list[int]],
        params: SamplingParams,
        output_format: OutputFormat | None = None,
        *,
        param: str = "prompt",
        bounded: bool = True,
        is_list: bool = False,
        adapter: Adapter | None = None,
        images: Sequence[ImageTokens] = (),
    ) -> Stream:
        """Queues all the prompts or none. `param` names them in errors. `bounded` applies `max_queue`."""
        self.check()
        count = len(prompts) * params.n
        if bounded and count > self._max_queue:
            raise RequestError(
                f"The request has {count:,} prompts but the queue holds {self._max_queue:,}. "
                "Split it, or start with a larger max_queue.",
                param=param,
            )
        output_format = output_format or OutputFormat()
        checked = check_request(prompts, params, output_format, self._limits, self._tokenizer, param, is_list)
        check_images(images, params, self._limits)
        request = RequestState(replace(checked, adapter=adapter, images=images), self._notify)
        stream = request.stream
        with self._lock:
            self.check()
            if bounded and (waiting := self._requests.num_waiting) + count > self._max_queue:
                raise QueueFullError(
                    f"The queue is full: {waiting:,} prompts are waiting and the limit is "
                    f"{self._max_queue:,}. Try again shortly."
                )
            self._requests.add(request)
            if not self._stepping:
                self._watchdog.arm()
                self._host.call_soon(self._step_or_fail)
                self._stepping = True
        return stream

    def stats(self) -> Stats:
        with self._lock:
            return self._requests.stats()

    @property
    def fingerprint(self) -> Fingerprint:
        return self._inbox.fingerprint

    def hold(self, holder: object, *, abort: bool = False) -> None:
        """Keeps new requests waiting until `release`, and waits for the others. `abort` stops those."""
        with self._lock:
            self.check()
            self._inbox.hold(holder)
            for stream in self._requests.streams if abort else ():
                stream.stop()
            while self._inbox.is_held_by(holder) and (self._requests.streams or self._in_flight):
                self._went_idle.wait(_POLL_SECONDS)
                self.check()

    def is_held_by(self, holder: object) -> bool:
        return self._inbox.is_held_by(holder)

    def release(self, holder: object) -> None:
        with self._lock:
            self._inbox.release(holder)
        self._wake()

    def reset_prefix_cache(self) -> None:
        self._between_steps(self._reset_caches)

    def swap_weights(self, swaps: Sequence[Callable[[], None]], fingerprint: Fingerprint) -> None:
        """Only during a `hold`. Pages are keyed by the fingerprint, so the reset only frees the old ones."""

        def swap_all() -> None:
            for swap in swaps:
                swap()
            self._inbox.fingerprint = fingerprint
            self._reset_caches()

        self._between_steps(swap_all)

    @property
    def closed(self) -> bool:
        return isinstance(self._error, ClosedError)

    def check(self) -> None:
        if error := self._error:
            raise type(error)(*error.args) from error.__cause__
        if not self._host.thread.is_alive():
            raise EngineError("The engine's thread is gone, as after a fork. Load the model in this process.")
        try:
            self._executor.check()
        except EngineError as failure:
            self._fail_once(failure)
            raise

    def check_pool(self) -> None:
        """Asserts that no page is lost or miscounted."""
        with self._lock:
            self._scheduler.check()

    def close(self) -> None:
        """Fails every request, and has the executor freed after the step in progress. It does not wait."""
        with self._lock:
            if not self.closed:
                self._fail(ClosedError("This model has been closed. Make a new LLM to generate again."))
                try:
                    self._host.call_soon(self._free)
                except ClosedError:  # The host shut down while the model was loading.
                    self._free()

    def join(self) -> None:
        """Waits for `close` to finish, unless that can't happen."""
        thread = self._host.thread
        if thread.is_alive() and thread is not threading.current_thread() and not self._stuck:
            self._released.wait(_JOIN_SECONDS)

    @property
    def _scheduler(self) -> Scheduler:
        """A failure replaces it."""
        return self._requests.scheduler

    def _work_done(self) -> int:
        pieces = self._images.pieces if self._images else 0
        return self._requests.counters.steps + pieces + (self._offloader.moves if self._offloader else 0)

    def _notify(self, stream: Stream) -> None:
        """It takes no lock, and nor does `_wake`, so a finalizer may call it."""
        self._inbox.post(stream)
        if self._requests.any_wait_for_news:
            self._wake()

    def _between_steps(self, change: Callable[[], None]) -> None:
        """Runs it on the host's thread. By the time that this returns or raises, it has run or never will."""
        done: Future[None] = Future()

        def run() -> None:
            if done.set_running_or_notify_cancel():
                if not self._error:
                    self._or_fail(change)
                done.set_result(None)

        self.check()
        self._host.call_soon(run)
        try:
            while wait([done], _POLL_SECONDS).not_done:
                self.check()
        finally:
            if not done.cancel():
                done.result()
        self.check()

    def _wake(self, _: object = None) -> None:
        with suppress(ClosedError):
            self._host.call_soon(self._step_if_idle)

    def _on_stuck(self) -> None:
        error = EngineError(
            f"The engine is stuck: no step has finished in {self._step_timeout:g} s. Restart it, with a "
            "larger step_timeout if this machine is just that slow."
        )
        self._stuck = True
        self._fail_once(error)

    def _fail_once(self, error: EngineError) -> None:
        with self._lock:
            if not self._error:
                _log.error("%s", error, exc_info=error.__cause__)
                self._fail(error)

    def _fail(self, error: SpurdogError) -> None:
        self._has_failed |= not isinstance(error, ClosedError)
        self._error = error
        self._watchdog.stop()
        self._requests.fail_all(error)

    # On the host's thread.

    def _step_if_idle(self) -> None:
        with self._lock:
            if self._stepping or self._error:
                return
            self._stepping = True
            self._watchdog.arm()
        self._step_or_fail()

    def _step_or_fail(self) -> None:
        self._or_fail(self._step)

    def _or_fail(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as cause:  # Even SystemExit: the readers must get an error whatever it is.
            error = EngineError(f"The engine failed ({type(cause).__name__}: {cause}). Restart it.")
            error.__cause__ = cause
            self._fail_once(cause if isinstance(cause, EngineError) else error)

    def _step(self) -> None:
        with self._lock:
            if self._error:
                return
            self._requests.before_step()
            step = self._scheduler.schedule(self._executor.cost)
            encodes = self._images and self._images.take_from(self._scheduler)
            moves = self._offloader and self._offloader.has_work
            if not (step.num_tokens or self._in_flight or encodes or moves):
                self._stepping = False
                self._watchdog.disarm()
                self._went_idle.notify_all()
                return
            self._requests.start_step(step)
            draft_slots = (
                self._speculator.reserve(step, self._scheduler)
                if self._speculator and step.num_tokens
                else {}
            )
        if self._speculator and draft_slots:
            self._speculator.propose(step, draft_slots)
        if self._limits.state_slots:
            with self._lock:
                if self._error:
                    return
                self._scheduler.plan_states(step)
        earlier, self._in_flight = self._in_flight, None
        running = RunningStep(step, self._executor) if step.num_tokens else None
        if earlier:
            self._finish(earlier)
        if running and self._limits.overlaps_steps:
            running.sample()
        if running and self._limits.overlaps_steps and not self._speculator and running.can_overlap:
            self._advance_early(running)
        elif running:
            self._finish(running)
        if encodes:
            self._encode_images()
        if self._offloader and self._offloader.has_work and not self._error:
            self._move_pages(self._offloader)
        if not self._error:
            self._host.call_soon(self._step_or_fail)

    def _move_pages(self, offloader: Offloader) -> None:
        ready = offloader.run(_PIECE_SECONDS)
        with self._lock:
            for sequence in () if self._error else ready:
                self._scheduler.resume(sequence)

    def _encode_images(self) -> None:
        assert self._images
        deadline = time.perf_counter() + _PIECE_SECONDS
        while True:
            sequences, error = self._images.run_piece()
            with self._lock:
                if self._error:
                    return
                for sequence in sequences:
                    self._images.waiting.discard(sequence)
                    if error:
                        sequence.job.stream.fail(error)
                        self._requests.retire(sequence.job.stream)
                    else:
                        self._scheduler.resume(sequence)
            if sequences or time.perf_counter() > deadline or not self._images.is_ready:
                return

    def _advance_early(self, running: RunningStep) -> None:
        with self._lock:
            if self._error:
                return
            self._in_flight = running
            self._requests.advance_early(running)

    def _finish(self, running: RunningStep) -> None:
        result = running.result()
        began, self._finished_at = max(running.started, self._finished_at), time.perf_counter()
        to_wake: list[Waiter] = []
        try:
            with self._lock:
                if self._error:
                    return
                self._requests.finish_step(running, result, self._finished_at - began, to_wake)
        finally:
            wake(to_wake)

    def _reset_caches(self) -> None:
        with self._lock:
            self._scheduler.cache.reset_prefix_cache()
        if self._images:
            self._images.clear_cache()

    def _free(self) -> None:
        try:
            self._in_flight = None
            if self._offloader:
                self._offloader.close(saves_the_rest=not self._has_failed)
            self._executor.close()
            if self._speculator:
                self._speculator.close()
            if self._images:
                self._images.close()
            self._requests.close()
            self._watchdog.join(_JOIN_SECONDS)
        finally:
            self._released.set()
