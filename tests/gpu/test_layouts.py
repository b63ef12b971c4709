"""Random codes in every kernel layout, against bf16 weights of the values that they stand for."""

import zlib

import ml_dtypes
import numpy as np
import pytest
from checkpoints import TINY, write_checkpoint
from gpus import DEVICE, cases, on_gpu
from stepping import TOKENS, all_logits, row_errors, running

from spurdog.core.bundle import WEIGHTS
from spurdog.core.layouts import BF16, LAYOUTS, PackedModel
from spurdog.core.parameters import GROUP
from spurdog.models import identify
from spurdog.store.manifest import write_manifest
from spurdog.weights.packing import write_weights
from spurdog.weights.reader import Quantized

CONFIG = TINY | {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 320}
CONFIG |= {"num_attention_heads": 4, "head_dim": 64}
ROLES = ("embedding", "0.query", "0.key", "0.value", "0.output", "0.gate", "0.up", "0.down", "head")
TYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "i8": np.int8}
KINDS = {(layout.activations): [] for layout in LAYOUTS.values()}
for layout in LAYOUTS.values():
    KINDS[layout.activations].append(layout)
# A matrix's tensors must take the same activations. Each model has up to nine layouts.
MODELS = {
    f"{each[start].name} and on": [each[n % len(each)] for n in range(start, start + len(ROLES))]
    for each in KINDS.values()
    for start in range(0, len(each), len(ROLES))
}
HADAMARD = np.array([[(-1) ** (a & b).bit_count() for a in range(GROUP)] for b in range(GROUP)])


def random_weights(tensor, layout):
    """The codes and factors, and their values by the formula in `core.layouts`."""
    rng, (rows, columns) = np.random.default_rng(zlib.crc32(tensor.name.encode())), tensor.shape
    if layout == BF16:
        return None, rng.normal(0, columns**-0.5, tensor.shape)
    codes = rng.integers(2**layout.bits, size=tensor.shape, dtype=np.uint8)
    if layout.is_float:
        codes[codes & 127 == 127] = 0  # NaN
        values = codes.view(ml_dtypes.float8_e4m3fn).astype(np.float64)
    else:
        values = np.array(layout.table)[codes] if layout.table else codes.astype(np.float64) - layout.offset
    size = 1 / values.std() / columns**0.5 / (GROUP**0.5 if layout.rotated else 1)
    size /= 30 if any(factor.type == "i8" for factor in layout.factors) else 1
    factors, terms = [], {"scale": 1.0}
    for factor in layout.factors:
        shape = rows, columns // factor.inputs
        if factor.type == "e8m0":
            stored = (rng.integers(2, size=shape) + 128 + int(np.log2(size))).astype(np.uint8)
        elif factor.bytes == 1:
            middle = 2 ** (layout.bits - 1) if factor.type == "u8" else 30
            stored = rng.integers(middle - 6, middle + 6, shape).astype(TYPES.get(factor.type, np.uint8))
        else:
            stored = rng.uniform(0.8, 1.2, shape) * size * (-values.mean() if factor.term == "minimum" else 1)
            stored = stored.astype(TYPES[factor.type])
        factors.append(stored)
        meant = 2.0 ** (stored - 128.0) if factor.type == "e8m0" else stored.astype(np.float64)
        terms[factor.term] = terms.get(factor.term, 1) * meant.repeat(factor.inputs, 1)
    values = terms["scale"] * (values - terms.get("zero_point", 0)) + terms.get("minimum", 0)
    if layout.rotated:
        values = (values.reshape(-1, GROUP) @ HADAMARD / GROUP).reshape(tensor.shape)
    return Quantized(codes, tuple(factors)), values


class Reader:
    def __init__(self, layouts):
        self.layouts = layouts

    def stored_layout(self, tensor):
        return None if self.layouts[tensor.name] == BF16 else self.layouts[tensor.name]

    def read_bf16(self, tensor, rows):
        return None

    def read(self, tensor, rows=slice(None)):
        if tensor.name not in self.layouts:
            return np.ones(tensor.shape, np.float32)
        return random_weights(tensor, self.layouts[tensor.name])[1][rows].astype(np.float32)

    def read_quantized(self, tensor, rows):
        return random_weights(tensor, self.layouts[tensor.name])[0].take(rows)


def logits_of(folder, reader, layouts):
    model = PackedModel(identify(CONFIG)[1], layouts)
    write_checkpoint(folder, CONFIG)
    write_weights(reader, model, folder / WEIGHTS)
    write_manifest(folder, model)
    with on_gpu(folder) as llm:
        bundle = llm._bundle
    with running(bundle, device=DEVICE) as executor:
        return all_logits(executor, TOKENS[:20], chunk=18)


def test_the_models_cover_every_layout():
    assert {layout for layouts in MODELS.values() for layout in layouts} == set(LAYOUTS.values())


@pytest.mark.parametrize("name", cases(MODELS, ["int4-g32-hadamard and on"], MODELS))
def test_a_layout_gives_the_values_that_it_stands_for(tmp_path, name):
    reader = Reader(dict(zip(ROLES, MODELS[name], strict=True)))
    found = logits_of(tmp_path / "packed", reader, reader.layouts)
    expected = logits_of(tmp_path / "bf16", reader, dict.fromkeys(ROLES, BF16))
    assert row_errors(found, expected).max() < 0.025  # Scales and minimums are rounded to bf16.
