"""Small random Llama checkpoints, the same on every machine."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

# No size is a multiple of 32, and the logits are wider than the tokenizer.
TINY = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 300,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10_000.0,
    "tie_word_embeddings": False,
    "eos_token_id": 258,
}
_LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "odd": TINY,
    "biased": TINY
    | {"attention_bias": True, "mlp_bias": True, "head_dim": 80, "num_key_value_heads": 6}
    | {"rope_scaling": {"rope_type": "llama3", **_LLAMA3}},
    "tied": TINY
    | {"tie_word_embeddings": True, "hidden_size": 160, "head_dim": 128}
    | {"num_attention_heads": 10, "num_key_value_heads": 1}
    | {"rope_scaling": {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}},
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
ROPE_CASES = {
    "unstated": {},
    "type": {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 2}},
    "rope_type": {"rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", **_LLAMA3}},
    "rope_parameters": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e5}},
    "yarn": {"rope_parameters": {**_YARN, "rope_theta": 1e3, "beta_fast": 8, "truncate": False}},
    "yarn mscale": {"rope_scaling": {**_YARN, "mscale": 1.0, "mscale_all_dim": 0.5}},
}
SPECIALS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def random_tensors(config):
    random = np.random.RandomState(0)  # Its stream is frozen across numpy's versions.
    width, hidden, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    tensors = {}

    def linear(name, outputs, inputs, bias=False, gain=1.0):
        tensors[f"{name}.weight"] = random.randn(outputs, inputs) * gain / inputs**0.5
        if bias:
            tensors[f"{name}.bias"] = random.randn(outputs) / 2

    def norm(name):
        tensors[f"{name}.weight"] = random.uniform(0.5, 1.5, width)

    linear("model.embed_tokens", config["vocab_size"], width, gain=2.0)
    for n in range(config["num_hidden_layers"]):
        layer = f"model.layers.{n}"
        norm(f"{layer}.input_layernorm")
        norm(f"{layer}.post_attention_layernorm")
        for name, shape in {
            "q": (queries, width),
            "k": (keys, width),
            "v": (keys, width),
            "o": (width, queries),
        }.items():
            linear(f"{layer}.self_attn.{name}_proj", *shape, config.get("attention_bias"))
        for name, shape in {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}.items():
            linear(f"{layer}.mlp.{name}_proj", *shape, config.get("mlp_bias"))
    norm("model.norm")
    if not config["tie_word_embeddings"]:
        linear("lm_head", config["vocab_size"], width, gain=2.0)
    return {name: values.astype(ml_dtypes.bfloat16) for name, values in tensors.items()}


def outlier_tensors():
    """One outlier to a group. The transform spreads it evenly, which gives the largest integer sums."""
    tensors = random_tensors(TINY)
    for name, values in tensors.items():
        if "proj" in name:
            values[:, ::32] = 30
    tensors["model.embed_tokens.weight"][:, ::32] = 1000
    return tensors


def byte_tokenizer():
    """Token n is byte n."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    spare = iter(range(256, 512))
    vocab = {chr(byte if byte in printable else next(spare)): byte for byte in range(256)}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": 256 + n, "content": text, **flags} for n, text in enumerate(SPECIALS)],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }


def add_tokens(folder, count):
    """Gives the tokenizer `count` ids, so that a prompt may hold any of them."""
    tokenizer = byte_tokenizer()
    last = tokenizer["added_tokens"][-1]
    tokenizer["added_tokens"] += [last | {"id": n, "content": f"<{n}>"} for n in range(last["id"] + 1, count)]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def write_checkpoint(folder, config=TINY, shards=1, tensors=None):
    folder.mkdir(parents=True, exist_ok=True)
    tensors = tensors or random_tensors(config)
    files = {
        "config.json": config,
        "tokenizer.json": byte_tokenizer(),
        "tokenizer_config.json": {"eos_token": "<|im_end|>", "chat_template": CHATML},
    }
    homes = dict.fromkeys(tensors, "model.safetensors")
    if shards > 1:
        homes = {name: f"model-{n % shards + 1}-of-{shards}.safetensors" for n, name in enumerate(tensors)}
        files["model.safetensors.index.json"] = {"weight_map": homes}
    for home in set(homes.values()):
        save_file(
            {name: tensors[name] for name in tensors if homes[name] == home}, folder / home, {"format": "pt"}
        )
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder
