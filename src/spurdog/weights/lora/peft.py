"""Reads a PEFT adapter's folder."""

import logging
import math
import re
from pathlib import Path
from reprlib import repr as brief

import numpy as np

from spurdog.core.errors import ModelError
from spurdog.core.files import read_object
from spurdog.models.common.config import Config
from spurdog.models.common.family import Family
from spurdog.weights.files import ADAPTER_FILE, ADAPTER_WEIGHTS
from spurdog.weights.lora.modules import LowRank, StoredAdapter, check_module
from spurdog.weights.names import PREFIXES
from spurdog.weights.stored import StoredTensor, stored_tensors

_log = logging.getLogger(__name__)
_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
_HONOURED = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("base_model_name_or_path", "revision"),
}
# These matter only in training, or only along with a setting that is refused.
_WITHOUT_EFFECT = {
    *("task_type", "inference_mode", "auto_mapping", "peft_version", "lora_dropout", "fan_in_fan_out"),
    *(
        "megatron_core",
        "qalora_group_size",
        "eva_config",
        "runtime_config",
        "ensure_weight_tying",
        "merge_weights",
    ),
}
_NEUTRAL = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}


def read_config(folder: Path) -> Config:
    """Refuses what isn't honoured. It reads no weights."""
    path = folder / ADAPTER_FILE
    config = Config(read_object(path))
    if config.get("peft_type") != "LORA":
        raise _refused(path, "peft_type", config.get("peft_type"))
    for name, value in config.fields.items():
        if value and name not in _HONOURED | _WITHOUT_EFFECT and value not in _NEUTRAL.get(name, ()):
            raise _refused(path, name, value)
    return config


def read_peft(folder: Path, name: str, family: Family) -> StoredAdapter:
    config = read_config(folder)
    path = next((folder / each for each in ADAPTER_WEIGHTS if (folder / each).is_file()), None)
    if path is None:
        raise ModelError(f"{name} has no weights: none of {', '.join(ADAPTER_WEIGHTS)}. Save it again.")
    pairs: dict[str, dict[str, StoredTensor]] = {}
    for key, tensor in stored_tensors(path).items():
        if not (found := _TENSOR.fullmatch(key)) or not tensor.is_float:
            raise ModelError(
                f"{name} has the tensor {key:.200}, which is not a linear layer's lora_A or lora_B in "
                "floats. Merge the adapter into its base, with peft's merge_and_unload()."
            )
        pairs.setdefault(found[1], {})[found[2]] = tensor
    try:
        modules = {
            key: _module(config, name, key, pair) for key, pair in pairs.items() if _is_targeted(config, key)
        }
    except (re.error, TypeError, RecursionError) as error:
        raise ModelError(
            f"In {folder / ADAPTER_FILE}, a pattern is malformed ({error}). Correct it."
        ) from error
    except ModelError as error:
        raise ModelError(str(error).replace("In config.json", f"In {folder / ADAPTER_FILE}")) from None
    if left_out := sorted(pairs.keys() - modules.keys()):
        _log.warning(
            "Leaving out modules of %s that its config doesn't target, as PEFT does: %r and %d more.",
            *(name, left_out[0][:200], len(left_out) - 1),
        )
    return StoredAdapter(name, modules, family.tensors, PREFIXES)


def _module(config: Config, adapter: str, key: str, pair: dict[str, StoredTensor]) -> LowRank:
    if len(pair) < 2:
        raise ModelError(f"In {adapter}, {key:.200} has only one of lora_A and lora_B. Save it again.")
    a, b = (np.asarray(pair[side].read(()), np.float32) for side in "AB")
    own = Config(
        {
            name: _patterned(config, name, patterns, key)
            for name, patterns in (("r", "rank_pattern"), ("lora_alpha", "alpha_pattern"))
        }
    )
    rank = own.count("r")
    with np.errstate(all="ignore"):
        b = b * np.float32(
            (own.optional("lora_alpha") or 0) / (math.sqrt(rank) if config.flag("use_rslora") else rank)
        )
    check_module(adapter, key, a, b)
    if len(a) != rank:
        raise ModelError(
            f"In {adapter}, {key:.200} has rank {len(a)}, but {ADAPTER_FILE} says {rank}. Correct that."
        )
    return LowRank(a, b)


def _patterned(config: Config, name: str, patterns: str, key: str) -> object:
    """The first pattern that matches the end of the module's name sets its value."""
    own = config.section(patterns).fields.items()
    return next((value for each, value in own if re.fullmatch(rf"(.*\.)?({each})", key)), config.get(name, 8))


def _is_targeted(config: Config, key: str) -> bool:
    def matches(targets: str | list[str]) -> bool:
        if isinstance(targets, str):
            return targets == "all-linear" or bool(re.fullmatch(targets, key))
        return any(key == each or key.endswith(f".{each}") for each in targets)

    targets, layers = config.get("target_modules", "all-linear"), config.get("layers_to_transform", [])
    if matches(config.get("exclude_modules", [])) or not matches(targets):
        return False
    if layers == [] or isinstance(targets, str) or key in targets:
        return True
    found = (
        re.search(rf"(?:^|\.)(?:{each})\.(\d+)\.", key)
        for each in config.texts("layers_pattern") or ["[^.]*"]
    )
    number = next((int(each[each.lastindex or 0]) for each in found if each), None)
    return number in (layers if isinstance(layers, list) else [layers])


def _refused(path: Path, name: str, value: object) -> ModelError:
    return ModelError(
        f"{path} sets {name:.80} to {brief(value)}, which is not supported: only plain LoRA and rsLoRA are. "
        "Merge the adapter into its base, with peft's merge_and_unload()."
    )
