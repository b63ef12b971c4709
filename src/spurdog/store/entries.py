"""Packed weights in the cache: their keys, the references that lead to them, and replacing outdated ones."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from spurdog.core.bundle import MANIFEST, VISION, WEIGHTS
from spurdog.core.errors import ModelError
from spurdog.core.layouts import PackedModel
from spurdog.store import cache, checksums, inventory
from spurdog.store.manifest import layout_fields, read_manifest, read_whole, weights_size, write_manifest

if TYPE_CHECKING:
    from spurdog.weights.reader import WeightReader

IMPORTER_VERSION = 6
"""Raise it when a checkpoint would be read or packed differently. Cached models are then packed again."""


@dataclass(frozen=True)
class Source:
    name: str
    """A Hub id or a path."""
    version: object
    """Changes when its files do."""
    commit: str | None = None
    """On the Hub."""


def ensure_packed(
    source: Source, model: PackedModel, is_default: bool, open_source: "Callable[[Path], WeightReader]"
) -> Path:
    """`open_source` writes the text files into a folder, and gives the weights."""

    def build(folder: Path) -> None:
        from spurdog.weights.packing import widened_types, write_weights

        reader = open_source(folder)
        whole = PackedModel(reader.spec, model.layouts)
        cache.require_space(folder, weights_size(whole))
        write_weights(reader, whole, folder / WEIGHTS)
        origin = {"source": source.name, "source_key": cache.key_of(source.name, source.version)}
        # Asking for another format widens on purpose.
        widened = widened_types(reader, whole) if is_default else {}
        write_manifest(
            folder, whole, **origin, commit=source.commit, importer_version=IMPORTER_VERSION, widened=widened
        )

    key = cache.key_of(source.name, source.version, layout_fields(model), IMPORTER_VERSION)
    entry = cache.root() / "weights" / key
    if not _is_whole(entry):
        cache.ensure(entry, _is_whole, build)
        _remove_outdated(source, model.weight_format)
    return entry


def find_reference(name: object, weights: str | None) -> Path | None:
    """The entry that `name` led to before. It saves asking the Hub for a commit, or opening a GGUF."""
    return _follow(name, weights, IMPORTER_VERSION)


def find_outdated_reference(name: object, weights: str | None) -> Path | None:
    """The newest that an earlier importer left."""
    found = (_follow(name, weights, version) for version in range(IMPORTER_VERSION - 1, 0, -1))
    return next(filter(None, found), None)


def add_reference(name: object, weights: str | None, entry: Path) -> None:
    # A reference that is lost or torn costs only another lookup.
    with contextlib.suppress(OSError):
        path = _reference(name, weights, IMPORTER_VERSION)
        path.parent.mkdir(exist_ok=True)
        path.write_text(entry.name)


def referenced_folder(name: str, weights: str | None) -> Path | None:
    """The entry that a Hub id leads to, unchecked."""
    with contextlib.suppress(OSError, ValueError):
        return cache.root() / "weights" / _reference(name, weights, IMPORTER_VERSION).read_text()
    return None


def referenced_names() -> set[str]:
    """Of the entries that any name leads to."""
    return {path.read_text(errors="replace") for path in (cache.root() / "references").glob("*")}


def is_copy_of(source: Source, entry: Path) -> bool:
    """Whether it was packed from the very same files."""
    fields = read_manifest(entry).fields
    if "importer_version" not in fields:
        return entry.name == cache.key_of(source.name, source.version, fields["layout"])
    return fields.get("source_key") == cache.key_of(source.name, source.version)


def _reference(name: object, weights: str | None, version: int) -> Path:
    parts = (name, weights) if version == 1 else (name, weights, version)
    return cache.root() / "references" / cache.key_of(*parts)


def _follow(name: object, weights: str | None, version: int) -> Path | None:
    with contextlib.suppress(OSError, ValueError):
        entry = cache.root() / "weights" / _reference(name, weights, version).read_text()
        if _is_whole(entry):
            return entry
    return None


def _remove_outdated(source: Source, weight_format: str) -> None:
    """Removes what earlier importers made of the very same files, or each upgrade would double the cache."""
    for cached in inventory.cached_models():
        if (cached.source, cached.weights) != (source.name, weight_format):
            continue
        with contextlib.suppress(ModelError, OSError, TypeError):
            fields = read_manifest(cached.folder).fields
            if is_copy_of(source, cached.folder) and fields.get("importer_version", 1) < IMPORTER_VERSION:
                inventory.remove(cached.folder)


def _is_whole(folder: Path) -> bool:
    """Reading the weights takes seconds, so they are checked only if they were written after the manifest."""
    try:
        fields = read_whole(folder).fields
        weights = [name for name in (WEIGHTS, f"{VISION}/{WEIGHTS}") if (folder / name).exists()]
        written = max((folder / name).stat().st_mtime_ns for name in weights)
        is_newer = written > (folder / MANIFEST).stat().st_mtime_ns
        if checksums.changed_files(folder, fields, skip=() if is_newer else weights):
            return False
    except (ModelError, OSError):
        return False
    if is_newer:
        with contextlib.suppress(OSError):
            (folder / MANIFEST).touch()
    return True
