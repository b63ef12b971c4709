"""Qwen3.5 and 3.6 with experts: Qwen3-Next, with Qwen3.5's names for its tensors."""

from dataclasses import replace

from spurdog.core.spec import (
    ModelSpec,
)
from spurdog.models import qwen3_5, qwen3_next
from spurdog.models.common.config import Config
from spurdog.models.common.experts import (
    require,
)
from spurdog.models.common.family import Family


def qwen3_5_moe(config: Config) -> ModelSpec:
    require(config, {"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 1})
    return qwen3_next.qwen3_next(config)


FAMILY = Family(
    ("qwen3_5_moe_text",),
    qwen3_5_moe,
    qwen3_5.TENSORS,
    qwen3_next.DEFAULTS
    | {"vocab_size": 248_320, "num_hidden_layers": 40, "num_experts": 256, "num_experts_per_tok": 8},
    replace(qwen3_5.GGUF, architecture="qwen35moe"),
    {"qwen3_5_moe": False},
    norm_offset=1,
    mtp=qwen3_next.MTP,
)
