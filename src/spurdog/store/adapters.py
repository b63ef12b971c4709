"""From what a user calls a LoRA adapter (a folder, a GGUF or a Hub id) to its packed weights."""

import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from spurdog.core.bundle import Bundle
from spurdog.core.errors import ModelError
from spurdog.core.files import read_optional_object
from spurdog.models import family_of
from spurdog.store.hub import Repository
from spurdog.weights.files import ADAPTER_FILE
from spurdog.weights.lora.gguf import read_gguf_adapter
from spurdog.weights.lora.modules import match_modules
from spurdog.weights.lora.packing import pack_adapter
from spurdog.weights.lora.peft import read_config, read_peft


def find_adapter(adapter: str | Path) -> Path:
    """A PEFT folder whose config can be honoured, or a file."""
    path = Path(os.path.expanduser(adapter))  # noqa: PTH111  (leaves an unknown "~name" alone)
    try:
        if path.is_file():
            return path
        if adapter and path.is_dir():
            if not (path / ADAPTER_FILE).is_file():
                raise ModelError(
                    f"{path} has no {ADAPTER_FILE}. Give PEFT's folder, or a GGUF adapter's file."
                )
            read_config(path)
            return path
    except (OSError, ValueError) as error:
        raise ModelError(f"Can't read {path!s:.200}: {error}.") from error
    if isinstance(adapter, Path) or adapter.startswith((".", "/", "~")) or "/" not in adapter:
        raise ModelError(f"There is no adapter at {path}. Check the path, or for the Hub write owner/name.")
    return Repository(adapter).download_adapter(read_config)


def base_of(folder: Path) -> str:
    config = read_config(folder)
    base, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not isinstance(base, str) or not base:
        raise ModelError(
            f"{folder / ADAPTER_FILE} names no base model. Serve that, with --lora NAME={folder}."
        )
    return f"{base}@{revision}" if revision and not Path(base).exists() else base


def read_adapter(path: Path, name: str, bundle: Bundle) -> NDArray[np.int32]:
    """`name` is for messages."""
    try:
        if path.is_dir():
            stored = read_peft(path, name, family_of(read_optional_object(bundle.text / "config.json")))
        else:
            stored = read_gguf_adapter(path, name)
    except OSError as error:
        raise ModelError(f"Can't read {error.filename or path}: {error.strerror}.") from error
    model = bundle.model.without_mtp
    return pack_adapter(model, match_modules(stored, model.spec), bool(bundle.program.interface.recording))
