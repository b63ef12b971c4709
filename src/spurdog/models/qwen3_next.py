"""Qwen3-Next: three layers of gated delta net to each of gated attention, and experts."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from spurdog.core.spec import (
    Branch,
    Conv,
    GatedDeltaNet,
    ModelSpec,
)
from spurdog.models.common.config import Config
from spurdog.models.common.decoder import decoder, default_sizes, head_dim, pre_norm, read_norm, require_silu
from spurdog.models.common.experts import MOE_TENSORS, mlp_tensors, require
from spurdog.models.common.family import Family, Gguf, Mtp, Source, Sources
from spurdog.models.common.recurrent import state_tensors
from spurdog.models.common.rope import read_rope, rope_section
from spurdog.models.qwen3 import qwen3_attention
from spurdog.models.qwen3_moe import qwen_mlps


def qwen3_next(config: Config) -> ModelSpec:
    return hybrid(config, qwen_mlps(config, has_shared=True))


def hybrid(config: Config, mlps: Sequence[Branch]) -> ModelSpec:
    require_silu(config)
    require(config, {"attn_output_gate": True})
    rope = read_rope(config, rope_section(config), head_dim(config), partial=True)
    delta_net = GatedDeltaNet(
        config.count("linear_num_key_heads", 16),
        config.count("linear_num_value_heads", 32),
        config.count("linear_key_head_dim", 128),
        config.count("linear_value_head_dim", 128),
        Conv(config.count("linear_conv_kernel_dim", 4)),
        read_norm(config).eps,
    )
    attention = qwen3_attention(config, rope=rope, output_gate="element")
    attends = [(n + 1) % config.count("full_attention_interval", 4) == 0 for n in range(len(mlps))]
    if config.get("layer_types") is not None:
        kinds = config.choices("layer_types", len(mlps), ("linear_attention", "full_attention"))
        attends = [kind == "full_attention" for kind in kinds]
    layers = zip(attends, mlps, strict=True)
    return decoder(config, [pre_norm(config, attention if each else delta_net, mlp) for each, mlp in layers])


def from_gguf(metadata: Config) -> dict[str, Any]:
    heads, recurrent = metadata.count("ssm.time_step_rank"), metadata.get("attention.recurrent_layers")
    kinds = (
        ["linear_attention" if each else "full_attention" for each in recurrent]
        if isinstance(recurrent, list)
        else None
    )
    return {
        "layer_types": kinds,
        "full_attention_interval": metadata.get("full_attention_interval"),
        "linear_num_key_heads": metadata.count("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_key_head_dim": metadata.count("ssm.state_size"),
        "linear_value_head_dim": metadata.count("ssm.inner_size") // heads,
        "linear_conv_kernel_dim": metadata.count("ssm.conv_kernel"),
        "shared_expert_intermediate_size": metadata.get("expert_shared_feed_forward_length"),
        "norm_topk_prob": True,
    }


def _by_key_head(name: str, *roles: str) -> Sources:
    return dict.fromkeys(roles, Source(f"layers.{{}}.linear_attn.{name}", parts=attrgetter("num_key_heads")))


HYBRID_TENSORS: Sources = {
    **MOE_TENSORS,
    "output_gate": Source("layers.{}.self_attn.q_proj", parts=attrgetter("num_heads")),
    **state_tensors("layers.{}.linear_attn"),
    **mlp_tensors("layers.{}.mlp.shared_expert", "shared_"),
    "shared_weight": "layers.{}.mlp.shared_expert_gate",
}
_TENSORS = {
    **HYBRID_TENSORS,
    **_by_key_head("in_proj_qkvz", "delta_query", "delta_key", "delta_value", "mixer_gate"),
    **_by_key_head("in_proj_ba", "delta_beta", "time_step"),
}
DEFAULTS = default_sizes(151_936, 2048, 5632, 48, 16) | {
    "num_key_value_heads": 2,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "max_position_embeddings": 32_768,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "norm_topk_prob": True,
}
MTP = Mtp(
    attention="mtp.layers.0",
    mlp="mtp.layers.0",
    projection="mtp.fc",
    embedding_norm="mtp.pre_fc_norm_embedding",
    hidden_norm="mtp.pre_fc_norm_hidden",
    final_norm="mtp.norm",
)
FAMILY = Family(
    ("qwen3_next",), qwen3_next, _TENSORS, DEFAULTS, Gguf("qwen3next", from_gguf), norm_offset=1, mtp=MTP
)
