"""GLM-4.7-Flash, which has DeepSeek-V3's architecture. Its GGUFs say so too."""

from spurdog.models import deepseek_v3
from spurdog.models.common.decoder import default_sizes
from spurdog.models.common.family import Family, Mtp

_DEFAULTS = (
    deepseek_v3.DEFAULTS
    | default_sizes(154_880, 2048, 10_240, 47, 20)
    | {
        "max_position_embeddings": 202_752,
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 1536,
        "n_routed_experts": 64,
        "num_experts_per_tok": 4,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.8,
    }
)
FAMILY = Family(("glm4_moe_lite",), deepseek_v3.deepseek_v3, deepseek_v3.TENSORS, _DEFAULTS, mtp=Mtp())
