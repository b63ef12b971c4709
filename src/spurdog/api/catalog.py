"""The cached models, each under one name."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from spurdog.api.details import read_details
from spurdog.core.bundle import MANIFEST
from spurdog.core.errors import ModelError
from spurdog.core.files import read_object
from spurdog.core.layouts import WEIGHT_FORMATS
from spurdog.core.outputs import ModelDetails
from spurdog.store import cache, entries
from spurdog.store.importing import LoadOptions
from spurdog.store.inventory import Cached
from spurdog.store.prepare import packed_folder
from spurdog.store.pruning import why_stale


class Entry(NamedTuple):
    details: ModelDetails
    cached: Cached

    def current_folder(self) -> Path:
        """A local source that has changed is packed again. Nothing is ever downloaded."""
        source, weights = Path(self.cached.source), self.cached.weights
        if source.is_absolute() and source.exists() and why_stale(self.cached):
            return packed_folder(
                source, LoadOptions(weights if weights in WEIGHT_FORMATS else None, None, None)
            )
        return self.cached.folder


def list_entries(weights: str | None) -> dict[str, Entry]:
    """A source's name goes to its copy with those weights, or its usual one. Others are `source:weights`."""
    by_source: dict[str, list[Entry]] = defaultdict(list)
    for folder in (cache.root() / "weights").glob("*"):
        with suppress(ModelError, OSError):
            if not folder.suffix:
                entry = _read(folder, (folder / MANIFEST).stat().st_mtime_ns)
                by_source[entry.cached.source].append(entry)

    def rank(entry: Entry) -> tuple[object, ...]:
        source, own, folder = entry.cached.source, entry.cached.weights, entry.cached.folder
        usual, latest = (folder == entries.referenced_folder(source, each) for each in (None, own))
        return own == weights, usual, own == "int8", latest, entry.details.modified

    named: dict[str, Entry] = {}
    for source, copies in sorted(by_source.items()):
        first, *others = sorted(copies, key=rank, reverse=True)
        named[source] = first
        for entry in others:
            if entry.cached.weights != first.cached.weights:
                name = f"{source}:{entry.cached.weights}"
                named.setdefault(name, entry._replace(details=replace(entry.details, name=name)))
    return named


@lru_cache(1024)
def _read(folder: Path, written_ns: int) -> Entry:
    details = read_details(str(read_object(folder / MANIFEST).get("source")), folder)
    return Entry(details, Cached(folder, details.name, details.weights, details.weight_bytes))
