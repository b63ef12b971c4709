"""Writes vision.npz, what transformers computes in fp32; vision_shapes.json, what it saves; and
mmproj.tar.xz, what llama.cpp's converter makes of the towers.

python tests/reference/make_vision.py PATH/TO/llama.cpp    # needs torch, transformers and pillow
"""

import json
import subprocess
import sys
import tarfile
import tempfile
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import snapshot_download
from make_logits import saved_shapes
from tokenizers import Tokenizer
from transformers import AutoModelForImageTextToText, AutoTokenizer, Idefics3Processor
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))
from vision_models import CASES, IN_GGUFS, SHAPES, SMOLVLM, picture, word_picture, write_vision_model  # noqa: E402

PROCESSORS = {
    "idefics3": "Idefics3",
    "smolvlm": "SmolVLM",
    "gemma3": "Gemma3",
    "gemma4": "Gemma4",
    "qwen2_vl": "Qwen2VL",
}


def unified_inputs(settings, images):
    """Its own processor needs torchvision. It gives what Gemma 4's does with 3 by 3 patches taken as one."""
    large = settings | {"patch_size": 3 * settings["patch_size"], "pooling_kernel_size": 1}
    return dict(Gemma4ImageProcessorPil(**large)(images, return_tensors="pt"))


def preprocess(name, images):
    config, _, settings = CASES[name]
    if config["model_type"] == "gemma4_unified":
        return unified_inputs(settings, images)
    kind = config["model_type"] if config["model_type"] in PROCESSORS else "qwen2_vl"
    module = import_module(f"transformers.models.{kind}.image_processing_pil_{kind}")
    processor = getattr(module, f"{PROCESSORS[kind]}ImageProcessorPil")(**settings)
    more = {"return_row_col_info": True} if kind in ("idefics3", "smolvlm") else {}
    return dict(processor([images] if more else images, return_tensors="pt", **more))


def image_texts(name, inputs):
    """As each family's processor writes them. Their own classes need torchvision."""
    config = CASES[name][0]
    if "rows" in inputs:
        write = import_module("transformers.models.smolvlm.processing_smolvlm").get_image_prompt_string
        grids = zip(inputs.pop("rows")[0], inputs.pop("cols")[0], strict=True)
        count = 64 // config.get("scale_factor", 2) ** 2
        return [write(*grid, count, "<fake_token_around_image>", "<image>", "<global-img>") for grid in grids]
    if "image_grid_thw" in inputs:
        counts = inputs["image_grid_thw"].prod(1) // 4
        return [f"<|vision_start|>{'<|image_pad|>' * count}<|vision_end|>" for count in counts]
    if "num_crops" in inputs:
        return [
            f"\n\n<start_of_image>{'<image_soft_token>' * 36}<end_of_image>\n\n"
            for _ in inputs.pop("num_crops")
        ]
    return [f"<|image>{'<|image|>' * count}<image|>" for count in inputs.pop("num_soft_tokens_per_image")]


def greedy(model, inputs, count):
    """Each step runs the whole text again, so no cache or position's offset is involved."""
    image_token, rows = model.config.image_token_id, []
    for _ in range(count):
        kind = {"gemma3": "token_type_ids", "idefics3": None, "smolvlm": None}.get(
            model.config.model_type, "mm_token_type_ids"
        )
        types = {kind: (inputs["input_ids"] == image_token).long()} if kind else {}
        with torch.no_grad():
            rows.append(model(**inputs, **types).logits[0, -1].log_softmax(-1))
        # The tests forbid the tokens after 255 too.
        chosen = rows[-1][: 256 if len(rows[-1]) == 300 else None].argmax()
        inputs["input_ids"] = torch.cat([inputs["input_ids"], chosen[None, None]], 1)
    return inputs["input_ids"][0].numpy().astype(np.uint16), torch.stack(rows)


def load(folder):
    model, report = AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"], report
    return model


