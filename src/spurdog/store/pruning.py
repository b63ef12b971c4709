"""Finds the copies in the cache that their sources no longer lead to. It uses no network."""

from pathlib import Path

from spurdog.core.errors import ModelError
from spurdog.store import entries, importing
from spurdog.store.inventory import Cached


def why_stale(model: Cached) -> str | None:
    if not model.is_complete:
        return "it is incomplete"
    if not (path := Path(model.source)).is_absolute():
        return None if model.folder.name in entries.referenced_names() else "a newer commit replaced it"
    try:
        path.stat()
        return (
            None
            if entries.is_copy_of(importing.local_source(path), model.folder)
            else "its source has changed"
        )
    except (FileNotFoundError, NotADirectoryError):
        return "its source has gone"
    except OSError:  # It can't be read just now, so nothing is known.
        return None
    except ModelError as error:
        return None if isinstance(error.__cause__, PermissionError) else "its source has changed"
