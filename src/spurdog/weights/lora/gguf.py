"""Reads an adapter that llama.cpp's converter wrote."""

import math
from pathlib import Path

import numpy as np

from spurdog.core.errors import ModelError
from spurdog.models import by_architecture
from spurdog.weights.gguf.header import read_files
from spurdog.weights.gguf.names import SOURCES
from spurdog.weights.gguf.tensors import GgufTensor
from spurdog.weights.lora.modules import LowRank, StoredAdapter, check_module
from spurdog.weights.reader import Floats


def read_gguf_adapter(path: Path, name: str) -> StoredAdapter:
    header = read_files([path])
    if header.get("general.type", str, "") != "adapter" or header.get("adapter.type", str, "") != "lora":
        raise ModelError(
            f"{name} is a GGUF, but not a LoRA adapter. Give one that convert_lora_to_gguf.py wrote."
        )
    if "adapter.alora.invocation_tokens" in header.fields:
        raise ModelError(
            f"{name} has alora_invocation_tokens, which is not supported. Use a plain LoRA adapter."
        )
    architecture, alpha = (
        header.get("general.architecture", str),
        header.get("adapter.lora.alpha", float, 0.0),
    )
    if not ((family := by_architecture().get(architecture)) and family.gguf):
        raise ModelError(f"{name} is for the architecture {architecture!r:.80}, which is not supported.")

    def read(key: str) -> Floats:
        if key not in header.tensors:
            raise header.damaged(f"it has no tensor {key}")
        tensor = GgufTensor(header, key, header.tensors[key])
        try:
            return tensor.floats(slice(0, math.prod(tensor.shape[:-1]))).reshape(tensor.shape)
        except NotImplementedError:
            raise ModelError(
                f"In {name}, {key} is {tensor.tensor.kind.name}. Convert the adapter as f16."
            ) from None

    modules = {}
    for key in header.tensors:
        module, _, side = key.rpartition(".weight.lora_")
        if side not in ("a", "b"):
            raise ModelError(
                f"{name} has the tensor {key}, which is not part of LoRA. Merge the adapter into its base."
            )
        if module not in modules:
            a, b = (read(f"{module}.weight.lora_{each}") for each in "ab")
            with np.errstate(all="ignore"):
                b = b * np.float32(alpha / max(len(a), 1) if alpha else 1)
            check_module(name, module, a, b)
            modules[module] = LowRank(a, b)
    gguf = family.gguf
    return StoredAdapter(name, modules, {**SOURCES, **gguf.tensors}, ("",), gguf.interleaved_rope, gguf.adapt)
