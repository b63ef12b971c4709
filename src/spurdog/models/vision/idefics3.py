"""SmolVLM and Idefics3: SigLIP, a pixel shuffle and one linear layer."""

from typing import Any

from spurdog.core.spec import ModelSpec, Projector
from spurdog.models.common.config import Config
from spurdog.models.common.decoder import default_sizes
from spurdog.models.vision.tower import GGUF_TENSORS, Tower, siglip_tensors, tower, vision_config, vit_layer

_DEFAULTS = default_sizes(1, 1152, 3072, 12, 16) | {"hidden_act": "gelu_pytorch_tanh"}


def idefics3(config: Config, text: ModelSpec) -> ModelSpec:
    own = vision_config(config, **_DEFAULTS)
    patch = own.count("patch_size", 32)
    side, merge = own.count("image_size", 224) // patch, config.count("scale_factor", 2)
    if side % merge:
        raise ValueError(f"{side} patches can't be shuffled by {merge}")
    return tower(own, vit_layer(own), Projector(patch, "grid", side, merge, text.hidden_size))


def _from_gguf(metadata: Config, usual: dict[str, Any]) -> dict[str, Any]:
    return {"vision_config": usual, "scale_factor": metadata.get("projector.scale_factor")}


TOWER = Tower(
    "idefics3",
    ("idefics3", "smolvlm"),
    idefics3,
    ("model.", ""),
    {**siglip_tensors("vision_model"), "projector": "connector.modality_projection.proj"},
    "<image>",
    "idefics3",
    _from_gguf,
    {**GGUF_TENSORS, "projector": "mm.model.fc"},
)
