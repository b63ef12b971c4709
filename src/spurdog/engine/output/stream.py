"""One request's output, shared by the engine and its readers. The user holds only the stream's handle."""

import os
import threading
from collections.abc import Callable, Iterable
from copy import copy

from spurdog.core.errors import EngineError, HandleDroppedError, RequestError, SpurdogError
from spurdog.core.outputs import GenerationOutput, GenerationStatus
from spurdog.core.step import SampledToken
from spurdog.engine.output.progress import Progress
from spurdog.engine.output.reply import Reply
from spurdog.engine.output.waiters import Waiter, wake

Outputs = dict[int, GenerationOutput]


class Stream:
    """One lock guards the status and the replies together, so no reader sees an end before its last token.

    `dropped` alone is set without it: a finalizer can fire inside any lock.
    """

    def __init__(
        self,
        num_replies: int,
        new_reply: Callable[[int], Reply],
        notify: Callable[["Stream"], None],
        prompt_tokens: int = 0,
    ) -> None:
        """`notify` tells the engine that this stream has ended early or been read. It must take no lock."""
        self.num_replies = num_replies
        self.max_unread: int | None = None
        self.dropped = False
        self.fingerprint = ""
        """Of the model that runs it. It is final before there is any output."""
        self.progress = Progress(prompt_tokens)
        self._new_reply, self._notify = new_reply, notify
        self._replies: dict[int, Reply] = {}
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._status = GenerationStatus.QUEUED
        self._error: SpurdogError | None = None
        self._unfinished = num_replies
        self._unread: dict[int, int] = {}
        """For each reply with unread output, its first unread event."""
        self._unread_size = 0
        """In tokens and logprobs' alternatives."""
        self._latest: dict[int, int] = {}
        self._waiters: dict[Waiter, bool] = {}
        """Each blocked reader, and whether it waits only for the end."""

    @property
    def ended(self) -> bool:
        return self._unfinished == 0

    @property
    def is_backlogged(self) -> bool:
        return self.max_unread is not None and self._unread_size > self.max_unread

    def reply(self, index: int) -> Reply:
        """It is made on first use."""
        return self._replies.get(index) or self._replies.setdefault(index, self._new_reply(index))

    # The engine's end.

    def start(self, replies: range, cached_tokens: int) -> None:
        with self._lock:
            for index in replies:
                self.reply(index).cached_tokens = cached_tokens
            if self._status is GenerationStatus.QUEUED:
                self._status = GenerationStatus.RUNNING

    def publish(self, tokens: Iterable[tuple[int, SampledToken]], to_wake: list[Waiter]) -> int:
        """Takes one step's tokens, adds its readers to `to_wake`, and counts the tokens that were kept."""
        with self._lock:
            if self.ended or self.dropped:
                return 0
            kept = 0
            self._latest = {}
            for index, sampled in tokens:
                if (reply := self.reply(index)).finish_reason:
                    continue  # It ended among the draft tokens that this step accepted.
                if not self._mark(index, reply):
                    self._unread_size += sum(1 + len(score.top) for score in reply.prompt_scores)
                self._unread_size += 1 + len(sampled.top)
                kept += reply.append(sampled)
                if reply.finish_reason:
                    self._unfinished -= 1
            if kept:
                self.progress.add_tokens(kept)
            if self.ended:
                self._status = GenerationStatus.FINISHED
            wakes_all = self.ended or self.is_backlogged
            to_wake += [waiter for waiter, for_end in self._waiters.items() if wakes_all or not for_end]
            return kept

    def fail(self, error: SpurdogError) -> None:
        with self._lock:
            if self.ended:
                return
            self._status, self._error, self._unfinished = GenerationStatus.FAILED, error, 0
        wake(self._waiters.copy())

    # The readers' end.

    def status(self) -> GenerationStatus:
        with self._lock:
            return GenerationStatus.DROPPED if self.dropped else self._status

    def can_read(self) -> bool:
        with self._lock:
            self._check()
            return bool(self._unread)

    def latest(self) -> Outputs:
        with self._lock:
            self._check()
            return self._outputs(self._latest)

    def take(self, whole: bool, waiter: Waiter) -> Outputs | None:
        """Takes what is unread, or the `whole` of an ended stream. If it must wait, it registers `waiter`."""
        if self._process != os.getpid() and not self.ended:
            raise EngineError(
                "This request belongs to the process that this one was forked from, so it can't finish "
                "here. Read it there, or load the model in this process."
            )
        with self._lock:
            # Registered before the check, so that a drop, which takes no lock, is either seen or wakes it.
            self._waiters[waiter] = whole
            self._check()
            if self._error and (whole or not self._unread):
                # A copy for each reader, since raising writes the traceback into it.
                raise copy(self._error) from self._error.__cause__
            was_backlogged = self.is_backlogged and not self.ended
            if whole and was_backlogged:
                raise RequestError(
                    f"The reply has more than {self.max_unread:,} tokens and logprobs, the most that may be "
                    "held at once. Stream it, or ask for less.",
                    code="reply_too_large",
                )
            if not self.ended and (whole or not self._unread):
                return None
            starts = dict.fromkeys(range(self.num_replies), 0) if whole else self._unread
            self._unread, self._unread_size = {}, 0
            if was_backlogged:
                self._notify(self)
            if not self.ended:
                if self.max_unread is not None:
                    for index, start in starts.items():
                        self._replies[index].forget_alternatives(start)
                return self._outputs(starts)
        # An ended stream no longer changes, and a large one would hold the lock for long.
        return self._outputs(starts)

    def limit_unread(self, count: int) -> None:
        with self._lock:
            was_backlogged, self.max_unread = self.is_backlogged, count
        if was_backlogged:
            self._notify(self)

    def forget(self, waiter: Waiter) -> None:
        with self._lock:
            self._waiters.pop(waiter, None)

    def stop(self) -> None:
        with self._lock:
            if self.ended or self.dropped:
                return
            self._latest = {}
            for index in range(self.num_replies):
                if not (reply := self.reply(index)).finish_reason:
                    self._mark(index, reply)
                    reply.cancel()
            self._status, self._unfinished = GenerationStatus.STOPPED, 0
        self._notify(self)
        wake(self._waiters.copy())

    def drop(self) -> None:
        if self.dropped:
            return
        self.dropped = True
        if not self.ended:
            self._notify(self)
        wake(self._waiters.copy())

    def _outputs(self, starts: dict[int, int]) -> Outputs:
        return {index: self.reply(index).since(starts[index], self.fingerprint) for index in sorted(starts)}

    def _mark(self, index: int, reply: Reply) -> int:
        """Notes that the reply is about to get an event, and gives that event's number."""
        event = reply.events
        self._unread.setdefault(index, event)
        self._latest.setdefault(index, event)
        return event

    def _check(self) -> None:
        if self.dropped:
            raise HandleDroppedError