out = {}
with tempfile.TemporaryDirectory() as scratch, tarfile.open(HERE / "mmproj.tar.xz", "w:xz") as archive:
    shapes = (f'"{name}": {json.dumps(saved_shapes(Path(scratch, name), CASES[name][0]))}' for name in CASES)
    (HERE / "vision_shapes.json").write_text("{\n" + ",\n".join(shapes) + "\n}\n")
    for name in CASES:
        folder, inputs = (
            write_vision_model(Path(scratch, name), name),
            preprocess(name, [picture(), picture(20, 90, 1)]),
        )
        first, second = image_texts(name, inputs)
        text = f"<|im_start|>user\nCompare{first}with{second}and say which is the shark.<|im_end|>\n"
        text += "<|im_start|>assistant\n"
        inputs["input_ids"] = torch.tensor(
            [Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids]
        )
        model, given = load(folder), {}
        text_model = getattr(model.model, "language_model", None) or model.model.text_model
        text_model.register_forward_pre_hook(
            lambda *call, given=given: given.update(call[2]), with_kwargs=True
        )
        out[f"{name} tokens"], logprobs = greedy(model, inputs, 3)
        is_image = out[f"{name} tokens"][:-1] == model.config.image_token_id
        out[f"{name} embeddings"] = given["inputs_embeds"][0].numpy()[is_image][::7].astype(np.float16)
        out[name] = logprobs.numpy()
        # For each shape: how many values the tower gets, their sum and the sum of their squares.
        sums = []
        for shape in SHAPES:
            inputs = preprocess(name, [picture(*shape)])
            pixels = inputs["pixel_values"].double()
            if "image_position_ids" in inputs:
                pixels = pixels[inputs["image_position_ids"][..., 0] >= 0]
                pixels = pixels if name == "gemma4_unified" else 2 * pixels - 1
            frames = 2 if "image_grid_thw" in inputs else 1
            sums.append([pixels.numel() / frames, pixels.sum() / frames, pixels.square().sum() / frames])
        out[f"{name} pixels"] = np.array(sums)
        if name in IN_GGUFS:
            converter, path = Path(sys.argv[1], "convert_hf_to_gguf.py"), Path(scratch, "mmproj.gguf")
            options = [
                "--mmproj",
                "--outtype",
                "f32",
                "--outfile",
                path,
                write_vision_model(folder, name, True),
            ]
            subprocess.run([sys.executable, converter, *options], check=True, stdout=subprocess.DEVNULL)
            archive.add(
                path,
                f"{name}.gguf",
                filter=lambda info: info.replace(mtime=0, uname="", gname="", deep=False),
            )

from_hub = Path(snapshot_download(SMOLVLM, allow_patterns=["*.json"]))
processor = Idefics3Processor(
    Idefics3ImageProcessorPil.from_pretrained(from_hub),
    AutoTokenizer.from_pretrained(from_hub),
    **json.loads((from_hub / "chat_template.json").read_text()),
    image_seq_len=64,
)
content = [{"type": "image", "image": word_picture()}, {"type": "text", "text": "What word is written here?"}]
inputs = processor.apply_chat_template(
    [{"role": "user", "content": content}],
    add_generation_prompt=True,
    tokenize=True,
    return_dict=True,
    return_tensors="pt",
)
del inputs["attention_mask"]
model = load(SMOLVLM)
with torch.no_grad():
    features = model.model.get_image_features(
        inputs["pixel_values"], inputs["pixel_attention_mask"]
    ).pooler_output
out["real tokens"], logprobs = greedy(
    model, {"input_ids": inputs["input_ids"], "image_hidden_states": features}, 10
)
out["real top"], out["real logprobs"] = (
    logprobs.topk(8).indices.numpy().astype(np.uint16),
    logprobs.topk(8).values.numpy(),
)
np.savez_compressed(HERE / "vision.npz", **out)
