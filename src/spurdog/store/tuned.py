"""The tiles that `spurdog tune` measured, which are kept for each card and model."""

import json
from dataclasses import replace
from pathlib import Path

from spurdog.compiler.backends.triton_gpu.tiles import Table, read_table
from spurdog.compiler.targets import Target, triton_target
from spurdog.core.layouts import PackedModel
from spurdog.core.recording import triton_version
from spurdog.store import cache
from spurdog.store.manifest import layout_fields, spec_fields
from spurdog.store.sources import compiler_digest

_FILE = "tiles.json"


def save_tiles(model: PackedModel, target: Target, table: Table) -> Path:
    entry, text = _entry(model, target), json.dumps(table)

    def is_saved(folder: Path) -> bool:
        return (folder / _FILE).is_file() and (folder / _FILE).read_bytes() == text.encode()

    def save(folder: Path) -> None:
        (folder / _FILE).write_text(text)

    return cache.ensure(entry, is_saved, save) / _FILE


def with_tuned_tiles(model: PackedModel, target: Target) -> Target:
    if not target.tiles or target.tiles.trials:
        return target
    try:
        table = read_table((_entry(model, target) / _FILE).read_text())
    except (OSError, ValueError, TypeError, AttributeError):
        return target
    return replace(triton_target(target.driver, replace(target.tiles, tuned=table)), card=target.card)


def _entry(model: PackedModel, target: Target) -> Path:
    """A tile's bits were checked for just these kernels."""
    model_fields = spec_fields(model.spec), layout_fields(model)
    return (
        cache.root() / "tiles" / cache.key_of(target.card, *model_fields, triton_version(), compiler_digest())
    )
