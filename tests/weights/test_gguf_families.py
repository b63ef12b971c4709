"""Today's families, as llama.cpp's own converter writes them."""

import tarfile
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
from modern_families import CONVERTED, write_periodic
from mtp_layers import IN_GGUFS, with_mtp
from stepping import TOKENS, all_logits, running

from spurdog.compiler.targets import host_target
from spurdog.core.layouts import PackedModel
from spurdog.core.spec import GatedDeltaNet
from spurdog.store.prepare import prepare
from spurdog.store.programs import program_for
from spurdog.weights.checkpoint import Checkpoint
from spurdog.weights.gguf.header import read_files
from spurdog.weights.gguf.tensors import GgufReader
from spurdog.weights.packing import write_weights


@pytest.fixture(scope="module")
def ggufs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ggufs")
    with tarfile.open(Path(__file__).parents[1] / "reference" / "ggufs.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def leaves(value, path=""):
    if isinstance(value, dict | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {name: leaf for key, each in items for name, leaf in leaves(each, f"{path}.{key}").items()}
    return {path: round(value, 6) if isinstance(value, float) else value}


def untiled(branch):
    return replace(branch, tiled_heads=False) if isinstance(branch, GatedDeltaNet) else branch


@pytest.mark.parametrize(
    ("name", "mtp"), [*((name, False) for name in CONVERTED), *((name, True) for name in IN_GGUFS)]
)
def test_a_gguf_has_its_checkpoints_spec_and_weights(ggufs, tmp_path, name, mtp):
    checkpoint = Checkpoint(write_periodic(tmp_path, name, *(with_mtp(name) if mtp else ())))
    gguf = GgufReader(read_files([ggufs / f"{name}{', mtp' * mtp}.gguf"]))
    assert gguf.spec.has_mtp == mtp
    spec = gguf.spec.map_branches(untiled)
    assert leaves(asdict(spec)) == leaves(asdict(checkpoint.spec))
    is_tiled = {layer for layer, mixer in gguf.spec.recurrent_layers if mixer != untiled(mixer)}
    for tensor in spec.tensors:
        height = tensor.shape[0] // tensor.count
        for start in range(0, tensor.shape[0], height):
            ours, theirs = (each.read(tensor, slice(start, start + height)) for each in (gguf, checkpoint))
            if tensor.layer in is_tiled:
                ours, theirs = np.sort(ours, None), np.sort(theirs, None)
            np.testing.assert_allclose(ours, theirs, rtol=1e-6, err_msg=tensor.name)


@pytest.mark.exhaustive
def test_value_heads_in_the_converters_order_compute_the_same(ggufs, tmp_path):
    bundle = prepare(write_periodic(tmp_path, "qwen3_5"), "bf16")
    reader = GgufReader(read_files([ggufs / "qwen3_5.gguf"]))
    model = PackedModel.preset(reader.spec, "bf16")
    write_weights(reader, model, tmp_path / "weights.irpa")
    program, vmfb = program_for(model, host_target(), tmp_path)
    tiled = replace(bundle, model=model, program=program, vmfb=vmfb, weights=tmp_path / "weights.irpa")
    with running(bundle) as usual, running(tiled) as executor:
        np.testing.assert_allclose(
            all_logits(executor, TOKENS[:40]), all_logits(usual, TOKENS[:40]), atol=0.005
        )
