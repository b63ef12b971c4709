"""Bundles of real models' shapes with random weights, written as fast as the disk takes them."""

import json
from collections.abc import Iterator
from itertools import count, islice, product
from pathlib import Path
from string import ascii_lowercase

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from spurdog.core.bundle import WEIGHTS
from spurdog.core.layouts import Layout, PackedModel
from spurdog.core.parameters import GROUP
from spurdog.models import identify
from spurdog.store.manifest import write_manifest
from spurdog.weights import archive
from spurdog.weights.quantize import pack_floats

_COMMON = {"num_attention_heads": 32, "head_dim": 128, "tie_word_embeddings": False, "rms_norm_eps": 1e-5}
_COMMON |= {"max_position_embeddings": 16384, "rope_theta": 5e5}
SHAPES = {
    "llama-8b": _COMMON
    | {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 128256}
    | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_key_value_heads": 8},
    "qwen3-30b-a3b": _COMMON
    | {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "vocab_size": 151936}
    | {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 48, "num_key_value_heads": 4}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
}
_BLOCKS = 4001  # A prime, so that no two panels are alike.
_DEVIATION = 0.015


def packed_model(name: str) -> PackedModel:
    """The name is a shape and a weight format, such as "llama-8b/int4"."""
    shape, weights = name.split("/")
    return PackedModel.preset(identify(SHAPES[shape])[1], weights)


def random_blocks(layout: Layout) -> np.ndarray:
    """A row for each superblock. Their weights are normal, since a card's clock depends on the values."""
    shape = _BLOCKS * GROUP, layout.superblock_blocks * GROUP
    values = np.random.default_rng(0).standard_normal(shape, np.float32) * _DEVIATION
    return pack_floats(values, layout).reshape(_BLOCKS, -1)


def parameter_pieces(model: PackedModel) -> Iterator[tuple[str, list[np.ndarray]]]:
    """Each parameter's bytes. Every tensor starts somewhere else in one cycle of blocks."""
    cycles = {layout: random_blocks(layout) for layout in set(model.layouts.values())}
    matrices, numbers = {matrix.name: model.packed(matrix) for matrix in model.spec.matrices}, count()
    for name, size in model.parameter_sizes.items():
        if not (matrix := matrices.get(name)):
            yield name, [np.ones(size // 4, np.float32).view(np.uint8)]
            continue
        pieces = []
        # Segments that are interleaved or stacked have one layout, so their order is of no account.
        for panels, layout in matrix.segments:
            cycle, length = cycles[layout], 4 * matrix.count * panels * layout.panel_words(matrix.depth)
            first = cycle[next(numbers) * 719 % _BLOCKS :].ravel()[:length]
            whole, rest = divmod(length - len(first), cycle.size)
            pieces += [first, *[cycle.ravel()] * whole, cycle.ravel()[:rest]]
        yield name, pieces


def write_text_files(name: str, folder: Path) -> None:
    config = SHAPES[name.partition("/")[0]]
    characters = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = ("Ġ" + "".join(letters) for letters in product(ascii_lowercase, repeat=4))
    vocab = [*characters, *islice(words, config["vocab_size"] - len(characters) - 1)]
    tokenizer = Tokenizer(models.BPE({text: token for token, text in enumerate(vocab)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|end|>"}))
    (folder / "config.json").write_text(json.dumps(config))


def write_bundle(name: str, folder: Path) -> Path:
    model = packed_model(name)
    folder.mkdir()
    write_text_files(name, folder)
    write_manifest(folder, model)  # Before the weights, whose checksum would take longer than writing them.
    header, offsets = archive.header(model.parameter_sizes)
    with (folder / WEIGHTS).open("wb") as file:
        file.write(header)
        for parameter, pieces in parameter_pieces(model):
            file.seek(offsets[parameter])
            file.writelines(pieces)
    return folder
