"""The files of a GGUF: the parts of a split one, and which of a repository's is meant."""

import logging
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from spurdog.core.errors import ModelError

_log = logging.getLogger(__name__)
_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_MMPROJ_FORMATS = ("f16", "bf16", "f32", "q8_0")
_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
# Those whose tensors keep their size, give or take a tenth. Smaller ones are widened, so they save nothing.
_KEPT_TAG = re.compile(
    r"(?:^|[-._/])(Q[458]_[01]|Q[456]_K(?:_[SM])?|IQ4_(?:NL|XS)|MXFP4)\.gguf$", re.IGNORECASE
)
# llama.cpp's marks of importance matrices and draft heads. Some whole models have them in their names too.
_SIDE_FILE = re.compile("imatrix|mtp-|eagle3-|dflash-|dspark-")


def gguf_parts(name: str) -> list[str]:
    """The names of all the parts of a split GGUF, given any one."""
    if not (match := _PART.search(name)) or not int(match[1]):
        return [name]
    return [f"{name[: match.start()]}-{n:05}-of-{match[1]}.gguf" for n in range(1, int(match[1]) + 1)]


def gguf_files(path: Path) -> list[Path]:
    # A link keeps its own name, by which the other parts are found.
    paths = [path.parent.resolve() / name for name in gguf_parts(path.name)]
    for part in paths:
        if not part.is_file():
            raise ModelError(f"{part} is missing, though {path.name} is one of {len(paths)} parts. Fetch it.")
    return paths


def gguf_models(names: Iterable[str], *, or_side_files: bool = False) -> dict[str, str]:
    """Each model's first file, by the name that it would have if it were whole."""
    ggufs = [name for name in names if name.endswith(".gguf") and not _is_mmproj(name)]
    models = [name for name in ggufs if not _SIDE_FILE.search(Path(name).name)]
    firsts = {gguf_parts(name)[0] for name in models or (ggufs if or_side_files else ())}
    # Where a model is there both whole and split, the whole one comes last and wins.
    return {_PART.sub(".gguf", name): name for name in sorted(firsts)}


def mmproj_files(model: str, names: Iterable[str]) -> list[str]:
    """The vision towers among `names`, those named most like the model first, and then by format."""

    def rank(name: str) -> tuple[int, int, str]:
        own = _words(name)
        quality = next((n for n, each in enumerate(_MMPROJ_FORMATS) if each in own), len(_MMPROJ_FORMATS))
        return -len((own - set(_MMPROJ_FORMATS)) & _words(model)), quality, name

    return sorted(filter(_is_mmproj, names), key=rank)


def _is_mmproj(name: str) -> bool:
    return name.endswith(".gguf") and "mmproj" in Path(name).name.lower()


def _words(name: str) -> set[str]:
    return set(re.split("[-.]", Path(name).name.lower()))


def choose_gguf(repository: str, tag: str, names: list[str]) -> list[str]:
    """The parts of the file that `tag` names, by its quantization or in full. With no tag, llama.cpp's."""
    if tag in names and tag.endswith(".gguf"):
        return gguf_parts(tag)
    models = gguf_models(names, or_side_files=bool(tag))
    if not models:
        raise ModelError(f"{repository} has no GGUF of a model. Leave out ':{tag}' to use its checkpoint.")
    found = [tag] if tag in models else _tagged(models, tag) if tag else []
    if not found and tag in ("", "latest"):
        found = next(filter(None, (_tagged(models, usual) for usual in _DEFAULT_TAGS)), list(models))
    if not found:
        raise ModelError(
            f"{repository} has no GGUF for {tag!r}. After the colon, put one of these, or the quantization "
            f"in its name: {', '.join(models)}."
        )
    if len(found) > 1:
        _log.warning("Using %s of %s. For another, put its name after a colon.", found[0], repository)
    return gguf_parts(models[found[0]])


def fitting_gguf(sizes: Mapping[str, int | None], memory: int) -> str | None:
    """The tag of the largest model whose weights would fit in `memory` bytes, by its files' sizes."""
    models, fitting = gguf_models(sizes), []
    for name, first in models.items():
        size = sum(sizes.get(part) or memory for part in gguf_parts(first))
        if (match := _KEPT_TAG.search(name)) and 1.1 * size <= memory:
            fitting.append((size, match[1] if _tagged(models, match[1]) == [name] else name))
    return max(fitting)[1] if fitting else None


def _tagged(names: Iterable[str], tag: str) -> list[str]:
    """Those that end with the tag, or else have it before a suffix such as -imat.

    llama.cpp would also take BF16 for F16, and IQ4_XS for Q4_XS. Here a tag is a whole word.
    """
    word = rf"(^|[-._/]){re.escape(tag.removesuffix('.gguf'))}"
    ending, inside = (
        [name for name in names if re.search(word + after, name, re.IGNORECASE)]
        for after in (r"\.gguf$", "[-.]")
    )
    return ending or inside
