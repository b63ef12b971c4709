"""Runs a job: checks its input, finds what is done already, and keeps the engine full with the rest."""

import asyncio
import signal
from array import array
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from spurdog import LLM, ConfigError
from spurdog.batch.progress import JobProgress
from spurdog.batch.requests import Answerer, RowFormat
from spurdog.batch.results import ResultFile, checksum, result_id
from spurdog.batch.rows import Row, read_rows


class Outcome(NamedTuple):
    rows: int
    resumed: int
    failed: int


@dataclass(frozen=True)
class Job:
    source: Path
    output: Path
    encoding: str | None
    row_format: RowFormat
    settings: Mapping[str, Any]
    """What else its results depend on. A job resumes only with the same."""
    rows_in_flight: int

    def run(self, load: Callable[[], AbstractContextManager[LLM]]) -> Outcome:
        """The files are checked before the model is loaded, and it isn't loaded if no row is left."""
        results, stamp, failed = ResultFile(self.output), self._stamp(), 0
        with results.locked():
            done = results.resume(self._checksums())
            if (resumed := sum(done)) < len(done):
                with load() as llm, results.appending(), JobProgress(resumed, len(done)) as progress:
                    if self.row_format.system and not (llm.has_chat_template and llm.info.task == "generate"):
                        raise ConfigError(f"{llm.name} can't chat, so it takes no --system. Leave it out.")
                    _run(self._answer_all(llm, self._pending(done, stamp), results, progress))
                failed = progress.failed
                results.sort(len(done))
        return Outcome(len(done), resumed, failed)

    def _rows(self) -> Iterator[tuple[Row, int]]:
        """Each with its checksum."""
        settings = checksum({**self.settings, **vars(self.row_format)}, 0)
        for row in read_rows(self.source, self.row_format.column, self.encoding):
            yield row, checksum(row.fields, settings)

    def _stamp(self) -> tuple[int, int]:
        return self.source.stat().st_size, self.source.stat().st_mtime_ns

    def _checksums(self) -> "array[int]":
        checksums, first_error, has_good_row = array("I"), None, False
        for row, row_checksum in self._rows():
            checksums.append(row_checksum)
            if not has_good_row and (error := self.row_format.error_in(row)):
                first_error = first_error or f" Line {row.line}: {error}"
            else:
                has_good_row = True
        if not has_good_row:
            raise ConfigError(f"{self.source} has no row that can be run.{first_error or ''}")
        return checksums

    def _pending(self, done: bytearray, stamp: tuple[int, int]) -> Iterator[tuple[str, Row]]:
        for number, (row, row_checksum) in enumerate(self._rows()):
            if number >= len(done) or (not done[number] and self._stamp() != stamp):
                raise ConfigError(f"{self.source} changed while the job ran. Run it again to go on.")
            if not done[number]:
                yield result_id(number, row_checksum), row

    async def _answer_all(
        self, llm: LLM, rows: Iterator[tuple[str, Row]], results: ResultFile, progress: JobProgress
    ) -> None:
        answerer = Answerer(llm, self.row_format)

        async def work() -> None:
            for own_id, row in rows:
                result = await answerer.result(row)
                results.append({"id": own_id, **result})
                progress.add(row.line, result["error"] and result["error"]["message"])
                await asyncio.sleep(0)  # A run of bad rows would otherwise hold up the rest, and Ctrl-C.

        await asyncio.gather(*(work() for _ in range(self.rows_in_flight)))


def _run(work: Coroutine[None, None, None]) -> None:
    """Under Python's own handler, asyncio turns Ctrl-C into a cancellation, which can't land in mid-write."""
    if not callable(handler := signal.getsignal(signal.SIGINT)):
        return asyncio.run(work)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        asyncio.run(work)
    finally:
        signal.signal(signal.SIGINT, handler)
