"""`--weights int4`: its rounding, its size, and what the kernels make of it."""

import numpy as np
import pytest
from checkpoints import random_tensors, write_checkpoint
from ggufs import BLOCKY
from stepping import ALIKE, HERE, TOKENS, all_logits, assert_batch_invariant, marked, row_errors, running

from spurdog.core.layouts import PackedModel, rotated_layout
from spurdog.models import identify
from spurdog.store.manifest import weights_size
from spurdog.store.prepare import prepare
from spurdog.weights.quantize import pack_floats

HADAMARD = np.array([[(-1) ** (a & b).bit_count() for a in range(32)] for b in range(32)])
CONFIG = BLOCKY | {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 4, "vocab_size": 320}
CONFIG |= {"num_attention_heads": 4, "head_dim": 64}


def round_trip(weights, layout):
    """What the packed bytes stand for, by the description in `core.layouts`."""
    weights, count = weights.astype(np.float32), layout.superblock_blocks
    stored = pack_floats(weights, layout).reshape(-1, 4 * layout.panel_words(count))
    blocks = stored[:, 4 * layout.header_words :].reshape(-1, 4 * layout.block_words)
    low, high, scales = np.split(blocks, [512, 128 * layout.bits], axis=1)
    codes = (
        np.stack([low & 15, low >> 4], 1)
        .reshape(-1, 2, 4, 128)
        .swapaxes(1, 2)
        .reshape(-1, 8, 128)
        .astype(int)
    )
    if extra := layout.bits - 4:
        shifts = np.arange(0, 8, extra)[:, None]
        codes += (high.reshape(-1, extra, 1, 128) >> shifts & (1 << extra) - 1).reshape(codes.shape) << 4
    values = np.array(layout.table)[codes] if layout.table else codes - layout.offset
    scales = scales.copy().view(np.int8 if count > 1 else np.float16).astype(float)
    if count > 1:
        scales *= stored[:, :64].copy().view(np.float16).repeat(count, 0)
    values = (
        values.reshape(-1, 8, 32, 4).swapaxes(1, 2).reshape(-1, 32, 32) * scales[..., None] @ HADAMARD / 32
    )
    return values.reshape(len(weights) // 32, -1, 32, 32).swapaxes(1, 2).reshape(weights.shape)


@pytest.mark.parametrize("size", [1e-3, 0.02, 30])
@pytest.mark.parametrize(
    ("bits", "two_level", "error"),
    [(4, True, 0.0058), (5, True, 0.0018), (5, False, 0.0018), (6, True, 0.00045), (6, False, 0.00045)],
)
def test_its_squared_error_is_near_the_best_for_its_bits(bits, two_level, error, size):
    weights = np.random.default_rng(0).normal(0, size, (64, 512))
    weights[3], weights[5, 32:64] = 0, 0
    found = round_trip(weights, rotated_layout(bits, two_level))
    assert ((found - weights) ** 2).mean() < error * size**2
    assert not found[weights == 0].any()


@pytest.mark.parametrize(
    ("sizes", "q4_k_m"),
    [((576, 1536, 30, 9, 3), 103_668_480), ((2048, 8192, 24, 32, 32), 1_053_827_072)],
    ids=["SmolLM2-135M", "SmolLM2-1.7B"],
)
def test_it_is_no_larger_than_the_tensors_of_llama_cpps_q4_k_m(sizes, q4_k_m):
    names = (
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
    )
    config = (
        CONFIG | dict(zip(names, sizes, strict=True)) | {"vocab_size": 49_152, "tie_word_embeddings": True}
    )
    model = PackedModel.preset(identify(config)[1], "int4")
    assert weights_size(model) < q4_k_m and model.weight_format == "int4"


@pytest.mark.parametrize(
    "target",
    marked(([target] for target in (*HERE, "vulkan")), matrix=ALIKE),
    ids=lambda t: getattr(t, "name", t),
)
def test_the_kernels_compute_with_the_weights_that_it_stores(tmp_path, request, target):
    tensors, layouts = random_tensors(CONFIG), PackedModel.preset(identify(CONFIG)[1], "int4").layouts
    assert {layout.bits for layout in layouts.values()} == {4, 5, 6}
    roles = {
        "embed_tokens": "embedding",
        "lm_head": "head",
        "q": "query",
        "k": "key",
        "v": "value",
        "o": "output",
    }
    rounded = dict(tensors)
    for name, values in tensors.items():
        if values.ndim == 2:
            words = name.split(".")
            module, layer = words[-2].removesuffix("_proj"), f"{words[2]}." if "layers" in words else ""
            rounded[name] = round_trip(values, layouts[layer + roles.get(module, module)]).astype(
                values.dtype
            )
    chosen = request.getfixturevalue(target) if target == "vulkan" else target
    bundle = prepare(write_checkpoint(tmp_path / "original", CONFIG, tensors=tensors), "int4", chosen)
    exact = prepare(write_checkpoint(tmp_path / "rounded", CONFIG, tensors=rounded), "bf16")
    with running(bundle) as first, running(exact) as second:
        found, expected = (all_logits(executor, TOKENS[:43]) for executor in (first, second))
    # A CPU rounds its activations to 8 bits, and the reference its weights to bf16.
    assert row_errors(found, expected).mean() < 0.02
    if target != "vulkan":
        assert_batch_invariant(bundle, rounds=1)
