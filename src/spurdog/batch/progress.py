"""A job's progress on stderr: a bar on a terminal, and elsewhere a line now and then."""

import sys
import time
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

_LINE_SECONDS = 10.0
_MAX_NAMED_FAILURES = 100


class JobProgress:
    def __init__(self, done: int, total: int) -> None:
        self.done, self.failed = done, 0
        self._first, self._total = done, total
        self._started = self._shown_at = time.monotonic()
        self._console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)
        columns = BarColumn(), TextColumn("{task.description}")
        self._bar = Progress(
            *columns, console=self._console, refresh_per_second=4, disable=not sys.stderr.isatty()
        )
        self._task = self._bar.add_task(self._summary(), total=total, completed=done)

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bar.disable:
            self._bar.update(self._task, completed=self.done, description=self._summary())
            self._bar.stop()

    def add(self, line: int, error: str | None) -> None:
        self.done += 1
        if error is not None:
            self.failed += 1
            if self.failed <= _MAX_NAMED_FAILURES:
                # The message may quote the row, which must not control the terminal.
                shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in error)
                self._console.print(f"Line {line}: {shown}")
        if (now := time.monotonic()) > self._shown_at + (_LINE_SECONDS if self._bar.disable else 0.1):
            self._shown_at = now
            self._bar.update(self._task, completed=self.done, description=self._summary())
            if self._bar.disable:
                self._console.print(self._summary())

    def _summary(self) -> str:
        text = f"{self.done:,} of {self._total:,} rows" + (f", {self.failed:,} failed" if self.failed else "")
        # Bad rows fail at once, and say nothing of how long the others take.
        if (answered := self.done - self._first - self.failed) > 0:
            rate = answered / (time.monotonic() - self._started)
            text += (
                f", {rate:,.1f} a second, {timedelta(seconds=round((self._total - self.done) / rate))} left"
            )
        return text
