"""From what a user calls a model (a Hub id, a checkpoint folder or a bundle folder) to a bundle."""

import contextlib
import json
import os
import re
import shutil
from dataclasses import asdict, replace
from pathlib import Path

from spurdog.compiler import archive, cache, layouts, sources
from spurdog.compiler.families import identify
from spurdog.compiler.layouts import Layout
from spurdog.compiler.programs import program_for
from spurdog.compiler.targets import Target, host_targets
from spurdog.core.bundle import FORMAT_VERSION, MANIFEST, PROGRAM, WEIGHTS, Bundle, Manifest
from spurdog.core.errors import ConfigError, ModelError
from spurdog.core.files import read_object
from spurdog.core.shape import Shape


def prepare(model: str | Path, weights: str | None = None, target: Target | None = None) -> Bundle:
    """Downloads, packs and compiles whatever isn't cached. A user's own folder is never written to."""
    folder = _packed(model, layouts.layout_for(weights or "int8"))
    shape, layout = _read_packed(folder)
    if weights not in (None, layout.format):
        raise ConfigError(
            f"{folder} has {layout.format} weights. For {weights}, compile its checkpoint again."
        )
    program, path = program_for(shape, layout, target or _default_target(folder), folder)
    return Bundle(Manifest(shape, layout.name, program), path, folder / WEIGHTS, folder)


def export(model: str | Path, out: Path, weights: str | None = None, target: Target | None = None) -> Bundle:
    """Writes a bundle that stands alone into `out`, which must be new or empty."""
    out = out.resolve()
    try:
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise ModelError(f"{out} exists and is not an empty folder. Remove it, or choose another.")
        bundle = prepare(model, weights, target)
        with cache.staged(out, out.with_name(f".{out.name}.{os.getpid()}.partial")) as folder:
            cache.require_space(folder, bundle.weights.stat().st_size)
            for path in (bundle.program, bundle.weights, *sources.text_files(bundle.text)):
                shutil.copyfile(path, folder / path.name)
            (folder / MANIFEST).write_text(
                replace(bundle.manifest, pinned_target=target.name if target else None).to_json()
            )
    except OSError as error:
        raise ModelError(
            f"Can't write {out}: {error.strerror or error}. Make room, or choose another folder."
        ) from error
    return Bundle(bundle.manifest, out / PROGRAM, out / WEIGHTS, out)


def _default_target(folder: Path) -> Target:
    """The one that the bundle's maker asked for, if it runs here. Otherwise the fastest."""
    pinned, targets = read_object(folder / MANIFEST).get("pinned_target"), host_targets()
    return next((target for target in targets if target.name == pinned), targets[0])


def _packed(model: str | Path, layout: Layout) -> Path:
    """A folder with the model's manifest, packed weights and text files."""
    folder = Path(os.path.expanduser(model))  # noqa: PTH111  (leaves an unknown "~name" alone)
    try:
        if (folder / WEIGHTS).is_file() or ((folder / MANIFEST).is_file() and (folder / PROGRAM).is_file()):
            return folder
        if model and folder.is_dir():
            return _pack(folder, layout, str(folder.resolve()), _stamps(folder))
        if folder.is_file():
            raise ModelError(
                f"{folder} is a file. Pass the folder of a safetensors checkpoint or of a bundle."
            )
    except OSError as error:
        raise ModelError(f"Can't read {error.filename or folder}: {error.strerror}.") from error
    if isinstance(model, Path) or model.startswith((".", "/", "~")):
        raise ModelError(f"There is no folder {folder}. Check the path.")
    return _from_hub(model, layout)


def _stamps(folder: Path) -> list[tuple[str, int, int]]:
    """Changes when any of a checkpoint's files does."""
    if not (folder / "config.json").is_file():
        raise ModelError(
            f"{folder} has no config.json or {MANIFEST}, so it is neither a checkpoint nor a bundle."
        )
    identify(read_object(folder / "config.json"))
    paths = sources.weight_files(folder) + sources.text_files(folder)
    return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths]


def _from_hub(model: str, layout: Layout) -> Path:
    """A plain id or a commit is looked up once, so later starts need no network. A branch is every time."""
    repository, _, revision = model.partition("@")

    def reference(name: str) -> Path:
        return cache.root() / "references" / cache.key_of(name, layout.name)

    if not revision or re.fullmatch("[0-9a-f]{40}", revision):
        with contextlib.suppress(OSError, ValueError):
            entry = cache.root() / "weights" / reference(model).read_text()
            if _is_whole(entry):
                return entry
    from spurdog.compiler.hub import download

    folder = download(model)
    entry = _pack(folder, layout, repository, folder.name)
    # A reference that is lost or torn costs only another look at the Hub.
    with contextlib.suppress(OSError):
        path = reference(model.removesuffix("@main"))
        path.parent.mkdir(exist_ok=True)
        path.write_text(entry.name)
    return entry


def _pack(folder: Path, layout: Layout, source: str, version: object) -> Path:
    def build(entry: Path) -> None:
        from spurdog.compiler.checkpoint import Checkpoint
        from spurdog.compiler.packing import write_weights

        checkpoint = Checkpoint(folder)
        for path in sources.text_files(folder):
            shutil.copyfile(path, entry / path.name)
        cache.require_space(entry, _weights_size(checkpoint.shape, layout))
        write_weights(checkpoint, layout, entry / WEIGHTS)
        fields = {
            "format_version": FORMAT_VERSION,
            "source": source,
            "shape": asdict(checkpoint.shape),
            "layout": layout.name,
        }
        (entry / MANIFEST).write_text(json.dumps(fields, indent=2))

    return cache.ensure(
        cache.root() / "weights" / cache.key_of(source, version, layout.name), _is_whole, build
    )


def _weights_size(shape: Shape, layout: Layout) -> int:
    return archive.file_size(dict(layouts.parameters(shape, layout)))


def _is_whole(folder: Path) -> bool:
    try:
        _read_packed(folder)
    except ModelError:
        return False
    return True


def _read_packed(folder: Path) -> tuple[Shape, Layout]:
    path, again = folder / MANIFEST, "Copy or compile the bundle again."
    fields = read_object(path)
    version, name = fields.get("format_version"), fields.get("layout")
    if type(version) is not int or not isinstance(name, str):
        raise ModelError(f"{path} is not a spurdog manifest. {again}")
    if version > FORMAT_VERSION or not (layout := layouts.layout_named(name)):
        raise ModelError(
            f"{folder} has format {version} and layout {name!r}, which are too new. Upgrade spurdog."
        )
    try:
        shape = Shape.from_json(fields["shape"])
        expected = _weights_size(shape, layout)
    except (KeyError, TypeError, ValueError) as error:
        raise ModelError(f"The shape in {path} is damaged ({error}). {again}") from error
    found = (folder / WEIGHTS).stat().st_size if (folder / WEIGHTS).is_file() else 0
    if found != expected:
        raise ModelError(f"{folder / WEIGHTS} has {found:,} bytes but should have {expected:,}. {again}")
    sources.text_files(folder)
    return shape, layout
