"""llama.cpp's names for the roles. They are the same in nearly every architecture."""

from dataclasses import replace
from operator import attrgetter

from spurdog.models.common.family import Source, Sources


def _in_block(*modules: str | Source) -> tuple[Source, ...]:
    sources = (Source(each) if isinstance(each, str) else each for each in modules)
    return tuple(replace(source, module="blk.{}." + source.module) for source in sources)


def _by_head(module: str, count: str = "num_heads") -> Source:
    return Source(module, parts=attrgetter(count))


_OLDER_QKVZ, _BETA_ALPHA = (_by_head(module, "num_key_heads") for module in ("ssm_in", "ssm_ba"))
_IN_BLOCKS: dict[str, tuple[str | Source, ...]] = {
    "attention_norm": ("attn_norm",),
    "query": ("attn_q", "attn_qkv", "attn_q_b"),
    "key": ("attn_k", "attn_qkv"),
    "value": ("attn_v", "attn_qkv"),
    "output_gate": ("attn_gate", _by_head("attn_q")),
    "query_norm": ("attn_q_norm",),
    "key_norm": ("attn_k_norm",),
    "sinks": ("attn_sinks",),
    "output": ("attn_output",),
    "attention_output_norm": ("post_attention_norm",),
    # Latent attention.
    "query_rope": (_by_head("attn_q_b"), _by_head("attn_q")),
    "query_latent": ("attn_q_a",),
    "query_latent_norm": ("attn_q_a_norm",),
    **dict.fromkeys(("kv_latent", "key_rope"), ("attn_kv_a_mqa",)),
    "kv_latent_norm": ("attn_kv_a_norm",),
    "key_up": ("attn_k_b", Source("attn_kv_b", transposed_heads=True)),
    "value_up": ("attn_v_b", "attn_kv_b"),
    # Recurrent mixers.
    **dict.fromkeys(("conv_input_gate", "conv_output_gate", "conv_x"), ("shortconv.in_proj",)),
    **dict.fromkeys(("delta_query", "delta_key", "delta_value"), ("attn_qkv", "attn_qkv_gate", _OLDER_QKVZ)),
    "mixer_gate": ("attn_gate", "attn_qkv_gate", "ssm_in"),
    **dict.fromkeys(("mamba_x", "mamba_b", "mamba_c"), ("ssm_in",)),
    "delta_beta": ("ssm_beta", "ssm_beta_alpha", _BETA_ALPHA),
    "time_step": ("ssm_alpha", "ssm_beta_alpha", _BETA_ALPHA, "ssm_in"),
    "conv": ("ssm_conv1d", "shortconv.conv"),
    "decay_rate": (Source("ssm_a", ""),),
    "time_step_bias": (Source("ssm_dt", ".bias"),),
    "skip_weight": (Source("ssm_d", ""),),
    "gated_norm": ("ssm_norm",),
    "mixer_output": ("ssm_out", "shortconv.out_proj"),
    # MLPs and experts.
    **dict.fromkeys(("mlp_norm", "experts_norm"), ("ffn_norm", "post_attention_norm")),
    "gate": ("ffn_gate", "ffn_up"),
    "up": ("ffn_up",),
    "down": ("ffn_down",),
    "mlp_output_norm": ("post_ffw_norm",),
    "router": ("ffn_gate_inp",),
    "selection_bias": (Source("exp_probs_b", ".bias"),),
    "expert_gate": ("ffn_gate_exps", "ffn_gate_up_exps", "ffn_gate.{expert}"),
    "expert_up": ("ffn_up_exps", "ffn_gate_up_exps", "ffn_up.{expert}"),
    "expert_down": ("ffn_down_exps", "ffn_down.{expert}"),
    **{f"shared_{role}": (f"ffn_{role}_shexp",) for role in ("gate", "up", "down")},
    "shared_weight": ("ffn_gate_inp_shexp",),
    **{f"latent_{role}": (f"ffn_latent_{role}",) for role in ("down", "up")},
    # Multi-token prediction.
    "mtp_projection": ("nextn.eh_proj",),
    "mtp_embedding_norm": ("nextn.enorm",),
    "mtp_hidden_norm": ("nextn.hnorm",),
    "mtp_final_norm": ("nextn.shared_head_norm",),
}
SOURCES: Sources = {
    "embedding": "token_embd",
    "positions": "position_embd",
    **{role: _in_block(*modules) for role, modules in _IN_BLOCKS.items()},
    "final_norm": "output_norm",
    "head": "output",
}
