"""Triton's kernels compile for each architecture. The tests in gpu/ run them."""

import re
import subprocess
from dataclasses import replace

import pytest
from checkpoints import TINY
from marks import matrix
from modern_families import MODERN
from vision_models import packed_models

from spurdog.compiler.backends.triton_gpu.backend import TritonBackend
from spurdog.compiler.backends.triton_gpu.tiles import SHARED_KIB, Tiles
from spurdog.compiler.forward import forward
from spurdog.core.layouts import PackedModel
from spurdog.core.recording import triton_version
from spurdog.models import identify

pytestmark = pytest.mark.skipif(not triton_version(), reason="it needs the extra gpu")
LLAMA = TINY | {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256, "num_hidden_layers": 1}
LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
EXPERTS = MODERN["qwen3_moe"] | {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128}


def kernels_of(model, architecture):
    backend = TritonBackend(Tiles(architecture), model)
    forward(backend)
    return dict.fromkeys(launch.kernel for function in backend.functions() for launch in function.launches)


def compiled(kernel, architecture):
    from spurdog.compiler.backends.triton_gpu.triton_compiler import compile_kernel

    result = compile_kernel(kernel, architecture)
    assert result.metadata.shared <= 1024 * SHARED_KIB[architecture], kernel
    return result


@pytest.fixture(autouse=True)
def triton_cache(cache, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(cache.with_name("triton")))


def assert_tensor_cores_and_no_spills(kernel, architecture, path):
    import triton

    result = compiled(kernel, architecture)
    if architecture.startswith("sm_"):
        path.write_bytes(result.kernel)
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
        code, instruction = result.asm["ptx"], r"\b(wgmma\.mma_async|mma\.sync|tcgen05\.mma)"
        spilt = re.search(r"STACK:(\d+)", report)[1]
    else:
        code, instruction = result.asm["amdgcn"], r"\bv_(mfma|wmma)_"
        spilt = re.search(r"\.vgpr_spill_count: +(\d+)", code)[1]
    assert (bool(re.search(instruction, code)), spilt) == (True, "0"), str(kernel)


@pytest.mark.exhaustive
@pytest.mark.parametrize("architecture", matrix(SHARED_KIB, ["sm_90", "gfx942"]))
def test_matmuls_of_each_width_use_tensor_cores_and_spill_no_registers(architecture, tmp_path):
    spec = identify(LLAMA)[1]
    layouts = dict(PackedModel.preset(spec, "int4").layouts)
    layouts |= {
        name: layout
        for name, layout in PackedModel.preset(spec, "bf16").layouts.items()
        if name[2:] in ("query", "key", "value", "output", "down")
    }
    for kernel in kernels_of(PackedModel(spec, layouts), architecture):
        if kernel.function == "matmul":
            assert_tensor_cores_and_no_spills(kernel, architecture, tmp_path / "cubin")
        elif kernel.function == "attend":
            compiled(kernel, architecture)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("config", "weights"),
    [
        *(pytest.param(LLAMA, each, marks=pytest.mark.matrix) for each in ("bf16", "int8", "int4")),
        (EXPERTS, "int4"),
    ],
)
def test_so_do_all_the_measured_tiles(config, weights, tmp_path):
    for kernel in kernels_of(PackedModel.preset(identify(config)[1], weights), "sm_90"):
        if kernel.function == "matmul":
            assert_tensor_cores_and_no_spills(kernel, "sm_90", tmp_path / "cubin")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("architecture", "families"),
    [
        ("sm_86", ("gpt_oss", "qwen3_next", "deepseek_v3")),
        ("gfx942", ("lfm3", "nemotron_h, latent", "gemma4")),
    ],
    ids=["sm_86", "gfx942"],
)
def test_every_other_kernel_compiles(architecture, families):
    """The interpreter accepts code that the compiler doesn't."""
    models = [PackedModel.preset(identify(MODERN[name])[1], "int8") for name in families]
    for kernel in {kernel for model in models for kernel in kernels_of(model, architecture)}:
        if kernel.function != "matmul" or (
            dict(kernel.constants)["OP"].experts and dict(kernel.constants)["TILE"].rows == 16
        ):
            compiled(kernel, architecture)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("architecture", "case"),
    [
        ("sm_90", "gemma4, bidirectional"),
        ("gfx942", "qwen3_vl"),
        pytest.param("sm_86", "gemma4", marks=pytest.mark.matrix),
    ],
)
def test_the_kernels_for_adapters_and_images_compile(tmp_path, architecture, case):
    for kernel in {
        kernel for model in packed_models(tmp_path, case) for kernel in kernels_of(model, architecture)
    }:
        if kernel.function != "matmul":
            compiled(kernel, architecture)


def test_a_tuned_tile_never_changes_how_a_matmul_is_split():
    model = PackedModel.preset(identify(LLAMA)[1], "int4")

    def spans(tiles):
        backend = TritonBackend(tiles, model)
        forward(backend)
        launches = [each for each in backend.functions()[0].launches if each.kernel.function == "matmul"]
        return backend.program.tunable, {(each.pointers[1], each.numbers[3]) for each in launches}

    tunable, usual = spans(Tiles("sm_90"))
    trials = {name: kernel.candidates() for name, kernel in tunable.items()}
    assert spans(replace(Tiles("sm_90"), trials=trials))[1] == usual
