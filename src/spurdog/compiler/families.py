"""Model families: how each one's configuration and tensor names map to the shared kernels."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from types import MappingProxyType
from typing import Any

from spurdog.compiler.config import Config
from spurdog.compiler.rope import read_rope, rope_section
from spurdog.core.errors import ModelError
from spurdog.core.shape import Shape

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


@dataclass(frozen=True)
class Family:
    read_shape: Callable[[Config], Shape]
    tensors: Mapping[str, str]
    """The module for each role of `Weights`. `{}` is the layer. Roles that share one are stacked."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What transformers assumes where config.json is silent."""
    gain_offset: float = 0.0
    """Added to every norm's weight."""
    transposed: bool = False
    """The layers' matrices are [inputs, outputs]."""
    unused_positions: int = 0
    """Rows at the start of the table of positions."""


def _activation(config: Config, key: str) -> str:
    name = config.get(key, "silu")
    if not isinstance(name, str) or name not in _ACTIVATIONS:
        raise ModelError(f"The activation {name!r} is not supported. These are: {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[name]


def _decoder(config: Config, *, rope: Config | None = None, turns_part: bool = False, **traits: Any) -> Shape:
    """What Llama's descendants share."""
    width, heads, layers = (
        config.count(name) for name in ("hidden_size", "num_attention_heads", "num_hidden_layers")
    )
    head_size = config.count("head_dim", width // heads or None)
    shape = Shape(
        vocab_size=config.count("vocab_size"),
        max_context=config.count("max_position_embeddings", 2048),
        layers=layers,
        width=width,
        hidden=config.count("intermediate_size"),
        heads=heads,
        kv_heads=config.count("num_key_value_heads", heads),
        head_size=head_size,
        norm_eps=config.number("rms_norm_eps", 1e-6),
        attention_scale=head_size**-0.5,
        ropes=(read_rope(config, rope or rope_section(config), head_size, turns_part),),
        layer_ropes=(0,) * layers,
        windows=(0,) * layers,
        tied_embedding=config.flag("tie_word_embeddings"),
        activation=_activation(config, "hidden_act"),
    )
    return replace(shape, **traits)


def _sliding(config: Config, by_default: Callable[[int], bool]) -> list[bool]:
    layers, kinds = config.count("num_hidden_layers"), config.get("layer_types")
    if kinds is None:
        return [by_default(layer) for layer in range(layers)]
    return [
        kind == "sliding_attention"
        for kind in config.choices("layer_types", layers, ("sliding_attention", "full_attention"))
    ]


def _windows(config: Config, sliding: list[bool], enabled: bool = True) -> tuple[int, ...]:
    size = config.count("sliding_window") if enabled and config.get("sliding_window") else 0
    return tuple(size * slides for slides in sliding)


def _biases(config: Config) -> dict[str, Any]:
    return dict.fromkeys(("qkv_bias", "output_bias"), config.flag("attention_bias"))


def _llama(config: Config) -> Shape:
    return _decoder(config, mlp_bias=config.flag("mlp_bias"), **_biases(config))


def _mistral(config: Config) -> Shape:
    return _decoder(config, windows=_windows(config, _sliding(config, lambda layer: True)))


def _qwen2(config: Config) -> Shape:
    sliding = _sliding(config, lambda layer: layer >= config.count("max_window_layers", 28, least=0))
    return _decoder(
        config, qkv_bias=True, windows=_windows(config, sliding, config.flag("use_sliding_window"))
    )


def _qwen3(config: Config) -> Shape:
    return replace(_qwen2(config), head_norms=True, **_biases(config))


def _smollm3(config: Config) -> Shape:
    layers, interval = config.count("num_hidden_layers"), config.count("no_rope_layer_interval", 4)
    turns = [(layer + 1) % interval != 0 for layer in range(layers)]
    if config.get("no_rope_layers") is not None:
        turns = config.choices("no_rope_layers", layers, (0, 1))  # Despite the name, 1 means RoPE.
    windows = _windows(
        config, _sliding(config, lambda layer: not turns[layer]), config.flag("use_sliding_window")
    )
    return replace(_llama(config), layer_ropes=tuple(int(turn) - 1 for turn in turns), windows=windows)


def _phi3(config: Config) -> Shape:
    rope = rope_section(config)
    if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # Early checkpoints' names for it.
        rope = Config({**rope.fields, "rope_type": "longrope"})
    return _decoder(
        config, rope=rope, turns_part=True, windows=_windows(config, _sliding(config, lambda layer: True))
    )


def _gemma(config: Config, sliding: list[bool], rope: Config) -> Shape:
    if config.flag("use_bidirectional_attention"):
        raise ModelError("Gemma with bidirectional attention is not supported.")
    return _decoder(
        config,
        rope=rope,
        windows=_windows(config, sliding),
        activation=_activation(config, "hidden_activation"),
        attention_scale=config.number("query_pre_attn_scalar") ** -0.5,
        embedding_scale=config.count("hidden_size") ** 0.5,
        output_norms=True,
        logit_cap=config.optional("final_logit_softcapping"),
        **_biases(config),
    )


def _gemma2(config: Config) -> Shape:
    shape = _gemma(config, _sliding(config, lambda layer: layer % 2 == 0), rope_section(config))
    return replace(shape, attention_cap=config.optional("attn_logit_softcapping"))


def _gemma3(config: Config) -> Shape:
    sliding = _sliding(config, lambda layer: (layer + 1) % config.count("sliding_window_pattern", 6) != 0)
    far, near = (
        config.section("rope_parameters").section(f"{kind}_attention") for kind in ("full", "sliding")
    )
    shape = _gemma(config, sliding, Config({**far.fields, **config.section("rope_scaling").fields}))
    near = Config({"rope_theta": config.number("rope_local_base_freq", 1e4), **near.fields})
    ropes = (*shape.ropes, read_rope(config, near, shape.head_size))
    return replace(shape, head_norms=True, ropes=ropes, layer_ropes=tuple(map(int, sliding)))


def _gpt2(config: Config) -> Shape:
    if config.flag("scale_attn_by_inverse_layer_idx") or config.flag("add_cross_attention"):
        raise ModelError("GPT-2 with cross-attention, or with attention scaled by layer, is not supported.")
    width, heads, layers = (config.count(name) for name in ("n_embd", "n_head", "n_layer"))
    head_size = max(1, width // heads)
    return Shape(
        vocab_size=config.count("vocab_size"),
        max_context=config.count("n_positions"),
        layers=layers,
        width=width,
        hidden=config.count("n_inner", 4 * width),
        heads=heads,
        kv_heads=heads,
        head_size=head_size,
        norm_eps=config.number("layer_norm_epsilon", 1e-5),
        attention_scale=head_size**-0.5 if config.flag("scale_attn_weights", True) else 1.0,
        ropes=(),
        layer_ropes=(-1,) * layers,
        windows=(0,) * layers,
        tied_embedding=config.flag("tie_word_embeddings", True),
        learned_positions=True,
        layer_norm=True,
        activation=_activation(config, "activation_function"),
        gated=False,
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
    )


def _bert(config: Config, unused_positions: int = 0) -> Shape:
    if config.get("position_embedding_type", "absolute") != "absolute" or config.flag("is_decoder"):
        raise ModelError("BERT with relative positions, or as a decoder, is not supported.")
    scorer = "SequenceClassification" in str(config.get("architectures"))
    if scorer and (labels := len(config.section("id2label").fields) or config.count("num_labels", 2)) != 1:
        raise ModelError(
            f"This classifier has {labels} labels. Only rerankers, which have one, are supported."
        )
    names = {
        "n_embd": "hidden_size",
        "n_head": "num_attention_heads",
        "n_layer": "num_hidden_layers",
        "n_inner": "intermediate_size",
        "vocab_size": "vocab_size",
    }
    sizes = {ours: config.count(theirs) for ours, theirs in names.items()}
    positions = config.count("max_position_embeddings", least=unused_positions + 1) - unused_positions
    shape = _gpt2(Config({**sizes, "n_positions": positions}))
    return replace(
        shape,
        norm_eps=config.number("layer_norm_eps", 1e-12),
        activation=_activation(config, "hidden_act"),
        encoder=True,
        segments=config.count("type_vocab_size", 2),
        scorer=scorer,
    )


_LLAMA = {
    "embedding": "embed_tokens",
    "attention_norm": "layers.{}.input_layernorm",
    "query": "layers.{}.self_attn.q_proj",
    "key": "layers.{}.self_attn.k_proj",
    "value": "layers.{}.self_attn.v_proj",
    "query_norm": "layers.{}.self_attn.q_norm",
    "key_norm": "layers.{}.self_attn.k_norm",
    "output": "layers.{}.self_attn.o_proj",
    "mlp_norm": "layers.{}.post_attention_layernorm",
    "gate": "layers.{}.mlp.gate_proj",
    "up": "layers.{}.mlp.up_proj",
    "down": "layers.{}.mlp.down_proj",
    "final_norm": "norm",
    "head": "lm_head",
}
_GEMMA = _LLAMA | {
    "attention_output_norm": "layers.{}.post_attention_layernorm",
    "mlp_norm": "layers.{}.pre_feedforward_layernorm",
    "mlp_output_norm": "layers.{}.post_feedforward_layernorm",
}
_PHI3 = (
    _LLAMA
    | dict.fromkeys(("query", "key", "value"), "layers.{}.self_attn.qkv_proj")
    | dict.fromkeys(("gate", "up"), "layers.{}.mlp.gate_up_proj")
)
_GPT2 = {
    "embedding": "wte",
    "positions": "wpe",
    "attention_norm": "h.{}.ln_1",
    **dict.fromkeys(("query", "key", "value"), "h.{}.attn.c_attn"),
    "output": "h.{}.attn.c_proj",
    "mlp_norm": "h.{}.ln_2",
    "up": "h.{}.mlp.c_fc",
    "down": "h.{}.mlp.c_proj",
    "final_norm": "ln_f",
    "head": "lm_head",
}
# Each norm is named for what reads it, and comes from the module before. `{before}` is the layer before.
_BERT = {
    "embedding": "embeddings.word_embeddings",
    "positions": "embeddings.position_embeddings",
    "segments": "embeddings.token_type_embeddings",
    "first_norm": "embeddings.LayerNorm",
    "attention_norm": "encoder.layer.{before}.output.LayerNorm",
    **{role: f"encoder.layer.{{}}.attention.self.{role}" for role in ("query", "key", "value")},
    "output": "encoder.layer.{}.attention.output.dense",
    "mlp_norm": "encoder.layer.{}.attention.output.LayerNorm",
    "up": "encoder.layer.{}.intermediate.dense",
    "down": "encoder.layer.{}.output.dense",
    "pooler": "pooler.dense",
    "classifier": "classifier",
}
_ROBERTA = Family(
    partial(_bert, unused_positions=2),
    _BERT | {"pooler": "classifier.dense", "classifier": "classifier.out_proj"},
    {"hidden_act": "gelu"},
    unused_positions=2,
)
_QWEN_DEFAULTS = {"max_position_embeddings": 32_768, "num_key_value_heads": 32, "sliding_window": 4096}
_GEMMA_DEFAULTS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_GEMMA2_DEFAULTS = {
    "max_position_embeddings": 8192,
    "final_logit_softcapping": 30,
    "attn_logit_softcapping": 50,
}
_GEMMA3_DEFAULTS = {"max_position_embeddings": 131_072, "vocab_size": 262_208, "rope_theta": 1e6}

FAMILIES = MappingProxyType(
    {
        "llama": Family(_llama, _LLAMA),
        "mistral": Family(
            _mistral,
            _LLAMA,
            {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096},
        ),
        "qwen2": Family(_qwen2, _LLAMA, _QWEN_DEFAULTS),
        "qwen3": Family(_qwen3, _LLAMA, _QWEN_DEFAULTS | {"head_dim": 128}),
        "gemma2": Family(_gemma2, _GEMMA, _GEMMA_DEFAULTS | _GEMMA2_DEFAULTS, gain_offset=1),
        "gemma3_text": Family(_gemma3, _GEMMA, _GEMMA_DEFAULTS | _GEMMA3_DEFAULTS, gain_offset=1),
        "phi3": Family(
            _phi3,
            _PHI3,
            {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
        ),
        "smollm3": Family(
            _smollm3,
            _LLAMA,
            {
                "max_position_embeddings": 32_768,
                "num_key_value_heads": 4,
                "rope_theta": 2e6,
                "tie_word_embeddings": True,
            },
        ),
        "gpt2": Family(
            _gpt2, _GPT2, {"n_positions": 1024, "activation_function": "gelu_new"}, transposed=True
        ),
        "bert": Family(_bert, _BERT, {"hidden_act": "gelu"}),
        "roberta": _ROBERTA,
        "xlm-roberta": _ROBERTA,
    }
)


def identify(fields: Mapping[str, Any]) -> tuple[Family, Shape]:
    """The family and shape that a `config.json` describes."""
    config = Config(fields)
    if config.get("quantization_config"):
        raise ModelError(
            "Quantized checkpoints are not supported. Use the original, which spurdog quantizes itself."
        )
    name = config.get("model_type")
    if name == "gemma3":  # The text model, without the vision tower beside it.
        name, fields = "gemma3_text", config.section("text_config").fields
    if not isinstance(name, str) or name not in FAMILIES:
        raise ModelError(f"The model type {name!r} is not supported. These are: {', '.join(FAMILIES)}.")
    family = FAMILIES[name]
    shape = family.read_shape(Config({**family.defaults, **fields}))
    if shape.heads % shape.kv_heads:
        raise ModelError(
            f"In config.json, {shape.kv_heads} key-value heads can't serve {shape.heads} heads evenly."
        )
    return family, shape
