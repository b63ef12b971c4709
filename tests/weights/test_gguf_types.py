"""Each GGUF type that is kept at its own size, against the gguf library's reading of the same bytes."""

from itertools import cycle

import gguf
import numpy as np
import pytest
from arm import arm_errors, needs_arm
from checkpoints import random_tensors
from gguf import GGMLQuantizationType as Kind
from ggufs import BLOCKY, converted, write_gguf
from stepping import HERE, TOKENS, all_logits, assert_batch_invariant, marked, row_errors, running

from spurdog.store.prepare import prepare

CONFIG = BLOCKY | {"hidden_size": 512, "intermediate_size": 256, "num_attention_heads": 8, "vocab_size": 300}
# Where in a block each type has its f16 scale and any f16 minimum. The rest of it may be any bytes.
HALVES = {
    **{"Q6_K": [208], "Q4_K": [0, 2], "IQ4_XS": [0], "MXFP4": [], "Q5_1": [0, 2], "Q5_K": [0, 2]},
    **{"Q4_1": [0, 2], "Q5_0": [0], "IQ4_NL": [0], "Q4_0": [0], "Q8_0": [0]},
}


def random_blocks(name, shape, random):
    """Their weights have a mean of about 0, and the size of an ordinary layer's."""
    values, size = gguf.GGML_QUANT_SIZES[Kind[name]]
    blocks = random.randint(0, 256, (shape[0] * shape[1] // values, size), np.uint8)
    if name == "MXFP4":
        blocks[:, 0] = random.randint(119, 123, len(blocks))
        return blocks.reshape(shape[0], -1)

    def weights(*halves):
        for at, half in zip(HALVES[name], halves, strict=False):
            blocks[:, at : at + 2] = np.float16(half * np.ones(len(blocks)))[:, None].view(np.uint8)
        return gguf.dequantize(blocks, Kind[name])

    unit, offsets = weights(1, 0), weights(0, 1)
    scale = (
        random.uniform(0.5, 1.5, len(blocks))
        * random.choice([-1, 1], len(blocks))
        / unit.std()
        / shape[1] ** 0.5
    )
    weights(scale, -scale * unit.mean() / (offsets.mean() or 1))
    return blocks.reshape(shape[0], -1)


def write_pair(folder, embedding):
    """A file with all the types, and one with the same weights as floats."""
    random, names = np.random.RandomState(0), [*HALVES]
    kinds = cycle(names[names.index(embedding) :] + names[: names.index(embedding)])
    stored = converted(random_tensors(CONFIG), CONFIG, "llama")
    floats = dict(stored)
    for name in (name for name, values in floats.items() if values.ndim == 2):
        kind = next(kinds)
        stored[name] = random_blocks(kind, floats[name].shape, random), Kind[kind]
        floats[name] = gguf.dequantize(*stored[name])
    return [write_gguf(folder / f"{n}.gguf", CONFIG, tensors) for n, tensors in enumerate((stored, floats))]


@pytest.mark.parametrize(
    ("embedding", "target"),
    marked([("Q6_K", target) for target in (*HERE, "vulkan")])
    + marked(
        [(name, HERE[0]) for name in ("Q4_K", "IQ4_XS", "MXFP4", "Q5_1")], [HERE[0]], ["IQ4_XS", "Q5_1"]
    ),
    ids=lambda each: getattr(each, "name", each),
)
def test_every_kept_type_computes_what_its_values_do_at_its_own_size(tmp_path, request, embedding, target):
    quantized, floats = write_pair(tmp_path, embedding)
    bundle = prepare(quantized, None, request.getfixturevalue(target) if target == "vulkan" else target)
    assert len(set(bundle.model.layouts.values())) == len(HALVES)
    assert bundle.weights.stat().st_size < 1.04 * quantized.stat().st_size
    with running(bundle) as ours, running(prepare(floats, "bf16")) as exact:
        found, expected = (all_logits(executor, TOKENS[:43]) for executor in (ours, exact))
    # A CPU rounds its activations to 8 bits, and the reference its weights to bf16.
    assert row_errors(found, expected).mean() < (0.004 if target == "vulkan" else 0.02)
    if target != "vulkan":
        assert_batch_invariant(bundle, rounds=1)


@needs_arm
def test_arm_computes_every_kept_type_as_this_machine_does(tmp_path):
    assert arm_errors(write_pair(tmp_path, "Q6_K")[0], None, tmp_path).mean() < 0.02
