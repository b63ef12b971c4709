"""The files that make up a checkpoint."""

import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from reprlib import repr as brief
from typing import Any

from spurdog.core.errors import ModelError
from spurdog.core.files import read_object, read_optional_object
from spurdog.core.pooling import POOLING_FILES, QWEN3_RERANKER, is_qwen3_reranker

ADAPTER_FILE = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
MODELOPT_FILE = "hf_quant_config.json"
# The first that exists is used, as in transformers.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
TEXT_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
    *POOLING_FILES,
)
"""Glob patterns. Copied into a bundle, where the checkpoint has them."""


class IsAdapterError(ModelError):
    """What was given as a model is a PEFT adapter."""


def adapter_error(model: object, has_weights: bool) -> ModelError:
    if has_weights:
        return ModelError(
            f"{model} has both a model's weights and {ADAPTER_FILE}, so it is unclear whether the adapter "
            f"has been merged. If it has, use a copy without {ADAPTER_FILE}. Otherwise keep the two apart."
        )
    return IsAdapterError(
        f"{model} is a LoRA adapter, not a whole model. Use its base here, and serve that with --lora."
    )


def main_weight_file(model: object, config: Mapping[str, Any], exists: Callable[[str], bool]) -> str:
    """The file that has the weights, or the index that lists their shards."""
    named = config.get("transformers_weights")
    if named is not None and not (
        _is_plain(named) and named.removesuffix(".index.json").endswith(".safetensors")
    ):
        raise ModelError(
            f"In config.json, transformers_weights is {brief(named)}. "
            "It must name a safetensors file beside it."
        )
    names = (named,) if named else WEIGHT_FILES
    if found := next(filter(exists, names), None):
        return found
    raise ModelError(f"{model} has no weights: none of {', '.join(names)}. Pass a checkpoint or a GGUF.")


def is_index(name: str) -> bool:
    return name.endswith(".index.json")


def shard_names(index: Path) -> list[str]:
    homes = read_object(index).get("weight_map")
    if not isinstance(homes, dict) or not all(map(_is_plain, homes.values())):
        raise ModelError(f"{index} must have a 'weight_map' from tensors to the files beside it.")
    return sorted(set(homes.values()))


def _is_plain(name: object) -> bool:
    return isinstance(name, str) and name == Path(name).name and name.isprintable() and len(name) < 200


def weight_files(folder: Path) -> list[Path]:
    config = read_object(folder / "config.json")
    main = main_weight_file(folder, config, lambda name: (folder / name).is_file())
    paths = [folder / name for name in (shard_names(folder / main) if is_index(main) else [main])]
    for path in paths:
        if not path.is_file():
            raise ModelError(f"{path} is missing, though {main} lists it. Fetch it again.")
    return paths


def text_files(folder: Path) -> list[Path]:
    if not (folder / "tokenizer.json").is_file():
        raise ModelError(f"{folder} has no tokenizer.json. Save its tokenizer with transformers to get one.")
    return [path for pattern in TEXT_FILES for path in sorted(folder.glob(pattern)) if path.is_file()]


def record_name(name: str, entry: Path) -> None:
    """A model that is known only by its name must still be known in a bundle that has another."""
    if is_qwen3_reranker(name, entry):
        config = read_optional_object(entry / "config.json") | {"_name_or_path": QWEN3_RERANKER}
        (entry / "config.json").write_text(json.dumps(config), encoding="utf-8")


def copy_text_files(folder: Path, to: Path) -> None:
    for path in text_files(folder):
        copy = to / path.relative_to(folder)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)
