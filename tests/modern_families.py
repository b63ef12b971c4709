"""Small random checkpoints of the mixtures of experts, the hybrids, Gemma 4 and latent attention.

Their tensors' names and shapes are those that transformers saves, as reference/make_logits.py records them.
"""

import functools
import json
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
from checkpoints import TINY, byte_tokenizer, write_checkpoint

SHAPES_FILE = Path(__file__).parent / "reference" / "shapes.json"
_BASE = {key: value for key, value in TINY.items() if key != "architectures"} | {
    "pad_token_id": 0,
    "bos_token_id": 1,
}
_NO_THETA = {key: value for key, value in _BASE.items() if key != "rope_theta"}
_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
_GRANITE = _BASE | {
    "hidden_size": 72,
    "head_dim": 12,
    "tie_word_embeddings": True,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.7,
    "logits_scaling": 2.0,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
}
_QWEN_MOE = _BASE | {"num_experts": 20, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
_DELTA_NET = _BASE | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 40,
    "partial_rotary_factor": 0.25,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 36,
    "linear_conv_kernel_dim": 4,
}
_SHARED = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 40,
    "shared_expert_intermediate_size": 50,
}
_LFM = {key: value for key, value in _BASE.items() if key not in ("head_dim", "rms_norm_eps")} | {
    "num_hidden_layers": 3,
    "layer_types": ["conv", "full_attention", "conv"],
    "norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "conv_L_cache": 3,
}
_GROUPED = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
    "moe_intermediate_size": 40,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
}
_NEMOTRON = (
    _BASE
    | _GROUPED
    | {
        "model_type": "nemotron_h",
        "num_hidden_layers": 4,
        "hybrid_override_pattern": "ME*-",
        "mamba_num_heads": 16,
        "mamba_head_dim": 20,
        "ssm_state_size": 24,
        "n_groups": 2,
        "conv_kernel": 4,
        "chunk_size": 16,
        "moe_shared_expert_intermediate_size": 50,
    }
)
_GEMMA4 = _NO_THETA | {
    "model_type": "gemma4_text",
    "tie_word_embeddings": True,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 37,
    "head_dim": 16,
    "global_head_dim": 40,
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "final_logit_softcapping": 6.0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        "full_attention": {"rope_type": "proportional", "rope_theta": 1e3, "partial_rotary_factor": 0.25},
    },
}
_LATENT = (
    {key: value for key, value in _NO_THETA.items() if key != "head_dim"}
    | _GROUPED
    | {
        "num_key_value_heads": 6,
        "q_lora_rank": 50,
        "kv_lora_rank": 70,
        "qk_nope_head_dim": 20,
        "qk_rope_head_dim": 12,
        "v_head_dim": 36,
        "first_k_dense_replace": 1,
    }
)
_MSCALED = _YARN | {"rope_theta": 1e3, "mscale": 1.0, "mscale_all_dim": 1.0}
_MROPE = {"rope_type": "default", "rope_theta": 1e3, "mrope_section": [4, 4, 4], "mrope_interleaved": True}
MODERN = {
    "granitemoe": _GRANITE | {"model_type": "granitemoe"},
    "granitemoeshared": _GRANITE | {"model_type": "granitemoeshared", "shared_intermediate_size": 50},
    "mixtral": _BASE | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": _QWEN_MOE | {"model_type": "qwen3_moe", "norm_topk_prob": True},
    "qwen3_moe, unnormalized": _QWEN_MOE | {"model_type": "qwen3_moe", "mlp_only_layers": [0]},
    "gpt_oss": _NO_THETA
    | {
        "model_type": "gpt_oss",
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "sliding_window": 20,
        "swiglu_limit": 1.0,
        "rope_parameters": _YARN | {"rope_theta": 1e3, "truncate": False},
    },
    "minimax_m2": _BASE
    | {"model_type": "minimax_m2", "num_local_experts": 5, "num_experts_per_tok": 2, "rotary_dim": 12},
    "glm4_moe": _BASE
    | _GROUPED
    | {
        "model_type": "glm4_moe",
        "attention_bias": True,
        "use_qk_norm": True,
        "partial_rotary_factor": 0.5,
        "first_k_dense_replace": 1,
    },
    "qwen3_next": _DELTA_NET | _SHARED | {"model_type": "qwen3_next"},
    "qwen3_5": _DELTA_NET | {"model_type": "qwen3_5_text", "tie_word_embeddings": True},
    "qwen3_5_moe": _DELTA_NET | _SHARED | {"model_type": "qwen3_5_moe_text"},
    "lfm2": _LFM
    | {
        "model_type": "lfm2",
        "block_ff_dim": 140,
        "block_multiple_of": 16,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
    },
    "lfm2_moe": _LFM
    | {
        "model_type": "lfm2_moe",
        "num_dense_layers": 1,
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 40,
    },
    "lfm3": {key: value for key, value in _LFM.items() if key != "rope_theta"}
    | {
        "model_type": "lfm3",
        "layer_types": ["conv", "full_attention", "sliding_attention"],
        "head_dim": 24,
        "sliding_window": 37,
        "conv_L_cache": 7,
        "rope_parameters": _GEMMA4["rope_parameters"],
    },
    "granitemoehybrid": _GRANITE
    | {
        "model_type": "granitemoehybrid",
        "num_hidden_layers": 3,
        "layer_types": ["mamba", "attention", "mamba"],
        "position_embedding_type": "nope",
        "shared_intermediate_size": 50,
        "mamba_n_heads": 4,
        "mamba_d_head": 36,
        "mamba_d_state": 24,
        "mamba_n_groups": 1,
        "mamba_d_conv": 4,
        "mamba_expand": 2,
        "mamba_chunk_size": 16,
    },
    "nemotron_h": {key: value for key, value in _NEMOTRON.items() if key not in _GROUPED}
    | {"hybrid_override_pattern": "M-*-"},
    "nemotron_h, experts": _NEMOTRON,
    "nemotron_h, latent": _NEMOTRON
    | {"moe_latent_size": 40, "hybrid_override_pattern": "ME*E", "time_step_limit": [0.2, 1.0]},
    "gemma4": _GEMMA4
    | {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "hidden_size_per_layer_input": 20,
        "vocab_size_per_layer_input": 300,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
    },
    "gemma4, experts": _GEMMA4
    | {
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 40,
    },
    "gemma4_unified": _GEMMA4
    | {"model_type": "gemma4_unified_text", "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "deepseek_v3": _LATENT | {"model_type": "deepseek_v3", "rope_parameters": _MSCALED},
    "deepseek_v3, no query rank": _LATENT
    | {
        "model_type": "deepseek_v3",
        "q_lora_rank": None,
        "rope_interleave": False,
        "n_shared_experts": 2,
        "num_attention_heads": 18,
        "num_key_value_heads": 18,
    },
    "glm4_moe_lite": _LATENT | {"model_type": "glm4_moe_lite", "n_group": 1, "topk_group": 1},
    "mistral4": _LATENT
    | {
        "model_type": "mistral4",
        "n_group": 1,
        "topk_group": 1,
        "rope_parameters": _MSCALED | {"llama_4_scaling_beta": 0.5},
    },
}
_QWEN_TOWER = {
    "depth": 1,
    "hidden_size": 8,
    "num_heads": 1,
    "intermediate_size": 8,
    "out_hidden_size": 72,
    "patch_size": 2,
    "num_position_embeddings": 4,
    "deepstack_visual_indexes": [0],
}
_TOWER = {
    "num_hidden_layers": 1,
    "hidden_size": 8,
    "num_attention_heads": 1,
    "intermediate_size": 8,
    "head_dim": 8,
    "patch_size": 2,
}


def _wrapped(model_type, text, vision):
    tied = text.get("tie_word_embeddings", False)
    return {
        "model_type": model_type,
        "text_config": text,
        "vision_config": vision,
        "tie_word_embeddings": tied,
    }


MODERN |= {
    "qwen3_vl": _wrapped(
        "qwen3_vl", _NO_THETA | {"model_type": "qwen3_vl_text", "rope_parameters": _MROPE}, _QWEN_TOWER
    ),
    "qwen3_vl_moe": _wrapped(
        "qwen3_vl_moe",
        _QWEN_MOE | {"model_type": "qwen3_vl_moe_text", "rope_parameters": _MROPE},
        _QWEN_TOWER,
    ),
    "qwen3_5, with its tower": _wrapped("qwen3_5", MODERN["qwen3_5"], _QWEN_TOWER),
    "mistral4": _wrapped("mistral3", MODERN["mistral4"], _TOWER | {"model_type": "pixtral", "image_size": 8}),
    "gemma4, with its tower": _wrapped(
        "gemma4", MODERN["gemma4"], _TOWER | {"num_key_value_heads": 1, "position_embedding_size": 4}
    ),
}


@functools.cache
def _shapes():
    return json.loads(SHAPES_FILE.read_text())


def modern_tensors(name, shapes=None):
    """The weights are large enough that every part shows in the logits."""
    config = MODERN[name].get("text_config", MODERN[name])
    listed = shapes or _shapes()[name]
    expanded = {
        pattern.replace("#", str(layer)).replace("*", str(expert)): shape
        for pattern, (layers, experts, shape) in listed.items()
        for layer in layers
        for expert in range(experts)
    }
    return {key: random_tensor(key, shape, config["model_type"]) for key, shape in expanded.items()}


def random_tensor(name, shape, model_type):
    random = np.random.RandomState(zlib.crc32(name.encode()))
    if "norm" in name or name.endswith(("scale", "scalar", ".D")):
        is_offset = model_type.startswith(("qwen3_5", "qwen3_next")) and "linear_attn" not in name
        values = random.uniform(0.5, 1.5, shape) - is_offset
    elif name.endswith("A_log"):
        values = random.uniform(-4, 0, shape)
    elif len(shape) == 1 or name.endswith("bias"):
        values = random.randn(*shape) / (8 if "correction" in name or "expert_bias" in name else 2)
        values += 2 * name.endswith("sinks")
    else:
        inputs = shape[-2] if model_type == "gpt_oss" and len(shape) == 3 else shape[-1]
        values = random.randn(*shape) * (2 if "embed" in name or "lm_head" in name else 1) / inputs**0.5
    return values.astype(ml_dtypes.bfloat16)


CONVERTED = {
    "granitemoe": "GraniteMoeForCausalLM",
    "granitemoeshared": "GraniteMoeSharedForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "gpt_oss": "GptOssForCausalLM",
    "minimax_m2": "MiniMaxM2ForCausalLM",
    "glm4_moe": "Glm4MoeForCausalLM",
    "qwen3_next": "Qwen3NextForCausalLM",
    "qwen3_5": "Qwen3_5ForCausalLM",
    "qwen3_5_moe": "Qwen3_5MoeForCausalLM",
    "lfm2": "Lfm2ForCausalLM",
    "lfm2_moe": "Lfm2MoeForCausalLM",
    "lfm3": "Lfm3ForCausalLM",
    "granitemoehybrid": "GraniteMoeHybridForCausalLM",
    "nemotron_h": "NemotronHForCausalLM",
    "nemotron_h, latent": "NemotronHForCausalLM",
    "gemma4, with its tower": "Gemma4ForConditionalGeneration",
    "gemma4, experts": "Gemma4ForCausalLM",
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "glm4_moe_lite": "Glm4MoeLiteForCausalLM",
    "mistral4": "Mistral3ForConditionalGeneration",
    "qwen3_vl": "Qwen3VLForConditionalGeneration",
}
"""The cases that reference/ggufs.tar.xz has, with the class that llama.cpp's converter knows each by."""


def write_periodic(folder, name, config=None, tensors=None):
    """Each tensor repeats 251 values, so that it compresses well, and a row out of place still shows."""
    config, tensors = config or MODERN[name], tensors or modern_tensors(name)
    tensors = {key: np.resize(values.ravel()[:251], values.shape) for key, values in tensors.items()}
    # A GGUF has no field for these, so they must be what real models have.
    usual = {key: value for key, value in config.items() if key not in ("swiglu_limit", "time_step_limit")}
    usual = json.loads(
        json.dumps(usual).replace('"llama_4_scaling_beta": 0.5', '"llama_4_scaling_beta": 0.1')
    )
    write_checkpoint(folder, usual | {"architectures": [CONVERTED[name]]}, tensors=tensors)
    # The converter cuts Gemma's embedding down to its tokenizer.
    tokenizer = byte_tokenizer()
    tokenizer["added_tokens"] += [
        tokenizer["added_tokens"][0] | {"id": n, "content": f"<{n}>"} for n in range(259, 300)
    ]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder
