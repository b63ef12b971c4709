"""One file for each model family. A family is found by its `FAMILY`, so adding the file is enough."""

import functools
import pkgutil
from collections.abc import Mapping
from importlib import import_module
from reprlib import repr as brief
from types import MappingProxyType
from typing import Any

from spurdog.core.errors import ModelError
from spurdog.core.spec import ModelSpec
from spurdog.models.common.classifier import with_score
from spurdog.models.common.config import Config
from spurdog.models.common.family import Family
from spurdog.models.common.variants import check_class, check_storage

_TIED = "tie_word_embeddings"


@functools.cache
def families() -> Mapping[str, Family]:
    """By `model_type`."""
    names = (module.name for module in pkgutil.iter_modules(__path__) if not module.ispkg)
    found: list[Family] = [import_module(f"{__name__}.{name}").FAMILY for name in names]
    return MappingProxyType({name: each for each in found for name in (*each.model_types, *each.wrappers)})


def identify(fields: Mapping[str, Any]) -> tuple[Family, ModelSpec]:
    """The family and the spec that a `config.json` describes. Of a multimodal model, it is the text model."""
    config = Config(fields)
    check_storage(config)
    name = config.get("model_type")
    family = _family(name)
    if name in family.wrappers:
        check_storage(text := config.section("text_config"))
        # The head belongs to the outer model, so its config can tie it whatever the text model's says.
        fields = {**text.fields, **({_TIED: True} if config.flag(_TIED, family.wrappers[name]) else {})}
        family = _family(text.get("model_type", name))
    if fields.get("per_layer_config") and not family.reads_per_layer_config:
        raise ModelError("config.json sets per_layer_config, which is not supported. Use another model.")
    try:
        spec = with_score(config, family.read_spec(family.with_defaults(fields)))
    except (ValueError, ArithmeticError) as error:
        raise ModelError(f"In config.json, a value is out of range: {error}.") from error
    check_class(config, spec)
    return family, spec


def family_of(fields: Mapping[str, Any]) -> Family:
    """It reads only the types, so a bundle's config.json will do. With none, it is Llama's."""
    config = Config(fields)
    name = config.get("model_type", "llama")
    is_wrapper = name in _family(name).wrappers
    return _family(config.section("text_config").get("model_type", name) if is_wrapper else name)


def by_architecture() -> dict[str, Family]:
    """By llama.cpp's names."""
    return {
        name: family for family in families().values() if family.gguf for name in family.gguf.architectures
    }


def _family(name: object) -> Family:
    if not isinstance(name, str) or name not in families():
        listed = ", ".join(each for each in sorted(families()) if not each.endswith("_text"))
        raise ModelError(f"The model type {brief(name)} is not supported. These are: {listed}.")
    return families()[name]
