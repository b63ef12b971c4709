"""Gemma 4 Unified: a tower with no layers, which projects each large patch to a token."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from spurdog.core.images import MAX_PATCHES, Floats
from spurdog.core.parameters import Tensor
from spurdog.core.spec import ImageInputs, ModelSpec, Norm, Projector
from spurdog.models.common.config import Config
from spurdog.models.vision.tower import Get, Tensors, Tower, stored, vision_config


def gemma4_unified(config: Config, text: ModelSpec) -> ModelSpec:
    own, text_config = vision_config(config), config.section("text_config")
    sees_ahead = text_config.fields.get("use_bidirectional_attention", "vision") == "vision"
    head = Projector(
        own.count("patch_size", 16) * own.count("pooling_kernel_size", 3),
        "axes",
        own.count("mm_posemb_size", 1120),
        1,
        text.hidden_size,
        ImageInputs(bidirectional="all" if sees_ahead else None),
        norm=Norm(own.number("rms_norm_eps", 1e-6)),
        norms_pixels=True,
    )
    return ModelSpec(1, own.count("mm_embed_dim", 3840), MAX_PATCHES, (), Norm(1e-5, "layer"), head)


def _from_gguf(metadata: Config, usual: dict[str, Any]) -> dict[str, Any]:
    own = {
        "patch_size": math.isqrt(metadata.counts("v.patch_embd.weight")[-1] // 3),
        "pooling_kernel_size": 1,
        "mm_posemb_size": metadata.counts("v.position_embd.weight")[-2],
        "mm_embed_dim": usual["hidden_size"],
        "rms_norm_eps": usual["layer_norm_eps"],
    }
    return {"vision_config": own}


def _channels_first(module: str, get: Get, tensor: Tensor, spec: ModelSpec) -> Floats:
    values = stored(get, module, tensor)
    if (tensor.role, tensor.part) == ("patch", "bias"):
        return values
    return values.reshape(*values.shape[:-1], -1, 3).swapaxes(-1, -2).reshape(values.shape)


_UNSCALED: Tensors = {"merged_norm": lambda get, tensor, _: np.ones(tensor.shape, np.float32)}
_TENSORS: Tensors = {
    **_UNSCALED,
    "pixel_norm": partial(_channels_first, "vision_embedder.patch_ln1"),
    "patch": partial(_channels_first, "vision_embedder.patch_dense"),
    "patch_norm": "vision_embedder.patch_ln2",
    "positions": lambda get, *_: get("vision_embedder.pos_embedding").swapaxes(0, 1),
    "final_norm": "vision_embedder.pos_norm",
    "projector": "embed_vision.embedding_projection",
}
_GGUF_TENSORS: Mapping[str, str] = {
    "pixel_norm": "v.patch_norm.1",
    "patch": "v.patch_embd",
    "patch_norm": "v.patch_norm.2",
    "positions": "v.position_embd",
    "final_norm": "v.patch_norm.3",
    "projector": "mm.input_projection",
}
TOWER = Tower(
    "gemma4_unified",
    ("gemma4_unified",),
    gemma4_unified,
    ("model.", ""),
    _TENSORS,
    "<|image|>",
    "gemma4uv",
    _from_gguf,
    {**_UNSCALED, **_GGUF_TENSORS},
)
