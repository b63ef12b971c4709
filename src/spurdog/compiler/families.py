"""Model families: how each one's configuration and tensor names map to the shared kernels."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from spurdog.compiler.config import Config
from spurdog.compiler.rope import read_rope
from spurdog.core.errors import ModelError
from spurdog.core.shape import Rope, Shape


@dataclass(frozen=True)
class Family:
    read_shape: Callable[[Config], Shape]
    tensors: Mapping[str, str]
    """The checkpoint's module for each role. `{}` stands for the layer's number."""


def _llama_shape(config: Config) -> Shape:
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise ModelError(f"The activation {activation!r} is not supported. Llama models use 'silu'.")
    width, heads = config.count("hidden_size"), config.count("num_attention_heads")
    head_size, max_context = (
        config.count("head_dim", width // heads),
        config.count("max_position_embeddings", 2048),
    )
    frequencies, gain = read_rope(config, head_size, max_context)
    return Shape(
        vocab_size=config.count("vocab_size"),
        max_context=max_context,
        layers=config.count("num_hidden_layers"),
        width=width,
        hidden=config.count("intermediate_size"),
        heads=heads,
        kv_heads=config.count("num_key_value_heads", heads),
        head_size=head_size,
        norm_eps=config.number("rms_norm_eps", 1e-6),
        attention_scale=head_size**-0.5,
        ropes=(Rope(frequencies, gain),),
        layer_ropes=(0,) * config.count("num_hidden_layers"),
        windows=(0,) * config.count("num_hidden_layers"),
        tied_embedding=config.flag("tie_word_embeddings"),
        qkv_bias=config.flag("attention_bias"),
        output_bias=config.flag("attention_bias"),
        mlp_bias=config.flag("mlp_bias"),
    )


LLAMA = Family(
    _llama_shape,
    {
        "embedding": "model.embed_tokens",
        "attention_norm": "model.layers.{}.input_layernorm",
        "query": "model.layers.{}.self_attn.q_proj",
        "key": "model.layers.{}.self_attn.k_proj",
        "value": "model.layers.{}.self_attn.v_proj",
        "output": "model.layers.{}.self_attn.o_proj",
        "mlp_norm": "model.layers.{}.post_attention_layernorm",
        "gate": "model.layers.{}.mlp.gate_proj",
        "up": "model.layers.{}.mlp.up_proj",
        "down": "model.layers.{}.mlp.down_proj",
        "final_norm": "model.norm",
        "head": "lm_head",
    },
)

FAMILIES = MappingProxyType({"llama": LLAMA})


def identify(fields: Mapping[str, Any]) -> tuple[Family, Shape]:
    """The family and shape that a `config.json` describes."""
    config = Config(fields)
    name = config.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        raise ModelError(f"The model type {name!r} is not supported. These are: {', '.join(FAMILIES)}.")
    if config.get("quantization_config"):
        raise ModelError(
            "Quantized checkpoints are not supported. Use the original, which spurdog quantizes itself."
        )
    shape = FAMILIES[name].read_shape(config)
    if shape.heads % shape.kv_heads:
        raise ModelError(
            f"In config.json, {shape.kv_heads} key-value heads can't serve {shape.heads} heads evenly."
        )
    if shape.head_size % 2:
        raise ModelError(f"In config.json, the head size is {shape.head_size}, but RoPE needs an even one.")
    return FAMILIES[name], shape
