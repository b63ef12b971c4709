"""DeepSeek-V3 and R1: latent attention, and experts after the first layers."""

from operator import attrgetter
from typing import Any

from spurdog.core.spec import (
    Branch,
    Experts,
    LatentAttention,
    ModelSpec,
    Norm,
)
from spurdog.models.common.config import Config
from spurdog.models.common.decoder import decoder, default_sizes, num_layers, pre_norm, read_mlp
from spurdog.models.common.experts import MOE_TENSORS, read_deepseek_experts, require
from spurdog.models.common.family import Family, Gguf, Mtp, Source, Sources
from spurdog.models.common.rope import (
    read_rope,
    rope_section,
    yarn_softmax_factor,
)

_LATENT_NORM = Norm(1e-6)  # transformers doesn't give it the config's epsilon.


def deepseek_v3(config: Config) -> ModelSpec:
    return dense_then_experts(config, latent_attention(config), read_deepseek_experts(config))


def latent_attention(config: Config, **changes: Any) -> LatentAttention:
    require(config, {"attention_bias": False})
    nope, rotary, rope = (
        config.count("qk_nope_head_dim"),
        config.count("qk_rope_head_dim", most=4096),
        rope_section(config),
    )
    return LatentAttention(
        num_heads=config.count("num_attention_heads"),
        query_rank=config.optional_count("q_lora_rank"),
        kv_rank=config.count("kv_lora_rank", most=4096),
        nope_dim=nope,
        value_dim=config.count("v_head_dim"),
        rope=read_rope(config, Config({**rope.fields, "partial_rotary_factor": 1}), rotary),
        scale=(nope + rotary) ** -0.5 * yarn_softmax_factor(rope),
        norm=_LATENT_NORM,
        interleaved_rope=config.flag("rope_interleave", True),
        **changes,
    )


def dense_then_experts(config: Config, attention: Branch, experts: Experts) -> ModelSpec:
    count = num_layers(config)
    sparse = [layer >= config.count("first_k_dense_replace", least=0) for layer in range(count)]
    if config.get("mlp_layer_types") is not None:
        sparse = [kind == "sparse" for kind in config.choices("mlp_layer_types", count, ("dense", "sparse"))]
    return decoder(
        config, [pre_norm(config, attention, experts if each else read_mlp(config)) for each in sparse]
    )


def from_gguf(metadata: Config) -> dict[str, Any]:
    rotary = metadata.count("rope.dimension_count")
    # The converter stores a tenth of mscale_all_dim, and no mscale. In real models the two are equal.
    mscale = 10 * (metadata.optional("rope.scaling.yarn_log_multiplier") or 0)
    return {
        "norm_topk_prob": metadata.get("expert_weights_norm", False),
        "q_lora_rank": metadata.get("attention.q_lora_rank"),
        "kv_lora_rank": metadata.count("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotary,
        "qk_nope_head_dim": metadata.count("attention.key_length_mla", metadata.get("attention.key_length"))
        - rotary,
        "v_head_dim": metadata.count("attention.value_length_mla", metadata.get("attention.value_length")),
        "rope_scaling": {"mscale": mscale, "mscale_all_dim": mscale} if mscale else None,
    }


def _by_head(name: str) -> Source:
    return Source(f"layers.{{}}.self_attn.{name}", parts=attrgetter("num_heads"))


TENSORS: Sources = {
    **MOE_TENSORS,
    **dict.fromkeys(("query", "query_rope"), (_by_head("q_b_proj"), _by_head("q_proj"))),
    "query_latent": "layers.{}.self_attn.q_a_proj",
    "query_latent_norm": "layers.{}.self_attn.q_a_layernorm",
    **dict.fromkeys(("kv_latent", "key_rope"), "layers.{}.self_attn.kv_a_proj_with_mqa"),
    "kv_latent_norm": "layers.{}.self_attn.kv_a_layernorm",
    "key_up": Source("layers.{}.self_attn.kv_b_proj", transposed_heads=True),
    "value_up": "layers.{}.self_attn.kv_b_proj",
}
DEFAULTS = default_sizes(129_280, 7168, 18_432, 61, 128) | {
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 3,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
}
FAMILY = Family(("deepseek_v3",), deepseek_v3, TENSORS, DEFAULTS, Gguf("deepseek2", from_gguf), mtp=Mtp())
