"""What a vision tower's file declares, and the parts that most have."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from spurdog.core.images import MAX_PATCHES, Floats
from spurdog.core.parameters import Tensor
from spurdog.core.spec import Attention, Block, Layer, Mlp, ModelSpec, Norm, Projector, Rope
from spurdog.models.common.config import Config
from spurdog.models.common.decoder import head_dim, num_layers, read_activation

Get = Callable[[str], Floats]
"""Reads a whole tensor by its name."""
Reader = Callable[[Get, Tensor, ModelSpec], Floats]
Tensors = Mapping[str, str | Reader]
"""For each role, its module, with `{}` for the layer, or else how to make it."""


@dataclass(frozen=True)
class Tower:
    name: str
    """It names the image processor in a bundle."""
    model_types: tuple[str, ...]
    read_spec: Callable[[Config, ModelSpec], ModelSpec]
    """From the whole config.json and the language model's spec."""
    prefixes: tuple[str, ...]
    """Any of them may come before a tensor's name in a checkpoint."""
    tensors: Tensors
    placeholder: str
    """The token that a chat template writes for an image."""
    projector_type: str
    """llama.cpp's name for it."""
    from_gguf: Callable[[Config, dict[str, Any]], Mapping[str, Any]]
    """config.json, from an mmproj file's metadata and the usual fields of `vision_config`."""
    gguf_tensors: Tensors


def vision_config(config: Config, **defaults: object) -> Config:
    own = Config({**defaults, **config.section("vision_config").fields})
    if (channels := own.count("num_channels", own.count("in_channels", 3))) != 3:
        raise ValueError(f"it takes {channels} channels")
    return own


def vit_layer(config: Config, rope: Rope | None = None) -> Layer:
    heads, size, norm = config.count("num_attention_heads"), head_dim(config), layer_norm(config)
    attention = Attention(
        heads, heads, size, size**-0.5, rope, causal=False, qkv_bias=True, output_bias=True, image_blocks=True
    )
    mlp = Mlp(config.count("intermediate_size"), read_activation(config), gated=False, bias=True)
    return Block(attention, norm), Block(mlp, norm)


def layer_norm(config: Config) -> Norm:
    return Norm(config.number("layer_norm_eps", 1e-6), "layer")


def tower(config: Config, layer: Layer, head: Projector) -> ModelSpec:
    layers = (layer,) * num_layers(config)
    return ModelSpec(1, config.count("hidden_size"), MAX_PATCHES, layers, layer_norm(config), head)


def axial_rope(head_size: int, theta: float, axes: tuple[int, int]) -> Rope:
    """Half of the pairs follow each axis. Axis 0 is y, and 1 is x."""
    if head_size % 4:
        raise ValueError(f"a head of {head_size} can't be shared between two axes")
    count = head_size // 4
    frequencies = tuple(theta ** -(n / count) for n in range(count))
    return Rope(frequencies * 2, axes=(axes[0],) * count + (axes[1],) * count)


def siglip_tensors(model: str) -> Tensors:
    layer = f"{model}.encoder.layers.{{}}"
    return {
        "patch": f"{model}.embeddings.patch_embedding",
        "positions": f"{model}.embeddings.position_embedding",
        "attention_norm": f"{layer}.layer_norm1",
        **{role: f"{layer}.self_attn.{role[0]}_proj" for role in ("query", "key", "value")},
        "output": f"{layer}.self_attn.out_proj",
        "mlp_norm": f"{layer}.layer_norm2",
        "up": f"{layer}.mlp.fc1",
        "down": f"{layer}.mlp.fc2",
        "final_norm": f"{model}.post_layernorm",
    }


def stored(get: Get, module: str, tensor: Tensor) -> Floats:
    return get(f"{module.format(tensor.layer)}.{tensor.part}")


GGUF_TENSORS: Mapping[str, str] = {
    "patch": "v.patch_embd",
    "positions": "v.position_embd",
    "attention_norm": "v.blk.{}.ln1",
    **{role: f"v.blk.{{}}.attn_{role[0]}" for role in ("query", "key", "value")},
    **{f"{role}_norm": f"v.blk.{{}}.attn_{role[0]}_norm" for role in ("query", "key")},
    "output": "v.blk.{}.attn_out",
    "attention_output_norm": "v.blk.{}.attn_post_norm",
    "mlp_norm": "v.blk.{}.ln2",
    **{role: f"v.blk.{{}}.ffn_{role}" for role in ("gate", "up", "down")},
    "mlp_output_norm": "v.blk.{}.ffn_post_norm",
    "final_norm": "v.post_ln",
}
