"""Imports a checkpoint or a GGUF, local or on the Hub, into the cache as packed weights."""

import json
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from spurdog.compiler.targets import Target, host_target
from spurdog.core.bundle import MANIFEST
from spurdog.core.errors import ModelError, UnavailableError
from spurdog.core.files import read_object
from spurdog.core.layouts import PackedModel
from spurdog.core.pooling import check_modules
from spurdog.core.spec import ModelSpec
from spurdog.models import by_architecture, identify
from spurdog.store import entries
from spurdog.store.entries import Source
from spurdog.store.manifest import read_manifest, weights_size
from spurdog.store.towers import import_tower
from spurdog.weights import files
from spurdog.weights.dense import dense_paths
from spurdog.weights.gguf.files import gguf_files, gguf_models, mmproj_files

if TYPE_CHECKING:
    from spurdog.weights.gguf.header import Header
    from spurdog.weights.gguf.tensors import GgufReader
    from spurdog.weights.reader import WeightReader

_log = logging.getLogger(__name__)
_Imported = tuple[Path, str]
"""An entry of the cache, and the weight format that its source has by default."""


@dataclass(frozen=True)
class LoadOptions:
    weights: str | None
    memory: int | None
    target: Target | None
    smaller: str | None = None
    """Another quantization of the model that would fit, to suggest if this one doesn't."""

    def choose_layouts(self, default: PackedModel) -> PackedModel:
        keeps_default = self.weights is None or self.weights == default.weight_format
        model = default if keeps_default else PackedModel.preset(default.spec, self.weights or "")
        self.check(model, default)
        return model

    def check(self, model: PackedModel, default: PackedModel | None = None) -> None:
        """Refuses a model that the backend can't run, or that can't fit in memory."""
        (self.target or host_target()).backend(model)
        if self.memory is not None and (size := weights_size(model)) > self.memory:
            # A source that is int4 already keeps its own layouts.
            own = default or model
            least = weights_size(own if own.weight_format == "int4" else PackedModel.preset(own.spec, "int4"))
            other = (
                f"--weights int4, which takes {least / 1e6:,.0f} MB"
                if least <= self.memory
                else "a smaller model"
            )
            raise ModelError(
                f"This model's {model.weight_format} weights take {size / 1e6:,.0f} MB, but only "
                f"{self.memory / 1e6:,.0f} MB of memory is available. "
                f"Free some, or use {self.smaller or other}."
            )


def from_folder(folder: Path, options: LoadOptions) -> Path:
    if (folder / files.ADAPTER_FILE).exists():
        raise files.adapter_error(folder, any((folder / name).exists() for name in files.WEIGHT_FILES))
    if not (folder / "config.json").is_file():
        gguf = min(gguf_models(map(str, folder.glob("*.gguf"))).values(), default=None)
        raise ModelError(
            f"{folder} has no config.json or {MANIFEST}, so it is neither a checkpoint nor a bundle."
            + (f" For a GGUF, pass the file, such as {gguf}." if gguf else "")
        )
    source, spec = _folder_source(folder)
    # Whether the head is tied depends on the weights, so a reference saves reading them at each start.
    return _by_reference(
        (source.name, source.version), options, lambda _: _pack_checkpoint(folder, spec, source, options)
    )


def from_gguf_file(path: Path, options: LoadOptions) -> Path:
    source, paths, towers = _gguf_source(path)
    return _by_reference(
        (source.name, source.version), options, lambda _: _pack_gguf(paths, towers, source, options)
    )


def local_source(path: Path) -> Source:
    """A checkpoint folder or a GGUF, as it is now."""
    return _folder_source(path)[0] if path.is_dir() else _gguf_source(path)[0]


def _folder_source(folder: Path) -> tuple[Source, ModelSpec]:
    _, spec = identify(read_object(folder / "config.json"))
    spec = check_modules(folder, spec)
    paths = files.weight_files(folder) + dense_paths(folder, spec) + files.text_files(folder)
    paths += [folder / name for name in files.PROCESSOR_FILES if (folder / name).is_file()]
    return Source(str(folder.resolve()), _stamps(paths)), spec


def _gguf_source(path: Path) -> tuple[Source, list[Path], list[Path]]:
    """With its parts, and its vision towers."""
    paths = gguf_files(path)
    beside = (each.name for each in paths[0].parent.glob("*.gguf") if each.is_file())
    towers = [paths[0].with_name(name) for name in mmproj_files(path.name, beside)]
    return Source(str(paths[0]), _stamps(paths + towers)), paths, towers


