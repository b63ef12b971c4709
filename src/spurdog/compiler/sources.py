"""The files that make up a checkpoint."""

from pathlib import Path

from spurdog.core.errors import ModelError
from spurdog.core.files import read_object

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
TEXT_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
"""Copied into a bundle as they are, where the checkpoint has them."""


def shard_names(index: Path) -> list[str]:
    homes = read_object(index).get("weight_map")
    if not isinstance(homes, dict) or not all(
        isinstance(name, str) and name == Path(name).name for name in homes.values()
    ):
        raise ModelError(f"{index} must have a 'weight_map' from tensors to the files beside it.")
    return sorted(set(homes.values()))


def weight_files(folder: Path) -> list[Path]:
    if (folder / SINGLE_FILE).is_file():
        return [folder / SINGLE_FILE]
    if not (folder / INDEX_FILE).is_file():
        raise ModelError(
            f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}. Only safetensors are supported."
        )
    paths = [folder / name for name in shard_names(folder / INDEX_FILE)]
    for path in paths:
        if not path.is_file():
            raise ModelError(f"{path} is missing, though {INDEX_FILE} lists it. Fetch it again.")
    return paths


def text_files(folder: Path) -> list[Path]:
    if not (folder / "tokenizer.json").is_file():
        raise ModelError(f"{folder} has no tokenizer.json. Save its tokenizer with transformers to get one.")
    return [folder / name for name in TEXT_FILES if (folder / name).is_file()]
