"""Digests of the source that builds programs."""

import functools
import hashlib
from collections.abc import Iterator
from importlib import resources
from importlib.resources.abc import Traversable


@functools.cache
def compiler_digest() -> str:
    """Covers all that the compiler may import, so no change to a kernel leaves a stale program in use."""
    package = resources.files("spurdog")
    return source_digest(*(package / name for name in ("compiler", "core")))


def source_digest(*folders: Traversable) -> str:
    def sources(folder: Traversable) -> Iterator[bytes]:
        for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
            if entry.is_dir():
                yield from sources(entry)
            elif entry.name.endswith((".py", ".json")):
                yield entry.read_bytes()

    return hashlib.sha256(b"\0".join(text for folder in folders for text in sources(folder))).hexdigest()
