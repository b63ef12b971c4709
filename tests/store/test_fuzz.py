"""Damaged manifests, VMFBs and parameter files each load or get a clear error."""

import json
import lzma
import zipfile
from pathlib import Path

import gguf
import numpy as np
import pytest
from checkpoints import write_checkpoint
from fuzzing import fuzz, mutate_bytes, mutate_json
from modern_families import MODERN
from safetensors.numpy import save_file

from spurdog.compiler.build import compile_source, generate
from spurdog.compiler.source import ModuleSource
from spurdog.compiler.targets import PORTABLE
from spurdog.core.layouts import PackedModel
from spurdog.models import identify
from spurdog.runtime.sharktank.parameters import Parameters
from spurdog.store import inventory
from spurdog.store.manifest import layout_fields, read_manifest, read_program, read_whole, spec_fields
from spurdog.store.prepare import export
from spurdog.store.vmfb import Needs

TESTS = Path(__file__).parents[1]
_PROGRAM = """
util.global private @w = #flow.parameter.named<"model"::"w"> : tensor<4xf32>
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %w = util.global.load @w : tensor<4xf32>
  %y = arith.addf %x, %w : tensor<4xf32>
  return %y : tensor<4xf32>
}
"""


def manifests(folder):
    bundle = export(write_checkpoint(folder), folder / "bundle").text
    path = bundle / "manifest.json"
    released = json.loads((TESTS / "released" / "0.1.0-manifests.json").read_text())
    samples = [json.loads(path.read_text()), *(each["manifest"] for each in released.values())]
    for name in ("qwen3_next", "gemma4", "gemma4, experts", "nemotron_h, latent", "deepseek_v3", "lfm3"):
        model = PackedModel.preset(identify(MODERN[name])[1], "int8")
        samples.append(
            samples[0] | layout_fields(model) | json.loads(json.dumps({"spec": spec_fields(model.spec)}))
        )
    assert {sample["format_version"] for sample in samples} == {1, 2}

    def attempt(dice):
        sample = dice.choice([samples[0], dice.choice(samples)])
        # Most of the choices would otherwise fall on the top level.
        part = dice.choice([None, "spec" if "spec" in sample else "shape"])
        fields = sample | {part: mutate_json(sample[part], dice)} if part else mutate_json(sample, dice)
        data = json.dumps(fields).encode()
        path.write_bytes(mutate_bytes(data, dice) if dice.random() < 0.1 else data)
        read_program(bundle)
        model = read_manifest(bundle).model
        if dice.random() < 0.2:
            generate(model, PORTABLE)
        read_whole(bundle)
        if dice.random() < 0.2:
            inventory.verify(bundle)

    return attempt


def vmfbs(folder):
    path = folder / "program.vmfb"
    path.write_bytes(whole := compile_source(ModuleSource(_PROGRAM), PORTABLE))
    assert Needs.of(path).parameter_bytes == {"w": 16}
    with zipfile.ZipFile(path) as archive:
        bare = archive.read("module.fb")

    def attempt(dice):
        path.write_bytes(mutate_bytes(dice.choice([whole, bare]), dice, dice.choice([None, 2000])))
        Needs.of(path)

    return attempt


def parameter_files(folder):
    tensors = {"token_embd.weight": np.ones((8, 32), np.float32), "other": np.ones(32, np.float32)}
    save_file(tensors, folder / "a.safetensors")
    writer = gguf.GGUFWriter(folder / "a.gguf", "llama")
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    [archive] = TESTS.glob("runtime/sharktank/data/model.irpa*")
    data = archive.read_bytes()
    (folder / "a.irpa").write_bytes(lzma.decompress(data) if archive.suffix == ".xz" else data)
    samples = {path: path.read_bytes() for path in sorted(folder.glob("a.*"))}
    assert all(Parameters([path]).embedding_rows() for path in samples)

    def attempt(dice):
        path = dice.choice(list(samples))
        path.unlink()
        path.write_bytes(mutate_bytes(samples[path], dice, 5000 if path.suffix == ".irpa" else 250))
        Parameters([path]).embedding_rows()

    return attempt


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", [manifests, vmfbs, parameter_files])
def test_a_damaged_file_loads_or_is_refused(target, tmp_path):
    fuzz(target, tmp_path, 400)
