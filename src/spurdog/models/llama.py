"""Llama 2 and 3, and models such as SmolLM2 that reuse their architecture."""

from spurdog.core.spec import ModelSpec
from spurdog.models.common.config import Config
from spurdog.models.common.decoder import (
    LLAMA_TENSORS,
    decoder,
    default_sizes,
    num_layers,
    pre_norm,
    read_attention,
    read_mlp,
)
from spurdog.models.common.family import Family, Gguf


def llama(config: Config) -> ModelSpec:
    attention = read_attention(config, bias=config.flag("attention_bias"))
    layer = pre_norm(config, attention, read_mlp(config, bias=config.flag("mlp_bias")))
    return decoder(config, [layer] * num_layers(config))


def _from_gguf(metadata: Config) -> dict[str, str]:
    """Mistral's and Mixtral's GGUFs say "llama" too, and Mistral's spec covers Llama."""
    return {"model_type": "mixtral" if metadata.get("expert_count") else "mistral"}


_GGUF = Gguf("llama", _from_gguf, interleaved_rope=True)
DEFAULTS = default_sizes(32_000, 4096, 11_008, 32, 32)
FAMILY = Family(("llama",), llama, LLAMA_TENSORS, DEFAULTS, _GGUF, {"idefics3": False, "smolvlm": False})
