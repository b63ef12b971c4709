"""Random checkpoints with a layer for multi-token prediction, under the names that real ones have."""

import re

from checkpoints import write_checkpoint
from modern_families import MODERN, modern_tensors, random_tensor

_AFTER_THE_LAST = (
    ("model.layers.{}",) * 2,
    "model.layers.{}.",
    ("eh_proj", "enorm", "hnorm", "shared_head.norm"),
)
_QWEN = ("mtp.layers.0",) * 2, "mtp.", ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
_NEMOTRON = (
    ("mtp.layers.0", "mtp.layers.1"),
    "mtp.layers.",
    ("0.eh_proj", "0.enorm", "0.hnorm", "1.final_layernorm"),
)
MTP_NAMES = {
    **dict.fromkeys(("glm4_moe", "deepseek_v3", "glm4_moe_lite"), _AFTER_THE_LAST),
    **dict.fromkeys(("qwen3_next", "qwen3_5", "qwen3_5_moe"), _QWEN),
    "nemotron_h, latent": _NEMOTRON,
}
"""Where its attention and its MLP are, and then its projection and three norms."""
IN_GGUFS = [name for name in MTP_NAMES if name != "deepseek_v3"]
"""llama.cpp's converter drops DeepSeek's."""


def with_mtp(name):
    """The config and the tensors."""
    config, tensors, (scopes, prefix, own) = MODERN[name], modern_tensors(name), MTP_NAMES[name]
    layers = {}
    for key in tensors:
        if match := re.fullmatch(r"\w+\.layers\.(\d+)(\..+)", key):
            layers.setdefault(int(match[1]), {})[match[2]] = tensors[key].shape
    size, shapes = config["hidden_size"], {}
    for scope, marks in zip(scopes, (("o_proj",), ("down_proj",)), strict=True):
        last = max(n for n, names in layers.items() if any(mark in key for key in names for mark in marks))
        shapes |= {scope + key: shape for key, shape in layers[last].items() if "linear_attn" not in key}
    shapes |= {f"{prefix}{key}.weight": (size,) if "norm" in key else (size, 2 * size) for key in own}
    if prefix.startswith("model"):  # These repeat the model's own.
        tensors[f"{prefix}embed_tokens.weight".format(len(layers))] = tensors["model.embed_tokens.weight"]
        tensors[f"{prefix}shared_head.head.weight".format(len(layers))] = tensors["lm_head.weight"]
    for key, shape in shapes.items():
        tensors[key.format(len(layers))] = random_tensor(key, shape, config["model_type"])
    return config | {"num_nextn_predict_layers": 1, "mtp_num_hidden_layers": 1}, tensors


def write_with_mtp(folder, name):
    config, tensors = with_mtp(name)
    return write_checkpoint(folder, config, tensors=tensors)
