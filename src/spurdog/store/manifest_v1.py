"""Reads a manifest of format version 1, which had one set of fields for all layers, and six layouts."""

import re
from collections.abc import Mapping
from typing import Any

from spurdog.core.layouts import INT4, INT4_ROTATED, INT8, INT8_ROTATED, PackedModel
from spurdog.core.spec import Attention, Block, Embedding, LmHead, Mlp, ModelSpec, Norm, Pooler, QkNorm, Rope

_PRESETS = {"int8-hadamard32-v1": "int8", "bf16-v1": "bf16"}
# A GGUF's layout named the bits of each of these.
_MATRICES = ("embedding", "qkv", "output", "gate_up", "down", "head")


def read_model(fields: Mapping[str, Any]) -> PackedModel:
    """Raises LookupError, TypeError or ValueError on fields that version 1 never wrote."""
    spec, name = _read_spec(fields["shape"]), fields["layout"]
    if name in _PRESETS:
        return PackedModel.preset(spec, _PRESETS[name])
    if name == "int4-hadamard32-v1":
        layouts = dict.fromkeys(_MATRICES, INT4_ROTATED) | dict.fromkeys(("embedding", "head"), INT8_ROTATED)
    elif match := re.fullmatch("plain32-v1:([48]{6})", name):
        layouts = {
            role: INT4 if bits == "4" else INT8 for role, bits in zip(_MATRICES, match[1], strict=True)
        }
    else:
        raise ValueError(f"its layout is {name!r}")
    return PackedModel(
        spec, {t.name: layouts[matrix.role] for matrix in spec.matrices for t in matrix.weights}
    )


def _read_spec(shape: Mapping[str, Any]) -> ModelSpec:
    def count(name: str) -> int:
        if type(shape[name]) is not int or shape[name] < 1:
            raise ValueError(f"{name} is {shape[name]!r}")
        return int(shape[name])

    is_encoder, eps = shape["encoder"], shape["norm_eps"]
    norm = Norm(eps, "layer" if shape["layer_norm"] else "rms", replaces_residual=is_encoder)
    post_norm = Norm(eps) if shape["output_norms"] else None
    mlp = Mlp(count("hidden"), shape["activation"], shape["gated"], shape["mlp_bias"])
    ropes: dict[int, Rope] = dict(enumerate(map(_read_rope, shape["ropes"])))

    def layer(number: int) -> tuple[Block, Block]:
        index = shape["layer_ropes"][number]
        attention = Attention(
            num_heads=count("heads"),
            num_kv_heads=count("kv_heads"),
            head_dim=count("head_size"),
            scale=shape["attention_scale"],
            rope=None if not ropes else ropes[0].disabled() if index == -1 else ropes[index],
            sliding_window=int(shape["windows"][number]) or None,
            causal=not is_encoder,
            qk_norm=QkNorm(eps) if shape["head_norms"] else None,
            softcap=shape["attention_cap"] or None,
            qkv_bias=shape["qkv_bias"],
            output_bias=shape["output_bias"],
        )
        return Block(attention, norm, post_norm), Block(mlp, norm, post_norm)

    lm_head = LmHead(shape["tied_embedding"], softcap=shape["logit_cap"] or None)
    return ModelSpec(
        vocab_size=count("vocab_size"),
        hidden_size=count("width"),
        max_context=count("max_context"),
        layers=tuple(map(layer, range(count("layers")))),
        final_norm=norm,
        head=Pooler(shape["scorer"]) if is_encoder else lm_head,
        embedding=Embedding(
            shape["embedding_scale"],
            shape["learned_positions"],
            count("segments") if shape["segments"] else None,
        ),
    )


def _read_rope(rope: Mapping[str, Any]) -> Rope:
    short, long = (tuple(map(float, rope[name])) for name in ("frequencies", "long_frequencies"))
    return Rope(short, rope["gain"], long, int(rope["long_after"]))
