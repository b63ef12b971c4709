"""Finds a GGUF's spec, by writing its metadata as the config.json of the same family."""

from dataclasses import replace
from reprlib import repr as brief
from typing import Any

from spurdog.core.errors import ModelError
from spurdog.core.spec import Attention, Branch, Experts, Mlp, ModelSpec
from spurdog.models import by_architecture, identify
from spurdog.models.common.config import Config
from spurdog.models.common.family import Gguf
from spurdog.weights.gguf.header import Header
from spurdog.weights.gguf.pooling import with_pooling

_SCORING = {1: "softmax", 2: "sigmoid", 3: "softmax"}


def read_spec(header: Header) -> tuple[Gguf, ModelSpec]:
    """The spec lacks RoPE's factors, which are tensors."""
    name = header.get("general.architecture", str)
    known = by_architecture()
    if name not in known:
        raise ModelError(
            f"{header.name} has the architecture {brief(name)}, which is not supported. "
            f"These are: {', '.join(sorted(known))}."
        )
    model_type, gguf = known[name].model_types[0], known[name].gguf
    assert gguf
    own = replace(header, fields={k.removeprefix(f"{name}."): v for k, v in header.fields.items()})
    if own.get("general.type", str, "") == "adapter":
        raise ModelError(f"{header.name} is a LoRA adapter. Serve its base, with --lora NAME={header.name}.")
    config = {"model_type": model_type, **_usual_config(own), **_experts_config(own)}
    rows = {key: tensor.size[0] for key, tensor in header.tensors.items()}
    try:
        particular = dict(gguf.config(Config(own.fields | rows)))
        if scaling := particular.pop("rope_scaling", None):
            config["rope_scaling"] = (config["rope_scaling"] or {}) | scaling
        _, spec = identify(config | particular)
    except ModelError as error:
        raise ModelError(f"{header.name}: {error}".replace("config.json", "its metadata")) from error

    if own.get("rope.scaling.yarn_log_multiplier", float, 0.0) and "mscale_all_dim" not in (scaling or ()):
        raise _unknown_yarn(own)
    routers = [branch.router for _, branch in spec.branches if isinstance(branch, Experts)]
    if own.get("expert_count", int, 0) and not routers:
        raise ModelError(
            f"{header.name} is a mixture of experts, which {name} models aren't. Use another file."
        )
    if (
        routers
        and _SCORING.get(own.get("expert_gating_func", int, 0), routers[0].scoring) != routers[0].scoring
    ):
        raise ModelError(
            f"{header.name} scores its experts in a way that is not supported. Use another model."
        )

    with_bias = {key.split(".")[-2] for key in header.tensors if key.endswith(".bias")}

    def as_stored(branch: Branch) -> Branch:
        if isinstance(branch, Mlp):
            return replace(branch, bias="ffn_up" in with_bias)
        if not isinstance(branch, Attention):
            return gguf.adapt(branch)
        return replace(
            branch,
            scale=own.get("attention.scale", float, 0.0) or branch.scale,
            qkv_bias=bool(with_bias & {"attn_q", "attn_qkv"}),
            output_bias="attn_output" in with_bias,
        )

    try:
        return gguf, with_pooling(own, spec.map_branches(as_stored))
    except ValueError as error:
        raise header.damaged(f"its attention's {error}") from error


def _usual_config(own: Header) -> dict[str, Any]:
    """The fields that most families have."""
    hidden_size, heads, layers = (
        own.get(key, int) for key in ("embedding_length", "attention.head_count", "block_count")
    )
    layers -= own.get("nextn_predict_layers", int, 0)
    if layers > len(own.tensors):
        raise own.damaged(f"it has {len(own.tensors)} tensors for {layers:,} layers")
    if "token_embd.weight" not in own.tensors:
        raise own.damaged("it has no tensor token_embd.weight")
    head_dim = own.get("attention.key_length", int, hidden_size // max(heads, 1)) or 1
    rotary_dim, window = (
        own.get("rope.dimension_count", int, head_dim),
        own.get("attention.sliding_window", int, 0),
    )
    config = {
        "vocab_size": own.tensors["token_embd.weight"].size[0],
        "tie_word_embeddings": "output.weight" not in own.tensors,
        "hidden_size": hidden_size,
        "num_attention_heads": heads,
        "num_hidden_layers": layers,
        "num_key_value_heads": _widest(own, "attention.head_count_kv") or heads,
        "head_dim": head_dim,
        "intermediate_size": _widest(own, "feed_forward_length"),
        "rope_theta": own.get("rope.freq_base", float, 1e4),
        "rope_scaling": _rope_scaling(own),
        "original_max_position_embeddings": own.get("rope.scaling.original_context_length", int, 0) or None,
        # The half keeps the product from rounding down.
        "partial_rotary_factor": 1 if rotary_dim == head_dim else (rotary_dim + 0.5) / head_dim,
        "sliding_window": window,
        "use_sliding_window": window > 0,
    }
    if "attention.layer_norm_epsilon" not in own.fields:  # Models with LayerNorm read their own.
        config["rms_norm_eps"] = own.get("attention.layer_norm_rms_epsilon", float)
    if "position_embd.weight" not in own.tensors:
        config["max_position_embeddings"] = own.get("context_length", int)
    pattern = own.fields.get("attention.sliding_window_pattern", None if window else 1)
    if isinstance(pattern, int):
        pattern = [not pattern or (layer + 1) % pattern for layer in range(layers)]
    if isinstance(pattern, list):
        config["layer_types"] = ["sliding_attention" if slides else "full_attention" for slides in pattern]
    return config


def _widest(own: Header, key: str) -> object:
    """A hybrid has a number for each layer, which is 0 where the layer lacks that part."""
    return (
        max(own.items(key, int), default=0) if isinstance(own.fields.get(key), list) else own.fields.get(key)
    )


def _experts_config(own: Header) -> dict[str, Any]:
    if not (count := own.get("expert_count", int, 0)):
        return {}
    return {
        **dict.fromkeys(("num_local_experts", "num_experts"), count),
        "num_experts_per_tok": own.get("expert_used_count", int),
        "moe_intermediate_size": own.fields.get("expert_feed_forward_length"),
        "n_shared_experts": own.get("expert_shared_count", int, 0),
        "first_k_dense_replace": own.get("leading_dense_block_count", int, 0),
        "routed_scaling_factor": own.get("expert_weights_scale", float, 0.0) or 1,
        "n_group": own.get("expert_group_count", int, 0) or 1,
        "topk_group": own.get("expert_group_used_count", int, 0)
        or own.get("expert_group_count", int, 0)
        or 1,
    }


def _unknown_yarn(own: Header) -> ModelError:
    return ModelError(f"{own.name} has a variant of YaRN that is not supported. Use its checkpoint.")


def _rope_scaling(own: Header) -> dict[str, Any] | None:
    factor = own.get("rope.scaling.factor", float, own.get("rope.scale_linear", float, 0.0))
    kind = own.get("rope.scaling.type", str, "linear" if factor else "none")
    if kind in ("none", "longrope"):
        return None
    if own.get("rope.scaling.yarn_ext_factor", float, 1.0) not in (1, -1):
        raise _unknown_yarn(own)
    names = {"attention_factor": "attn_factor"} | {key: key for key in ("beta_fast", "beta_slow", "truncate")}
    yarn = {ours: own.fields.get(f"rope.scaling.yarn_{theirs}") for ours, theirs in names.items()}
    return {"rope_type": kind, "factor": factor or 1.0, **yarn}
