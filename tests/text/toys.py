"""Small tokenizers of each kind that checkpoints use, and the conversations that are tried on them."""

import json
from pathlib import Path

SPECIAL = ["<unk>", "<s>", "</s>"]
MERGES = [("▁", "a"), ("▁a", "b"), ("c", "d"), ("▁", "▁"), ("E", "N"), ("EN", "D")]
SPACE_BACK = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
STRIP = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}

# Uses what real templates lean on: BOS, whitespace control, tojson, loop controls, `generation`, raising.
TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if message.role == 'system' and not loop.first %}
        {{ raise_exception('System comes first, not ' + message.content) }}
    {% endif %}
    {% if 'tool_calls' in message %}
[call]{{ message.tool_calls[0].function | tojson }}{{ eos_token }}
        {% continue %}
    {% endif %}
[{{ message.role }}] {% generation %}{{ message.content | trim }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt and tools is none %}[assistant]{% endif %}"""

CHATS = [
    [{"role": "user", "content": "What is the capital of France?"}],
    [
        {"role": "system", "content": "  ab cd\n\n"},
        {"role": "user", "content": "日本語 😀 é<b>"},
        {"role": "assistant", "content": ""},
        {"role": "user", "content": "\tIn 1789, ab<|im_ </ s>"},
    ],
    [
        {"role": "user", "content": "ab"},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"function": {"name": "天气", "arguments": {"z": "<é>", "a": 1}}}],
        },
        {"role": "tool", "content": "cd"},
    ],
]


def write(folder: Path, kind: str) -> Path:
    """`kind` is llama2 or mistral (the two layouts of SentencePiece with byte fallback), or words."""
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *map(chr, range(33, 127))]
    vocab = {piece: i for i, piece in enumerate([*pieces, *map("".join, MERGES)])}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    bos, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    spec = {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [{"id": vocab[token], "content": token, **flags} for token in SPECIAL],
        "model": {"type": "BPE", "vocab": vocab, "merges": MERGES, "byte_fallback": True},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [bos, text],
            "pair": [bos, text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "decoder": {
            "type": "Sequence",
            "decoders": [SPACE_BACK, {"type": "ByteFallback"}, {"type": "Fuse"}, STRIP],
        },
    }
    if kind == "llama2":
        spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
        spec["normalizer"] = {
            "type": "Sequence",
            "normalizers": [{"type": "Prepend", "prepend": "▁"}, spaces],
        }
    elif kind == "mistral":
        spec["pre_tokenizer"] = METASPACE
    else:
        spec["model"] = {"type": "WordLevel", "vocab": vocab, "unk_token": "<unk>"}
        spec["pre_tokenizer"], spec["decoder"] = {"type": "Whitespace"}, None
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
