"""Qwen3.5 and 3.6, dense: Qwen3-Next's mixers with an MLP."""

from dataclasses import replace

from spurdog.core.spec import (
    Branch,
    GatedDeltaNet,
    ModelSpec,
)
from spurdog.models import qwen3_next
from spurdog.models.common.config import Config
from spurdog.models.common.decoder import (
    default_sizes,
    num_layers,
    read_mlp,
)
from spurdog.models.common.family import Family, Gguf, Sources


def qwen3_5(config: Config) -> ModelSpec:
    return qwen3_next.hybrid(config, [read_mlp(config)] * num_layers(config))


def _tiled(branch: Branch) -> Branch:
    return replace(branch, tiled_heads=True) if isinstance(branch, GatedDeltaNet) else branch


TENSORS: Sources = {
    **qwen3_next.HYBRID_TENSORS,
    **dict.fromkeys(("delta_query", "delta_key", "delta_value"), "layers.{}.linear_attn.in_proj_qkv"),
    "mixer_gate": "layers.{}.linear_attn.in_proj_z",
    "delta_beta": "layers.{}.linear_attn.in_proj_b",
    "time_step": "layers.{}.linear_attn.in_proj_a",
}
GGUF = Gguf("qwen35", qwen3_next.from_gguf, adapt=_tiled)
_DEFAULTS = qwen3_next.DEFAULTS | default_sizes(248_320, 4096, 12_288, 32, 16) | {"num_key_value_heads": 4}
FAMILY = Family(
    ("qwen3_5_text",),
    qwen3_5,
    TENSORS,
    _DEFAULTS,
    GGUF,
    {"qwen3_5": False},
    norm_offset=1,
    mtp=qwen3_next.MTP,
)