def from_hub(model: str, options: LoadOptions) -> Path:
    """A plain id or a commit is looked up once, so later starts need no network. A branch is every time."""
    name, _, revision = model.partition("@")

    def download(outdated: Path | None) -> _Imported:
        from spurdog.store import hub

        wanted = model
        if outdated and not revision:
            # Upgrading spurdog must not update the model too.
            commit = read_manifest(outdated).fields.get("commit") or hub.downloaded_commit(name)
            wanted = f"{name}@{commit}" if commit else name
        repository = hub.Repository(wanted)
        if repository.means_gguf:
            smaller = None if options.weights else repository.gguf_that_fits(options.memory or 0)
            advised = replace(options, smaller=smaller)
            paths, commit, names = repository.download_gguf(lambda header: _check_gguf(header, advised))
            towers = repository.download_mmproj(names[0], commit)
            return _pack_gguf(paths, towers, Source(name, (commit, names), commit), options)
        folder, spec = repository.download(partial(_check_checkpoint, options))
        return _pack_checkpoint(folder, spec, Source(name, folder.name, folder.name), options)

    if re.fullmatch("([0-9a-f]{40})?", revision):
        return _by_reference(model, options, download)
    return _add_references(model.removesuffix("@main"), options, *download(None))


def _by_reference(name: object, options: LoadOptions, pack: Callable[[Path | None], _Imported]) -> Path:
    """`pack` is given the entry that an earlier importer left, if there is one."""
    if entry := entries.find_reference(name, options.weights):
        return entry
    outdated = entries.find_outdated_reference(name, options.weights)
    try:
        return _add_references(name, options, *pack(outdated))
    except UnavailableError as error:
        if not outdated:
            raise
        _log.warning(
            "Using weights that an earlier spurdog packed, so later fixes to reading this model are missing. "
            "They will be packed again once that is possible. %s",
            error,
        )
        return outdated


def _add_references(name: object, options: LoadOptions, entry: Path, default_format: str) -> Path:
    spellings = (None, default_format)
    for weights in spellings if options.weights in spellings else (options.weights,):
        entries.add_reference(name, weights, entry)
    return entry


def _stamps(paths: list[Path]) -> list[tuple[str, int, int]]:
    return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths]


def _check_checkpoint(options: LoadOptions, folder: Path, spec: ModelSpec) -> bool:
    """Whether it is quantized, if it can be run. It reads no weights."""
    from spurdog.weights.prediction import predicted_layouts

    predicted = predicted_layouts(folder)
    options.choose_layouts(predicted or PackedModel.default(spec))
    return predicted is not None


def _pack_checkpoint(folder: Path, spec: ModelSpec, source: Source, options: LoadOptions) -> _Imported:
    from spurdog.weights.checkpoint import Checkpoint
    from spurdog.weights.packing import stored_layouts
    from spurdog.weights.tokenizer import import_text_files
    from spurdog.weights.tower import checkpoint_tower

    is_quantized = _check_checkpoint(options, folder, spec)
    checkpoint = Checkpoint(folder)

    def open_source(entry: Path) -> "WeightReader":
        import_text_files(folder, checkpoint.spec, entry)
        files.record_name(source.name, entry)
        import_tower(entry, model, [partial(checkpoint_tower, folder, model.spec, checkpoint.tensors)])
        return checkpoint

    spec = checkpoint.spec
    default = stored_layouts(spec, checkpoint.stored_layout) if is_quantized else PackedModel.default(spec)
    model = options.choose_layouts(default)
    return entries.ensure_packed(source, model, model is default, open_source), default.weight_format


def _check_gguf(header: "Header", options: LoadOptions) -> tuple["GgufReader", PackedModel, str]:
    """Its reader, the layouts to give it and its default format, if it can be run. It reads no tensor."""
    from spurdog.weights.gguf.tensors import GgufReader
    from spurdog.weights.gguf.tokenizer import check_tokenizer

    reader = GgufReader(header)
    check_tokenizer(header)
    default = reader.default_layouts()
    return reader, options.choose_layouts(default), default.weight_format


def _pack_gguf(paths: list[Path], towers: list[Path], source: Source, options: LoadOptions) -> _Imported:
    from spurdog.weights.gguf.header import read_files
    from spurdog.weights.gguf.pooling import with_pooling_files
    from spurdog.weights.gguf.tokenizer import text_files
    from spurdog.weights.tower import FoundTower, gguf_tower

    header = read_files(paths)
    reader, model, default_format = _check_gguf(header, options)

    def find_tower(path: Path) -> FoundTower | None:
        return gguf_tower(read_files([path]), header, model.spec)

    def open_source(entry: Path) -> "WeightReader":
        # PEFT's names for the modules follow from the type.
        config = {"model_type": by_architecture()[header.get("general.architecture", str)].model_types[0]}
        for name, content in with_pooling_files(
            text_files(header) | {"config.json": config}, header, model.spec
        ).items():
            (entry / name).parent.mkdir(exist_ok=True)
            (entry / name).write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8")
        files.record_name(source.name, entry)
        import_tower(entry, model, [partial(find_tower, path) for path in towers])
        return reader

    return entries.ensure_packed(
        source, model, model.weight_format == default_format, open_source
    ), default_format
