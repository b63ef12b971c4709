"""Nemotron-H and Nemotron 3: each layer is one block, of Mamba-2, attention, an MLP or experts."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from spurdog.core.spec import (
    Attention,
    Branch,
    Conv,
    Experts,
    Mamba2,
    Mlp,
    ModelSpec,
)
from spurdog.models.common.config import Config
from spurdog.models.common.decoder import (
    decoder,
    default_sizes,
    head_dim,
    num_layers,
    pre_norm,
    read_mlp,
    read_norm,
    require_silu,
)
from spurdog.models.common.experts import (
    expert_tensors,
    mlp_tensors,
    read_grouped_router,
    require,
)
from spurdog.models.common.family import Family, Gguf, Mtp, Source
from spurdog.models.common.recurrent import (
    gguf_attention_layers,
    mamba_tensors,
    time_step_limits,
)

_LETTERS = {
    "linear_attention": "M",
    "mamba": "M",
    "full_attention": "*",
    "attention": "*",
    "mlp": "-",
    "moe": "E",
}


def nemotron_h(config: Config) -> ModelSpec:
    config = config.renamed(
        rms_norm_eps="layer_norm_epsilon",
        layers_block_type="layer_types",
        n_groups="mamba_n_groups",
        conv_kernel="mamba_d_conv",
        use_conv_bias="mamba_conv_bias",
        time_step_limit="mamba_dt_limit",
    )
    readers: dict[str, Callable[[Config], Branch]] = {"M": _mamba, "*": _attention, "-": _mlp, "E": _experts}
    kinds = config.texts("layers_block_type") or [*"".join(config.texts("hybrid_override_pattern"))]
    pattern = Config(
        {"num_hidden_layers": len(kinds), "layers_block_type": [_LETTERS.get(k, k) for k in kinds]}
    )
    letters = pattern.choices("layers_block_type", num_layers(pattern), tuple(readers))
    layers = [pre_norm(config, readers[letter](config)) for letter in letters]
    return decoder(config, layers, max_context=config.count("max_position_embeddings"))


def _mamba(config: Config) -> Mamba2:
    require_silu(config, "mamba_hidden_act")
    return Mamba2(
        config.count("mamba_num_heads", 128),
        config.count("mamba_head_dim", 64),
        config.count("ssm_state_size", 128),
        config.count("n_groups", 8),
        Conv(config.count("conv_kernel", 4), config.flag("use_conv_bias", True)),
        read_norm(config).eps,
        config.flag("use_bias"),
        **time_step_limits(config),
    )


def _attention(config: Config) -> Attention:
    size = head_dim(config)
    return Attention(
        config.count("num_attention_heads"), config.count("num_key_value_heads"), size, size**-0.5
    )


def _mlp(config: Config, size_key: str = "intermediate_size") -> Mlp:
    mlp = read_mlp(config, size_key, bias=config.flag("mlp_bias"), activation_key="mlp_hidden_act")
    return replace(mlp, gated=False)


def _experts(config: Config) -> Experts:
    require(config, {"mlp_bias": False})
    return Experts(
        _mlp(config, "moe_intermediate_size"),
        read_grouped_router(config),
        _mlp(config, "moe_shared_expert_intermediate_size"),
        latent_size=config.optional_count("moe_latent_size"),
    )


def _from_gguf(metadata: Config) -> dict[str, Any]:
    heads, mlp = metadata.count("ssm.time_step_rank"), "E" if metadata.get("expert_count") else "-"
    layers = zip(gguf_attention_layers(metadata), metadata.counts("feed_forward_length"), strict=False)
    pattern = "".join("*" if attends else mlp if size else "M" for attends, size in layers)
    return {
        "hybrid_override_pattern": pattern[
            : len(pattern) - metadata.count("nextn_predict_layers", 0, least=0)
        ],
        "layer_types": None,
        "mamba_num_heads": heads,
        "mamba_head_dim": metadata.count("ssm.inner_size") // heads,
        "ssm_state_size": metadata.count("ssm.state_size"),
        "n_groups": metadata.count("ssm.group_count"),
        "conv_kernel": metadata.count("ssm.conv_kernel"),
        "moe_shared_expert_intermediate_size": metadata.get("expert_shared_feed_forward_length"),
        "norm_topk_prob": metadata.get("expert_weights_norm", False),
        "moe_latent_size": metadata.get("moe_latent_size"),
    }


_MIXER = "layers.{}.mixer"
_NORMS = "attention_norm", "mlp_norm", "experts_norm"
_TENSORS = {
    "embedding": ("embeddings", "embed_tokens"),
    **dict.fromkeys(_NORMS, "layers.{}.norm"),
    **{role: f"{_MIXER}.{role[0]}_proj" for role in ("query", "key", "value", "output")},
    **mamba_tensors(_MIXER),
    **mlp_tensors(_MIXER),
    "router": f"{_MIXER}.gate",
    "selection_bias": Source(f"{_MIXER}.gate.e_score_correction_bias", ""),
    **expert_tensors(f"{_MIXER}.experts"),
    "expert_up": (f"{_MIXER}.experts.{{expert}}.up_proj", Source(f"{_MIXER}.experts.up_proj", "")),
    **mlp_tensors(f"{_MIXER}.shared_experts", "shared_"),
    "latent_down": f"{_MIXER}.fc1_latent_proj",
    "latent_up": f"{_MIXER}.fc2_latent_proj",
    "final_norm": "norm_f",
    "head": "lm_head",
}
_DEFAULTS = default_sizes(131_072, 4096, 21_504, 52, 32) | {
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "mlp_hidden_act": "relu2",
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 7688,
    "moe_shared_expert_intermediate_size": 7688,
}
_GGUF = Gguf(
    ("nemotron_h", "nemotron_h_moe"),
    _from_gguf,
    interleaved_rope=True,
    tensors=dict.fromkeys(_NORMS, "blk.{}.attn_norm"),
)
_MTP = Mtp(
    attention="mtp.layers.0",
    mlp="mtp.layers.1",
    projection="mtp.layers.0.eh_proj",
    embedding_norm="mtp.layers.0.enorm",
    hidden_norm="mtp.layers.0.hnorm",
    final_norm="mtp.layers.1.final_layernorm",
)
FAMILY = Family(("nemotron_h",), nemotron_h, _TENSORS, _DEFAULTS, _GGUF, mtp=_MTP)
