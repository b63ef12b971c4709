"""Finds a GGUF's shape, by writing its metadata as the config.json of the same family."""

from dataclasses import replace
from typing import Any

from spurdog.compiler.families import identify
from spurdog.compiler.gguf.header import Header
from spurdog.core.errors import ModelError
from spurdog.core.shape import Shape

# Mistral's files say "llama".
_ARCHITECTURES = ("llama", "qwen2", "qwen3", "gemma2", "gemma3", "phi3", "smollm3", "gpt2")
# No field has Gemma's attention scale. Only the 27B models have their own, and their depth gives them away.
_GEMMA_27B = (("gemma2", 46), ("gemma3", 62))


def read_shape(header: Header) -> Shape:
    """All but RoPE's factors, which are tensors."""
    name = header.get("general.architecture", str)
    if "bert" in name:
        raise ModelError(
            f"{header.name} is an encoder ({name!r}), which is not supported as a GGUF. "
            "Use its safetensors checkpoint."
        )
    if name not in _ARCHITECTURES:
        raise ModelError(
            f"{header.name} has the architecture {name!r}, which is not supported. "
            f"These are: {', '.join(_ARCHITECTURES)}."
        )
    own = replace(header, fields={k.removeprefix(f"{name}."): v for k, v in header.fields.items()})
    for kind, found in {
        "a mixture of experts": own.get("expert_count", int, 0),
        "an embedding model": own.get("pooling_type", int, 0) or not own.get("attention.causal", bool, True),
        "an adapter": own.get("general.type", str, "") == "adapter",
    }.items():
        if found:
            raise ModelError(f"{header.name} is {kind}, which is not supported. Use a dense text generator.")
    config = _gpt2(own) if name == "gpt2" else _decoder(own, name)
    config |= {
        "vocab_size": _height(header, "token_embd.weight"),
        "tie_word_embeddings": "output.weight" not in header.tensors,
    }
    try:
        _, shape = identify(config)
    except ModelError as error:
        raise ModelError(f"{header.name}: {error}".replace("config.json", "its metadata")) from error

    def biased(*modules: str) -> bool:
        return any(f"blk.0.{module}.bias" in header.tensors for module in modules)

    return replace(
        shape,
        qkv_bias=biased("attn_q", "attn_qkv"),
        output_bias=biased("attn_output"),
        mlp_bias=biased("ffn_up"),
        attention_scale=own.get("attention.scale", float, 0.0) or shape.attention_scale,
    )


def _height(header: Header, tensor: str) -> int:
    if tensor not in header.tensors:
        raise header.damaged(f"it has no tensor {tensor}")
    return header.tensors[tensor].size[0]


def _gpt2(own: Header) -> dict[str, Any]:
    return {
        "model_type": "gpt2",
        "n_embd": own.get("embedding_length", int),
        "n_head": own.get("attention.head_count", int),
        "n_layer": own.get("block_count", int),
        # The converter assumes these two, so the tensors are the better witness.
        "n_inner": _height(own, "blk.0.ffn_up.weight"),
        "n_positions": _height(own, "position_embd.weight"),
        "layer_norm_epsilon": own.get("attention.layer_norm_epsilon", float),
    }


def _decoder(own: Header, name: str) -> dict[str, Any]:
    width, heads, layers = (
        own.get(key, int) for key in ("embedding_length", "attention.head_count", "block_count")
    )
    if layers > len(own.tensors):
        raise own.damaged(f"it has {len(own.tensors)} tensors for {layers:,} layers")
    head_size = own.get("attention.key_length", int, width // max(heads, 1)) or 1
    turned, window = (
        own.get("rope.dimension_count", int, head_size),
        own.get("attention.sliding_window", int, 0),
    )
    config = {
        "model_type": {"gemma3": "gemma3_text", "llama": "mistral"}.get(name, name),
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_hidden_layers": layers,
        "num_key_value_heads": own.get("attention.head_count_kv", int, heads),
        "head_dim": head_size,
        "intermediate_size": own.get("feed_forward_length", int),
        "max_position_embeddings": own.get("context_length", int),
        "rms_norm_eps": own.get("attention.layer_norm_rms_epsilon", float),
        "rope_theta": own.get("rope.freq_base", float, 1e4),
        "rope_local_base_freq": own.get("rope.freq_base_swa", float, 1e4),
        "rope_scaling": _scaling(own),
        "original_max_position_embeddings": own.get("rope.scaling.original_context_length", int, 0) or None,
        # The half keeps the product from rounding down.
        "partial_rotary_factor": 1 if turned == head_size else (turned + 0.5) / head_size,
        "sliding_window": window,
        "use_sliding_window": window > 0,
        "query_pre_attn_scalar": width / max(heads, 1) if (name, layers) in _GEMMA_27B else head_size,
        "attn_logit_softcapping": own.get("attn_logit_softcapping", float, 50.0),
        "final_logit_softcapping": own.get("final_logit_softcapping", float, 30.0 * (name == "gemma2")),
        "no_rope_layers": own.fields.get("attention.rope_pattern"),
    }
    pattern = own.fields.get("attention.sliding_window_pattern", None if window else 1)
    if isinstance(pattern, int):
        pattern = [not pattern or (layer + 1) % pattern for layer in range(layers)]
    if isinstance(pattern, list):
        config["layer_types"] = ["sliding_attention" if slides else "full_attention" for slides in pattern]
    return config


def _scaling(own: Header) -> dict[str, Any] | None:
    factor = own.get("rope.scaling.factor", float, own.get("rope.scale_linear", float, 0.0))
    kind = own.get("rope.scaling.type", str, "linear" if factor else "none")
    if kind in ("none", "longrope"):
        return None
    if own.get("rope.scaling.yarn_ext_factor", float, 1.0) not in (1, -1) or own.get(
        "rope.scaling.yarn_log_multiplier", float, 0.0
    ):
        raise ModelError(f"{own.name} has a variant of YaRN that is not supported. Use its checkpoint.")
    names = {"attention_factor": "attn_factor"} | {key: key for key in ("beta_fast", "beta_slow", "truncate")}
    yarn = {ours: own.fields.get(f"rope.scaling.yarn_{theirs}") for ours, theirs in names.items()}
    return {"rope_type": kind, "factor": factor or 1.0, **yarn}
