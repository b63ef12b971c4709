"""Random LoRA adapters for the small checkpoints, in PEFT's form."""

import json
import re
import zlib

import numpy as np
from checkpoints import TINY, add_tokens
from families import write_family
from safetensors import safe_open
from safetensors.numpy import save_file

_LLAMA = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
_DELTA_NET = ["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"]
PLAIN = {"r": 8, "lora_alpha": 16, "target_modules": _LLAMA}
CASES = {
    "plain": ("llama", PLAIN),
    "patterns": (
        "llama",
        PLAIN
        | {"use_rslora": True, "lora_alpha": 3, "exclude_modules": ["1.mlp.up_proj"]}
        | {
            "rank_pattern": {"k_proj": 3, r"layers\.1\..*down_proj": 70},
            "alpha_pattern": {"self_attn.v_proj": 9},
        },
    ),
    "regex": ("llama", {"r": 16, "lora_alpha": 16, "target_modules": r".*\.(q|v|up)_proj"}),
    "layers": ("llama", PLAIN | {"layers_to_transform": [1], "layers_pattern": "layers"}),
    "layer 0": ("llama", PLAIN | {"layers_to_transform": 0}),
    "phi3": ("phi3", PLAIN | {"target_modules": ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"]}),
    "gpt2": ("gpt2", PLAIN | {"target_modules": ["c_attn", "c_proj", "c_fc"], "fan_in_fan_out": True}),
    "qwen3_5": ("qwen3_5", PLAIN | {"target_modules": _LLAMA + _DELTA_NET}),
    "shared expert": ("qwen3_5_moe", PLAIN | {"target_modules": r".*(shared_expert\.\w+_proj|q_proj)"}),
    "deepseek_v3": (
        "deepseek_v3",
        PLAIN | {"target_modules": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]},
    ),
    "gemma4": (
        "gemma4",
        PLAIN | {"target_modules": [*_LLAMA, "per_layer_input_gate", "per_layer_projection"]},
    ),
}
"""Each one's family and config."""
IN_GGUFS = {
    "plain": "LlamaForCausalLM",
    "regex": "LlamaForCausalLM",
    "phi3": "Phi3ForCausalLM",
    "qwen3_5": "Qwen3_5ForCausalLM",
}
"""The cases that reference/adapters.tar.xz has, with the class that llama.cpp's converter knows each by."""
_NOT_ADAPTED = re.compile(
    r"embed|wte|wpe|lm_head|\.experts\.|mlp\.gate$|shared_expert_gate|kv_b_proj|model_projection"
)


def write_base(folder, case):
    return add_tokens(write_family(folder, CASES[case][0]), TINY["vocab_size"])


def adapter_tensors(base, config, seed=0):
    """For every linear layer, targeted or not, so that the config has to choose."""
    tensors = {}
    with safe_open(base / "model.safetensors", "numpy") as file:
        shapes = {name.removesuffix(".weight"): file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    for name, shape in shapes.items():
        if len(shape) != 2 or _NOT_ADAPTED.search(name):
            continue
        outputs, inputs = shape[::-1] if config.get("fan_in_fan_out") else shape
        patterns = config.get("rank_pattern", {}).items()
        rank = next((rank for pattern, rank in patterns if re.search(f"{pattern}$", name)), config["r"])
        random = np.random.RandomState(zlib.crc32(name.encode()) + seed)
        module = "base_model.model." + "transformer." * name.startswith("h.") + name
        # Few distinct values, so that they compress well.
        tensors[f"{module}.lora_A.weight"] = random.randint(-3, 4, (rank, inputs)) / 128
        tensors[f"{module}.lora_B.weight"] = random.randint(-3, 4, (outputs, rank)) / 4
    return {name: values.astype(np.float32) for name, values in tensors.items()}


def write_adapter(folder, base, config=PLAIN, seed=0, tensors=None):
    folder.mkdir(parents=True, exist_ok=True)
    fields = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": str(base), **config}
    (folder / "adapter_config.json").write_text(json.dumps(fields))
    save_file(tensors or adapter_tensors(base, config, seed), folder / "adapter_model.safetensors")
    return folder
