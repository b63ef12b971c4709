"""Small random vision-language checkpoints, and pictures to show them.

Their tensors' names and shapes are those that transformers saves, as reference/make_vision.py records them.
"""

import functools
import io
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import PIL.Image
from checkpoints import TINY, byte_tokenizer, write_checkpoint
from families import FAMILIES
from modern_families import MODERN, random_tensor
from PIL import ImageDraw, ImageFont

from spurdog.core.layouts import PackedModel
from spurdog.weights.checkpoint import Checkpoint
from spurdog.weights.tower import checkpoint_tower

REFERENCES = Path(__file__).parent / "reference"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TOKENS = (
    *("<image>", "<fake_token_around_image>", "<global-img>"),
    *("<start_of_image>", "<image_soft_token>", "<end_of_image>"),
    *("<|image>", "<|image|>", "<image|>"),
    *("<|vision_start|>", "<|image_pad|>", "<|vision_end|>"),
)
ID = {text: number for number, text in enumerate(TOKENS, 259)}
_SIZES = {"hidden_size": 40, "intermediate_size": 50, "patch_size": 4}
_VIT = _SIZES | {"num_hidden_layers": 2, "num_attention_heads": 2}
_GEMMA4 = _VIT | {"head_dim": 24, "num_key_value_heads": 2, "position_embedding_size": 64}
_QWEN = _SIZES | {"depth": 3, "num_heads": 2, "out_hidden_size": 72, "num_position_embeddings": 25}
_HALVES = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.5, 0.6, 0.7]}
_QWEN_IDS = {"image_token_id": ID["<|image_pad|>"], "vision_start_token_id": ID["<|vision_start|>"]}
_QWEN_PROCESSOR = _HALVES | {"patch_size": 4, "size": {"shortest_edge": 1024, "longest_edge": 6400}}
_GEMMA4_PROCESSOR = {"patch_size": 4, "max_soft_tokens": 70, "image_mean": [0, 0, 0], "image_std": [1, 1, 1]}
_MROPE = {"rope_type": "default", "rope_theta": 50.0, "mrope_interleaved": True}


def _case(model_type, text, vision, written, processor, **fields):
    """`written` is what its chat template writes for an image."""
    tied = text.get("tie_word_embeddings", False)
    config = {
        "model_type": model_type,
        "text_config": text,
        "vision_config": vision,
        "tie_word_embeddings": tied,
    }
    return config | fields, written, processor


