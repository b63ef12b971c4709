"""Qwen3-VL and Qwen3.5: a ViT at the image's own size, whose merged patches go through an MLP."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from spurdog.core.images import Floats
from spurdog.core.parameters import Tensor
from spurdog.core.spec import ImageInputs, ModelSpec, Projector
from spurdog.models.common.config import Config
from spurdog.models.common.decoder import head_dim, num_layers
from spurdog.models.common.rope import rope_section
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
    vit_layer,
)

_DEFAULTS = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "hidden_act": "gelu_pytorch_tanh",
}
_QKV = ("query", "key", "value")


def qwen3_vl(config: Config, text: ModelSpec) -> ModelSpec:
    is_hybrid = bool(text.recurrent_layers)
    own = vision_config(config, **_DEFAULTS, deepstack_visual_indexes=[8, 16, 24])
    own = own.renamed(num_hidden_layers="depth", num_attention_heads="num_heads")
    deepstack = () if is_hybrid else tuple(own.counts("deepstack_visual_indexes"))
    if list(deepstack) != [n for n in range(num_layers(own)) if n in deepstack][: len(text.layers)]:
        raise ValueError("its DeepStack layers are out of order, or too many")
    usual = [11, 11, 10] if is_hybrid else [24, 20, 20]
    time, height, width = rope_section(config.section("text_config")).counts("mrope_section") or usual
    head = Projector(
        own.count("patch_size", 16),
        "grid",
        math.isqrt(own.count("num_position_embeddings", 2304)),
        own.count("spatial_merge_size", 2),
        text.hidden_size,
        ImageInputs(len(deepstack), (time, height, width)),
        mlp=True,
        deepstack=deepstack,
    )
    return tower(own, vit_layer(own, axial_rope(head_dim(own), 1e4, (0, 1))), head)


def _from_gguf(metadata: Config, usual: dict[str, Any]) -> dict[str, Any]:
    own = {
        "depth": usual["num_hidden_layers"],
        "num_heads": usual["num_attention_heads"],
        "layer_norm_eps": None,  # The converter writes the text model's.
        "spatial_merge_size": metadata.get("spatial_merge_size"),
        "num_position_embeddings": metadata.counts("v.position_embd.weight")[0],
        "deepstack_visual_indexes": [
            n for n, has in enumerate(metadata.get("is_deepstack_layers", [])) if has
        ],
    }
    rope = {"mrope_section": metadata.counts("rope.dimension_sections")[:3]}
    return {"vision_config": usual | own, "text_config": {"rope_parameters": rope}}


def _third(module: str, get: Get, tensor: Tensor, spec: ModelSpec) -> Floats:
    return np.split(stored(get, module, tensor), 3)[_QKV.index(tensor.role)]


def _patch(module: str, summed: Callable[[Get], Floats], get: Get, tensor: Tensor, spec: ModelSpec) -> Floats:
    """A still image is each of a patch's frames, so their weights add up."""
    return stored(get, module, tensor) if tensor.part == "bias" else summed(get)


def _merger(last: str, earlier: str) -> Reader:
    """`earlier` is for DeepStack, by its `number` or its `layer`."""

    def read(get: Get, tensor: Tensor, spec: ModelSpec) -> Floats:
        assert spec.projector
        if not (part := tensor.layer):
            return stored(get, last, tensor)
        return stored(get, earlier.format(number=part - 1, layer=spec.projector.deepstack[part - 1]), tensor)

    return read


_MERGER = {"merged_norm": "norm", "projector_up": "linear_fc1", "projector": "linear_fc2"}
_TENSORS: Tensors = {
    "patch": partial(_patch, "patch_embed.proj", lambda get: get("patch_embed.proj.weight").sum(2)),
    "positions": "pos_embed",
    "attention_norm": "blocks.{}.norm1",
    **dict.fromkeys(_QKV, partial(_third, "blocks.{}.attn.qkv")),
    "output": "blocks.{}.attn.proj",
    "mlp_norm": "blocks.{}.norm2",
    "up": "blocks.{}.mlp.linear_fc1",
    "down": "blocks.{}.mlp.linear_fc2",
    "final_norm": "merger.norm",
    **{
        role: _merger(f"merger.{name}", f"deepstack_merger_list.{{number}}.{name}")
        for role, name in _MERGER.items()
    },
}
_GGUF_TENSORS: Tensors = {
    **GGUF_TENSORS,
    "patch": partial(
        _patch, "v.patch_embd", lambda get: get("v.patch_embd.weight") + get("v.patch_embd.weight.1")
    ),
    **dict.fromkeys(_QKV, partial(_third, "v.blk.{}.attn_qkv")),
    "merged_norm": _merger("v.post_ln", "v.deepstack.{layer}.norm"),
    "projector_up": _merger("mm.0", "v.deepstack.{layer}.fc1"),
    "projector": _merger("mm.2", "v.deepstack.{layer}.fc2"),
}
TOWER = Tower(
    "qwen3_vl",
    ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
    qwen3_vl,
    ("model.visual.", "visual.", "model.language_model.visual."),
    _TENSORS,
    "<|image_pad|>",
    "qwen3vl_merger",
    _from_gguf,
    _GGUF_TENSORS,
)
