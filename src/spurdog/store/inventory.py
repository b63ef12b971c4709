"""Lists and removes what the cache holds."""

import contextlib
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from spurdog.core.bundle import MANIFEST
from spurdog.core.errors import ModelError
from spurdog.core.files import read_object
from spurdog.store import cache, checksums
from spurdog.store.manifest import read_manifest, read_whole


@dataclass(frozen=True)
class Cached:
    folder: Path
    source: str
    """A Hub id or a path."""
    weights: str
    size: int

    @property
    def id(self) -> str:
        return self.folder.name[:8]

    @property
    def is_complete(self) -> bool:
        return self.weights != "?" and self.folder.suffix != ".partial"


def hub_id(name: str) -> str:
    """From Ollama's spelling, such as hf.co/owner/name:Q4_K_M, or a model's URL."""
    return re.sub(r"^(https://)?(hf|huggingface)\.co/|:latest$", "", name)


def cached_models() -> list[Cached]:
    """With those that are damaged or were left half-built, since they take room too."""
    found = []
    for folder in _entries("weights"):
        source, weights = "(incomplete)", "?"
        with contextlib.suppress(ModelError):
            source = str(read_object(folder / MANIFEST).get("source", source))
            weights = read_manifest(folder).model.weight_format
        with contextlib.suppress(FileNotFoundError):  # Another process has just moved it.
            size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
            found.append(Cached(folder, source, weights, size))
    return sorted(found, key=lambda model: (model.source, model.weights))


def find(name: str) -> list[Cached]:
    """Every copy of a model, or the one with an id."""
    path = Path(name).expanduser()
    names = {hub_id(name), str(path.resolve()), str(path.parent.resolve() / path.name)} if name else set()
    found = [model for model in cached_models() if model.source in names or model.id == name]
    if not found:
        raise ModelError(f"{name!r} is not in the cache. `spurdog models` lists what is.")
    return found


def verify(folder: Path) -> bool:
    """Reads a whole bundle or entry. Raises `ModelError` if it is damaged, and says if it has checksums."""
    fields = read_whole(folder).fields
    if changed := checksums.changed_files(folder, fields):
        raise ModelError(f"In {folder}, these no longer match their checksums: {', '.join(changed):.500}.")
    return bool(checksums.recorded(fields))


def remove(folder: Path) -> None:
    """Waits for a process that is building it."""
    with cache.locked(folder.with_suffix("")):
        if folder.exists():
            shutil.rmtree(folder)


def remove_programs() -> None:
    """Models share them, so they outlive any one."""
    for folder in _entries("programs") + _entries("exports") + _entries("tiles"):
        remove(folder)


def _entries(kind: str) -> list[Path]:
    return [path for path in (cache.root() / kind).glob("*") if path.is_dir()]
