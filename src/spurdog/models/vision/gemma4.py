"""Gemma 4: a tower built like its text model, with RoPE along two axes, and perhaps clipped linear layers."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from spurdog.core.images import Floats
from spurdog.core.parameters import Tensor
from spurdog.core.spec import Block, ImageInputs, ModelSpec, Projector, QkNorm
from spurdog.models.common.config import Config
from spurdog.models.common.decoder import (
    POST_NORM_TENSORS,
    default_sizes,
    head_dim,
    read_attention,
    read_mlp,
    read_norm,
)
from spurdog.models.common.experts import require
from spurdog.models.vision.tower import (
    GGUF_TENSORS,
    Get,
    Reader,
    Tensors,
    Tower,
    axial_rope,
    stored,
    tower,
    vision_config,
)

_DEFAULTS = default_sizes(1, 768, 3072, 16, 12) | {
    "num_key_value_heads": 12,
    "head_dim": 64,
    "hidden_activation": "gelu_pytorch_tanh",
}
_LINEARS = ("query", "key", "value", "output", "gate", "up", "down")
_NORMS = ("attention_norm", "attention_output_norm", "mlp_norm", "mlp_output_norm", "query_norm", "key_norm")


def gemma4(config: Config, text: ModelSpec) -> ModelSpec:
    own, text_config = vision_config(config, **_DEFAULTS), config.section("text_config")
    require(rope := own.section("rope_parameters"), {"rope_type": "default"})
    norm = read_norm(own)
    attention = read_attention(
        own,
        rope=axial_rope(head_dim(own), rope.number("rope_theta", 100), (1, 0)),
        scale=1.0,
        causal=False,
        qk_norm=QkNorm(norm.eps),
        value_norm=norm.eps,
        image_blocks=True,
    )
    mlp = read_mlp(own, activation_key="hidden_activation")
    sees_ahead = text_config.get("use_bidirectional_attention") == "vision"
    head = Projector(
        own.count("patch_size", 16),
        "axes",
        own.count("position_embedding_size", 10_240),
        own.count("pooling_kernel_size", 3),
        text.hidden_size,
        ImageInputs(
            bidirectional="sliding" if sees_ahead else None,
            pad_token=text_config.count("pad_token_id", 0, least=0, most=text.vocab_size - 1),
        ),
        patch_bias=False,
        norms_patches=False,
        pooling="mean",
        scale=own.count("hidden_size") ** 0.5,
        standardizes=own.flag("standardize"),
        norm=norm,
        clipped=own.flag("use_clipped_linears"),
    )
    return tower(own, (Block(attention, norm, norm), Block(mlp, norm, norm)), head)


def _from_gguf(metadata: Config, usual: dict[str, Any]) -> dict[str, Any]:
    heads = metadata.count("attention.head_count")
    size = metadata.counts("v.blk.0.attn_q_norm.weight")[0]
    own = {
        "head_dim": size,
        "num_key_value_heads": metadata.counts("v.blk.0.attn_k.weight")[0] // size or heads,
        "rms_norm_eps": usual["layer_norm_eps"],
        "pooling_kernel_size": metadata.get("projector.scale_factor"),
        "position_embedding_size": metadata.counts("v.position_embd.weight")[-2],
        "standardize": "v.std_bias" in metadata.fields,
        "use_clipped_linears": "v.blk.0.attn_q.input_min" in metadata.fields,
    }
    # The file doesn't say. Only the sizes without per-layer embeddings were trained that way.
    attention = None if metadata.get("has_per_layer_embedding") else "vision"
    return {"vision_config": usual | own, "text_config": {"use_bidirectional_attention": attention}}


def _paired(module: str, get: Get, tensor: Tensor, spec: ModelSpec) -> Floats:
    """Each half of a head rotates within itself. Our partners are half a head apart."""
    values, size = stored(get, module, tensor), spec.attentions[0][1].head_dim
    return values.reshape(-1, 2, 2, size // 4, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)


def _bounds(module: str, get: Get, tensor: Tensor, spec: ModelSpec) -> Floats:
    names = (
        f"{module.format(tensor.layer)}.{side}_{end}"
        for side in ("input", "output")
        for end in ("min", "max")
    )
    largest = np.finfo(np.float32).max
    bounds = np.concatenate([get(name).ravel() for name in names]).clip(-largest, largest)
    if bounds[::2].max() > 0 or bounds[1::2].min() < 0:  # Padding must stay zero.
        raise ValueError(f"{module.format(tensor.layer)} clips to a range without 0")
    return bounds


def _channels_first(get: Get, tensor: Tensor, spec: ModelSpec) -> Floats:
    weights = get("patch_embedder.input_proj.weight")
    return weights.reshape(len(weights), -1, 3).swapaxes(1, 2)


def _tensors(modules: Mapping[str, str], linear: str, std: str) -> dict[str, str | Reader]:
    own = {**modules, **{role: modules[role] + linear for role in _LINEARS}}
    return {
        **own,
        **{role: partial(_paired, own[role]) for role in ("query", "key", "query_norm", "key_norm")},
        **{f"{role}_bounds": partial(_bounds, modules[role]) for role in _LINEARS},
        **dict.fromkeys(("std_bias", "std_scale"), lambda get, tensor, _: get(std + tensor.role)),
        "merged_norm": lambda get, tensor, _: np.ones(tensor.shape, np.float32),
    }


_TENSORS: Tensors = {
    **_tensors({role: f"encoder.{POST_NORM_TENSORS[role]}" for role in (*_LINEARS, *_NORMS)}, ".linear", ""),
    "patch": _channels_first,
    "positions": lambda get, *_: get("patch_embedder.position_embedding_table"),
    "projector": "embed_vision.embedding_projection",
}
TOWER = Tower(
    "gemma4",
    ("gemma4",),
    gemma4,
    ("model.vision_tower.", "vision_tower.", "model.", ""),
    _TENSORS,
    "<|image|>",
    "gemma4v",
    _from_gguf,
    {**_tensors(GGUF_TENSORS, "", "v."), "projector": "mm.input_projection"},
)
