"""The output file, which is also the record of what is done.

Each line's id holds its row's number, and a checksum of the row and the job's settings.
"""

import os
import re
import time
import zlib
from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic_core import from_json, to_json

from spurdog import ConfigError

_START = b'{"id":"batch_req_'
_ID = re.compile(r"batch_req_(\d{1,12})_([0-9a-f]{8})")
_SYNC_SECONDS = 5.0
_ABSENT = -1


def checksum(fields: Mapping[str, Any], settings: int) -> int:
    return zlib.crc32(to_json(fields), settings)


def result_id(number: int, row_checksum: int) -> str:
    return f"batch_req_{number}_{row_checksum:08x}"


def has_failed(result: Mapping[str, Any]) -> bool:
    return result.get("error") is not None


class ResultFile:
    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise ConfigError(f"{path} is not a regular file, so a job couldn't resume from it. Name a file.")
        self._name, self._path = path, path.resolve()
        self._synced_at = time.monotonic()

    @contextmanager
    def locked(self) -> Iterator[None]:
        if not self._path.parent.is_dir():
            raise ConfigError(f"There is no folder {self._name.parent}. Make it, or choose another output.")
        path = self._beside("lock")
        try:
            with FileLock(path, timeout=0):
                try:
                    yield
                finally:
                    with suppress(OSError):  # On Windows the lock removes it.
                        path.unlink()
        except Timeout:
            raise ConfigError(
                f"Another job is writing {self._name}. Wait for it, or choose another."
            ) from None

    def resume(self, checksums: Sequence[int]) -> bytearray:
        """Says which rows are done. It removes those that failed, to be tried again, and a line cut short."""
        offsets = array("q", [_ABSENT]) * len(checksums)
        if self._path.exists():
            for offset, number, own, result in self._read():
                if has_failed(result):
                    continue
                if number >= len(checksums) or own != checksums[number]:
                    raise ConfigError(
                        f"{self._name} has a result for another row {number + 1:,}, or from another model or "
                        "other settings. Choose another output, or remove it to start again."
                    )
                offsets[number] = offset
            self._rewrite(offsets)
        return bytearray(offset != _ABSENT for offset in offsets)

    @contextmanager
    def appending(self) -> Iterator[None]:
        with self._path.open("ab") as self._file:
            yield

    def append(self, result: Mapping[str, Any]) -> None:
        self._file.write(to_json(result, inf_nan_mode="null") + b"\n")
        self._file.flush()
        if time.monotonic() > self._synced_at + _SYNC_SECONDS:
            os.fsync(self._file.fileno())
            self._synced_at = time.monotonic()

    def sort(self, count: int) -> None:
        """Puts the results in the order of their rows."""
        offsets = array("q", [_ABSENT]) * count
        for offset, number, _, _ in self._read():
            offsets[number] = offset
        self._rewrite(offsets)

    def _beside(self, kind: str) -> Path:
        return self._path.with_name(f".{self._path.name}.{kind}")

    def _read(self) -> Iterator[tuple[int, int, int, dict[str, Any]]]:
        """Each whole line's offset, row number, checksum and result."""
        offset = 0
        with self._path.open("rb") as file:
            for number, line in enumerate(file, 1):
                # After a power cut, the end of a file may be zeros.
                is_cut = not line.endswith(b"\n") and _START.startswith(line[: len(_START)].rstrip(b"\0"))
                try:
                    result = from_json(line.removeprefix(b"\xef\xbb\xbf"))
                    row, own = _ID.findall(result["id"])[0]
                except (ValueError, LookupError, TypeError):
                    if line.strip() and not is_cut:
                        raise ConfigError(
                            f"Line {number:,} of {self._name} is not a result of `spurdog batch`. Choose "
                            "another output, or remove that line or the file."
                        ) from None
                else:
                    yield offset, int(row), int(own, 16), result
                offset += len(line)

    def _rewrite(self, offsets: Sequence[int]) -> None:
        """The file is replaced whole, so a kill loses nothing."""
        partial = self._beside("partial")
        try:
            with self._path.open("rb") as old, partial.open("wb") as new:
                partial.chmod(self._path.stat().st_mode)
                for offset in offsets:
                    if offset != _ABSENT:
                        old.seek(offset)
                        new.write(old.readline().removeprefix(b"\xef\xbb\xbf").rstrip() + b"\n")
                new.flush()
                os.fsync(new.fileno())
            partial.replace(self._path)
        finally:
            partial.unlink(missing_ok=True)
