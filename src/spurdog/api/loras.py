"""A model's LoRA adapters, by name."""

import hashlib
import os
import threading
from collections.abc import Mapping
from pathlib import Path

from spurdog.core.bundle import Bundle
from spurdog.core.errors import ConfigError, RequestError
from spurdog.core.lora import Adapter
from spurdog.runtime.adapters import AdapterPool

MAX_NAME_CHARS = 256


class Loras:
    """Any thread may use it. A request keeps the adapter that it was submitted with."""

    def __init__(self, bundle: Bundle | None = None, pool: AdapterPool | None = None) -> None:
        self._bundle, self._pool, self._lock = bundle, pool, threading.Lock()
        self._loaded: dict[str, Adapter] = {}
        self.is_enabled = False
        """Whether adapters may be added by name."""
        self.default: Adapter | None = None
        """Set if the model was given as an adapter."""

    @property
    def size(self) -> int:
        return self._pool.buffer.size if self._pool else 0

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._loaded)

    def load(self, name: str, adapter: str | Path, replace: bool = False, found: Path | None = None) -> None:
        """`found` is what `find` gave, if it has been called."""
        if not self.is_enabled:
            raise ConfigError("This model takes no adapters. Start it with enable_lora=True.")
        self._check_free(check_name(name), replace)
        loaded = self._read(name, adapter, found or find(adapter))
        with self._lock:
            self._check_free(name, replace)
            self._loaded[name] = loaded

    def load_default(self, adapter: str | Path, found: Path) -> None:
        self.default = self._read("", adapter, found)

    def unload(self, name: str) -> None:
        with self._lock:
            self.get(name)
            del self._loaded[name]

    def get(self, name: object) -> Adapter:
        if found := isinstance(name, str) and self._loaded.get(name):
            return found
        known = f"These are: {', '.join(self.names):.2000}." if self._loaded else "None is loaded."
        raise RequestError(
            f"There is no LoRA adapter named {name!r:.200}. {known}", param="lora", code="model_not_found"
        )

    def _read(self, name: str, adapter: str | Path, found: Path) -> Adapter:
        from spurdog.store.adapters import read_adapter

        assert self._bundle and self._pool
        words = read_adapter(found, os.fspath(adapter), self._bundle)
        return self._pool.add(f"{hashlib.sha256(words.data).hexdigest()} {name}", words)

    def _check_free(self, name: str, replace: bool) -> None:
        if name in self._loaded and not replace:
            raise ConfigError(
                f"An adapter named {name!r} is loaded already. Unload it, or choose another name."
            )


def check_name(name: object) -> str:
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= MAX_NAME_CHARS):
        raise ConfigError(
            f"An adapter's name must be 1 to {MAX_NAME_CHARS} printable characters, not {name!r:.300}."
        )
    return name


def find(adapter: object) -> Path:
    from spurdog.store.adapters import find_adapter

    if not isinstance(adapter, str | os.PathLike):
        raise ConfigError(f"An adapter must be a path or a Hub id, not {type(adapter).__name__}.")
    return find_adapter(adapter if isinstance(adapter, str) else Path(adapter))


def find_all(loras: object) -> dict[str, tuple[str | Path, Path]]:
    """It precedes the base's download, so that a mistake is reported at once."""
    if not isinstance(loras, Mapping):
        raise ConfigError(f"loras must be a dict from names to adapters, not {type(loras).__name__}.")
    return {check_name(name): (adapter, find(adapter)) for name, adapter in loras.items()}
