"""GLM-4.5 to 4.7: DeepSeek-V3's experts, with ordinary attention and RoPE on half of each head."""

from typing import Any

from spurdog.core.spec import (
    ModelSpec,
    QkNorm,
)
from spurdog.models.common.config import Config
from spurdog.models.common.decoder import default_sizes, head_dim, read_attention, read_norm
from spurdog.models.common.experts import MOE_TENSORS, read_deepseek_experts
from spurdog.models.common.family import Family, Gguf, Mtp
from spurdog.models.common.rope import (
    read_rope,
    rope_section,
)
from spurdog.models.deepseek_v3 import dense_then_experts


def glm4_moe(config: Config) -> ModelSpec:
    attention = read_attention(
        config,
        rope=read_rope(config, rope_section(config), head_dim(config), partial=True),
        qkv_bias=config.flag("attention_bias"),
        qk_norm=QkNorm(read_norm(config).eps) if config.flag("use_qk_norm") else None,
    )
    return dense_then_experts(config, attention, read_deepseek_experts(config))


def _from_gguf(metadata: Config) -> dict[str, Any]:
    return {
        "use_qk_norm": "blk.0.attn_q_norm.weight" in metadata.fields,
        "norm_topk_prob": metadata.get("expert_weights_norm", False),
    }


_DEFAULTS = default_sizes(151_552, 4096, 10_944, 46, 96) | {
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
}
_GGUF = Gguf("glm4moe", _from_gguf)
FAMILY = Family(("glm4_moe",), glm4_moe, MOE_TENSORS, _DEFAULTS, _GGUF, mtp=Mtp())