_SMOL = (
    {key: value for key, value in TINY.items() if key != "architectures"} | {"pad_token_id": 0},
    _VIT | {"image_size": 32},
    "<image>",
    _HALVES | {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
)
CASES = {
    "idefics3": _case("idefics3", *_SMOL, image_token_id=ID["<image>"], pad_token_id=0),
    "smolvlm": _case("smolvlm", *_SMOL, image_token_id=ID["<image>"], pad_token_id=0, scale_factor=4),
    "gemma3": _case(
        "gemma3",
        FAMILIES["gemma3"] | {"sliding_window": 30},
        _VIT | {"image_size": 48, "vision_use_head": False},
        "<start_of_image>",
        _HALVES | {"size": {"height": 48, "width": 48}, "image_seq_length": 36},
        image_token_index=ID["<image_soft_token>"],
        mm_tokens_per_image=36,
    ),
    "gemma4": _case(
        "gemma4",
        MODERN["gemma4"] | {"pad_token_id": 3},
        _GEMMA4 | {"use_clipped_linears": True},
        "<|image|>",
        _GEMMA4_PROCESSOR,
        image_token_id=ID["<|image|>"],
    ),
    "gemma4, bidirectional": _case(
        "gemma4",
        MODERN["gemma4"] | {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0},
        _GEMMA4 | {"standardize": True, "num_key_value_heads": 1},
        "<|image|>",
        _GEMMA4_PROCESSOR,
        image_token_id=ID["<|image|>"],
    ),
    "gemma4_unified": _case(
        "gemma4_unified",
        MODERN["gemma4_unified"] | {"use_bidirectional_attention": "vision"},
        {
            "patch_size": 4,
            "pooling_kernel_size": 3,
            "mm_embed_dim": 72,
            "output_proj_dims": 72,
            "mm_posemb_size": 70,
        },
        "<|image|>",
        _GEMMA4_PROCESSOR,
        audio_config={"audio_embed_dim": 16},
        image_token_id=ID["<|image|>"],
    ),
    "qwen3_vl": _case(
        "qwen3_vl",
        MODERN["qwen3_vl"]["text_config"] | {"rope_parameters": _MROPE | {"mrope_section": [6, 4, 2]}},
        _QWEN | {"deepstack_visual_indexes": [0, 1]},
        "<|vision_start|><|image_pad|><|vision_end|>",
        _QWEN_PROCESSOR,
        **_QWEN_IDS,
    ),
    "qwen3_5": _case(
        "qwen3_5",
        {key: value for key, value in MODERN["qwen3_5"].items() if key != "rope_theta"}
        | {"rope_parameters": _MROPE | {"mrope_section": [1, 2, 2], "partial_rotary_factor": 0.5}},
        _QWEN,
        "<|vision_start|><|image_pad|><|vision_end|>",
        _QWEN_PROCESSOR,
        **_QWEN_IDS,
    ),
}
IN_GGUFS = {
    "idefics3": "Idefics3ForConditionalGeneration",
    "gemma3": "Gemma3ForConditionalGeneration",
    "gemma4": "Gemma4ForConditionalGeneration",
    "gemma4, bidirectional": "Gemma4ForConditionalGeneration",
    "gemma4_unified": "Gemma4UnifiedForConditionalGeneration",
    "qwen3_vl": "Qwen3VLForConditionalGeneration",
}
"""The cases that reference/mmproj.tar.xz has, with the class that llama.cpp's converter knows each by."""
SHAPES = [(53, 37), (20, 90), (64, 64), (5, 3), (300, 7), (31, 33)]
"""Widths and heights, for checking the resizing."""


def template(written):
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{% if part.type == 'image' %}" + written + "{% else %}{{ part.text }}"
        "{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


@functools.cache
def _shapes():
    return json.loads((REFERENCES / "vision_shapes.json").read_text())


def _tensor(name, shape, config):
    if name.endswith(("_min", "_max")):  # Each is its own, and tight enough to matter.
        size = abs(random_tensor(name, [1], "").astype(np.float32)[0]) + 0.7
        return np.array(size if name.endswith("max") else -size, np.float32)
    is_text = not any(word in name for word in ("vis", "projector", "connector"))
    values = random_tensor(name, shape, config["text_config"]["model_type"] if is_text else "")
    is_offset = config["model_type"] == "gemma3" and "norm" in name and "vision_tower" not in name
    # A patch's weights have several axes of inputs.
    scale = np.prod(shape[1:-1]) ** -0.5 if len(shape) > 3 else 1
    return (values.astype(np.float32) * scale - is_offset).astype(values.dtype)


def write_vision_model(folder, name, periodic=False):
    """With `periodic`, each tensor repeats 251 values, so that it compresses well."""
    config, written, processor = CASES[name]
    tensors = {
        pattern.replace("#", str(layer)): _tensor(pattern.replace("#", str(layer)), shape, config)
        for pattern, (layers, _, shape) in _shapes()[name].items()
        for layer in layers
    }
    if periodic:
        tensors = {key: np.resize(values.ravel()[:251], values.shape) for key, values in tensors.items()}
        if name == "gemma3":  # As Google's checkpoints have them, which is all that the converter knows.
            tensors = {key.replace("tower.", "tower.vision_model."): each for key, each in tensors.items()}
        config = config | {"architectures": [IN_GGUFS[name]]}
    write_checkpoint(folder, config, tensors=tensors)
    tokenizer = byte_tokenizer()
    last = tokenizer["added_tokens"][-1]
    texts = [*TOKENS, *(f"<{n}>" for n in range(259 + len(TOKENS), TINY["vocab_size"]))]
    tokenizer["added_tokens"] += [last | {"id": n, "content": text} for n, text in enumerate(texts, 259)]
    files = {
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": {"eos_token": "<|im_end|>", "chat_template": template(written)},
        "preprocessor_config.json": processor,
    }
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content))
    return folder


def packed_models(folder, name):
    """Its language model, with adapters enabled, and its tower."""
    checkpoint = Checkpoint(write_vision_model(folder, name))
    tower = checkpoint_tower(folder, checkpoint.spec, checkpoint.tensors).reader.spec
    text = replace(checkpoint.spec.with_images(tower.head.inputs), lora=True)
    return [PackedModel.preset(spec, "int8") for spec in (text, tower)]


def picture(width=53, height=37, seed=0):
    """Large patches of colour, which pooling doesn't average away, with noise on them."""
    random = np.random.RandomState(seed)
    colours = random.randint(0, 2, (3, 3, 3))[np.arange(height) * 3 // height][
        :, np.arange(width) * 3 // width
    ]
    return PIL.Image.fromarray((colours * 191 + random.randint(0, 65, (height, width, 3))).astype(np.uint8))


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def word_picture(word="SHARK", size=(640, 160)):
    image = PIL.Image.new("RGB", size, "white")
    ImageDraw.Draw(image).text((120, 20), word, fill="black", font=ImageFont.load_default(110))
    return image


def conversation(*images):
    """Two pictures by default, with text around and between them."""
    first, *rest = images or (picture(), picture(20, 90, 1))
    parts = [{"type": "text", "text": "Compare"}, {"type": "image", "image": first}]
    for image in rest:
        parts += [{"type": "text", "text": "with"}, {"type": "image", "image": image}]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "and say which is the shark."}]}]
