"""KV cache pages on disk, one to a file, in a folder that models and processes may share."""

import hashlib
import logging
import os
import re
import threading
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from queue import Queue
from typing import NamedTuple, Protocol

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from spurdog.core.errors import ConfigError

MAX_UNWRITTEN_BYTES = 2**27
_PAGE_FILE = re.compile(r"[0-9a-f]{64}\.kv")
_TRIMMED_SHARE = 0.9
"""A full folder is cut to this much of its limit, so that it isn't listed again for every page."""
_CHECKSUM_BYTES = 4

_log = logging.getLogger(__name__)


class _Memory(Protocol):
    def read(self, start: int, size: int) -> NDArray[np.uint8]: ...

    def write(self, start: int, data: NDArray[np.uint8]) -> None: ...


class _Write(NamedTuple):
    name: str
    data: bytes | None
    """None only marks the file as recently used."""
    used_ns: int


class PageFolder:
    """Keeps the files within a size limit, by removing those that were used least recently."""

    def __init__(self, path: Path, limit: int) -> None:
        self.path, self._limit = path.expanduser().absolute(), limit
        self._lock, self._total = FileLock(self.path / "pages.lock"), self.path / "pages.size"
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            with self._lock:
                self._total.write_text(str(self._trimmed(limit)))
        except OSError as error:
            raise ConfigError(
                f"Can't keep the KV cache in {self.path}: {error.strerror}. Choose another kv_cache_dir."
            ) from None

    def read(self, name: str, size: int) -> NDArray[np.uint8] | None:
        """None if it is missing or damaged, or was written under another name."""
        with suppress(OSError), (self.path / name).open("rb") as file:
            content = memoryview(file.read(size + _CHECKSUM_BYTES + 1))
            if content[size:] == _checksum(name, content[:size]):
                return np.frombuffer(content[:size], np.uint8)
        with suppress(OSError):
            (self.path / name).unlink()
        return None

    def write(self, name: str, data: bytes, used_ns: int) -> None:
        if (size := len(data) + _CHECKSUM_BYTES) > self._limit * _TRIMMED_SHARE:
            return
        self.path.mkdir(0o700, parents=True, exist_ok=True)  # It is safe to delete at any time.
        with self._lock:
            total = self._limit
            with suppress(OSError, ValueError):
                total = int(self._total.read_text())
            if total + size > self._limit:
                total = self._trimmed(int(self._limit * _TRIMMED_SHARE) - size)
            self._total.write_text(str(total + size))
            # A page reveals its prompt, so only its owner may read it.
            partial = self.path / "pages.partial"
            with open(partial, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.writelines([data, _checksum(name, data)])
            os.utime(partial, ns=(used_ns, used_ns))
            partial.replace(self.path / name)

    def _trimmed(self, most: int) -> int:
        """Gives the size that is left."""
        files = []
        with os.scandir(self.path) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if _PAGE_FILE.fullmatch(entry.name):
                        files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.name))
        total = sum(size for _, size, _ in files)
        for _, size, name in sorted(files):
            if total <= most:
                break
            (self.path / name).unlink(missing_ok=True)
            total -= size
        return total


class DiskPageStore:
    """One model's `PageStore`. It writes on a thread of its own.

    A page's hash covers the model's fingerprint, so one that was computed otherwise is never looked for.
    """

    def __init__(self, folder: PageFolder, page_bytes: Sequence[int], pool: Callable[[int], _Memory]) -> None:
        self._folder, self._page_bytes, self._pool = folder, page_bytes, pool
        self._writes: Queue[_Write | None] = Queue()
        self._unwritten: dict[str, bytes] = {}
        self._queued_bytes = self._written_bytes = 0
        self._unreadable: set[str] = set()
        self._latest_index, self._sequence_ns = 0, time.time_ns()

    @property
    def is_busy(self) -> bool:
        return self._queued_bytes - self._written_bytes > MAX_UNWRITTEN_BYTES

    def start(self, wake: Callable[[], None]) -> None:
        self._thread = threading.Thread(target=self._write_all, args=[wake], name="spurdog-kv", daemon=True)
        self._thread.start()

    def has(self, pool: int, page_hash: bytes) -> bool:
        return self._has(self._name(pool, page_hash))

    def load(self, pool: int, page_hash: bytes, page: int) -> bool:
        name, size = self._name(pool, page_hash), self._page_bytes[pool]
        unwritten = self._unwritten.get(name)
        data = np.frombuffer(unwritten, np.uint8) if unwritten else self._folder.read(name, size)
        if data is None:
            self._unreadable.add(name)
            return False
        self._pool(pool).write(page * size, data)
        return True

    def save(self, pool: int, page_hash: bytes, page: int, index: int) -> None:
        name, size, data = self._name(pool, page_hash), self._page_bytes[pool], None
        if not self._has(name):
            data = self._unwritten[name] = self._pool(pool).read(page * size, size).tobytes()
            self._queued_bytes += size
            self._unreadable.discard(name)
        # A page is useless without those before it, so it is dated a little earlier than they are.
        if index < self._latest_index or not (index or pool):
            self._sequence_ns = time.time_ns()
        self._latest_index = index
        self._writes.put(_Write(name, data, self._sequence_ns - 100 * index))

    def flush(self) -> None:
        self._writes.join()

    def close(self) -> None:
        self._writes.put(None)
        self._thread.join()

    def _name(self, pool: int, page_hash: bytes) -> str:
        return hashlib.sha256(f"{pool} ".encode() + page_hash).hexdigest() + ".kv"

    def _has(self, name: str) -> bool:
        if name in self._unwritten:
            return True
        return name not in self._unreadable and os.access(self._folder.path / name, os.R_OK)

    def _write_all(self, wake: Callable[[], None]) -> None:
        has_warned = False
        while write := self._writes.get():
            try:
                if write.data is None:
                    with suppress(FileNotFoundError):
                        os.utime(self._folder.path / write.name, ns=(write.used_ns, write.used_ns))
                else:
                    self._folder.write(write.name, write.data, write.used_ns)
            except OSError as error:
                if not has_warned:
                    _log.warning("Can't save the KV cache in %s: %s.", self._folder.path, error.strerror)
                has_warned = True
            if write.data is not None:
                self._written_bytes += len(write.data)
                self._unwritten.pop(write.name, None)
                if not self._unwritten:
                    wake()
            self._writes.task_done()


def _checksum(name: str, data: bytes | memoryview) -> bytes:
    return zlib.crc32(data, zlib.crc32(name.encode())).to_bytes(_CHECKSUM_BYTES, "little")
