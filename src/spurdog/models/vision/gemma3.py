"""Gemma 3: SigLIP, average pooling, an RMSNorm and one linear layer."""

import math
from typing import Any

from spurdog.core.spec import ImageInputs, ModelSpec, Norm, Projector
from spurdog.models.common.config import Config
from spurdog.models.common.decoder import default_sizes
from spurdog.models.vision.tower import (
    GGUF_TENSORS,
    Tensors,
    Tower,
    layer_norm,
    siglip_tensors,
    tower,
    vision_config,
    vit_layer,
)

_DEFAULTS = default_sizes(1, 768, 3072, 12, 12) | {"hidden_act": "gelu_pytorch_tanh"}


def gemma3(config: Config, text: ModelSpec) -> ModelSpec:
    own = vision_config(config, **_DEFAULTS)
    patch, tokens = own.count("patch_size", 16), config.count("mm_tokens_per_image", 256)
    side = own.count("image_size", 224) // patch
    merge = side // math.isqrt(tokens)
    if not merge or side**2 != tokens * merge**2:
        raise ValueError(f"{side**2} patches can't be pooled to {tokens} tokens")
    inputs, norm = ImageInputs(bidirectional="all"), Norm(layer_norm(own).eps)
    head = Projector(patch, "grid", side, merge, text.hidden_size, inputs, pooling="mean", norm=norm)
    return tower(own, vit_layer(own), head)


def _from_gguf(metadata: Config, usual: dict[str, Any]) -> dict[str, Any]:
    side = metadata.count("image_size") // metadata.count("patch_size")
    return {
        "vision_config": usual,
        "mm_tokens_per_image": (side // metadata.count("projector.scale_factor", 4)) ** 2,
    }


_TENSORS: Tensors = {
    **{role: str(module).removeprefix(".") for role, module in siglip_tensors("").items()},
    "merged_norm": lambda get, *_: get("multi_modal_projector.mm_soft_emb_norm.weight") + 1,
    "projector": lambda get, *_: get("multi_modal_projector.mm_input_projection_weight").T,
}
_GGUF_TENSORS: Tensors = {
    **GGUF_TENSORS,
    "merged_norm": "mm.soft_emb_norm",
    "projector": lambda get, *_: get("mm.input_projection.weight").T,
}
_PREFIXES = tuple(
    f"{a}{b}" for a in ("", "model.") for b in ("vision_tower.vision_model.", "vision_tower.", "")
)
TOWER = Tower(
    "gemma3",
    ("gemma3",),
    gemma3,
    _PREFIXES,
    _TENSORS,
    "<start_of_image>",
    "gemma3",
    _from_gguf,
    _GGUF_TENSORS,
)
