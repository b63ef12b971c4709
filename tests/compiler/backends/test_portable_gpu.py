"""The GPU kernel set: run on Vulkan, and compiled for the other drivers."""

import numpy as np
import pytest
from checkpoints import TINY, random_tensors, write_checkpoint
from families import FAMILIES, write_family
from marks import matrix
from stepping import (
    REFERENCE,
    TOKENS,
    all_logits,
    assert_batch_invariant,
    log_softmax,
    row_errors,
    running,
    spread_errors,
)
from vision_models import packed_models

from spurdog.compiler.build import compile_program
from spurdog.compiler.targets import gpu_target
from spurdog.core.layouts import PackedModel
from spurdog.core.step import SamplingSpec, Span, StepBatch
from spurdog.models import identify
from spurdog.store.prepare import prepare


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: write_family(tmp_path_factory.mktemp(name), name) for name in FAMILIES}


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", matrix(FAMILIES, ["gemma2", "gpt2", "olmo3", "llama"]))
def test_bf16_matches_transformers(vulkan, folders, family):
    with running(prepare(folders[family], "bf16", vulkan)) as executor:
        assert spread_errors(all_logits(executor, TOKENS)[REFERENCE["rows"]], family).max() < 0.002


def test_int8_matches_transformers_and_its_own_choices_match_its_logits(vulkan, tiny_model):
    with running(prepare(tiny_model, "int8", vulkan)) as executor:
        logits = all_logits(executor, TOKENS)
        batch = StepBatch([Span(TOKENS[:40].tolist(), 0, [[0, 1, 2]], [SamplingSpec((0, 0, 0), 300)] * 40)])
        [choices] = executor.submit(batch).result()
    assert spread_errors(logits[REFERENCE["rows"]], "odd").mean() < 0.02
    logprobs = log_softmax(logits[:40])
    assert [choice.token for choice in choices] == logprobs.argmax(1).tolist()
    np.testing.assert_allclose([choice.logprob for choice in choices], logprobs.max(1), atol=1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("head_size", [96, 288])
def test_int4_and_wide_heads_match_the_cpu(vulkan, tmp_path, head_size):
    config = TINY | {"head_dim": head_size, "num_hidden_layers": 1}
    tensors = random_tensors(config)
    # The product is unchanged, but the scales of `down` become subnormal.
    for name, factor in (("up", 2**8), ("down", 2**-8)):
        key = f"model.layers.0.mlp.{name}_proj.weight"
        tensors[key] = tensors[key].astype(np.float32) * factor
    folder, found = write_checkpoint(tmp_path, config, tensors=tensors), []
    for target in (None, vulkan):
        bundle = prepare(folder, "int4", target)
        with running(bundle) as executor:
            found.append(all_logits(executor, TOKENS[:40]))
    # The CPU quantizes its activations too.
    assert row_errors(found[1], found[0]).mean() < 0.015


@pytest.mark.exhaustive
def test_batch_invariance_over_chunks_neighbours_and_unused_slots(vulkan, folders, tiny_model):
    assert_batch_invariant(prepare(tiny_model, "int8", vulkan), rounds=1)
    assert_batch_invariant(prepare(folders["gemma2"], "bf16", vulkan), rounds=1)


@pytest.mark.parametrize(
    ("driver", "architecture", "family", "weights", "mark"),
    [
        ("cuda", None, "gemma3", "int8", b".entry attention"),
        ("hip", "gfx1100", "gpt2", "int4", b"attention.kd"),
        ("metal", None, "phi3", "bf16", b"threadgroup_barrier"),
    ],
    ids=["cuda", "hip", "metal"],
)
def test_the_other_drivers_programs_compile(tmp_path, driver, architecture, family, weights, mark):
    _, spec = identify(FAMILIES[family])
    compile_program(
        PackedModel.preset(spec, weights), gpu_target(driver, "portable", architecture), tmp_path / "p.vmfb"
    )
    assert mark in (tmp_path / "p.vmfb").read_bytes()


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("driver", "architecture", "mark"),
    [("cuda", None, b".entry "), ("hip", "gfx1100", b".kd"), ("metal", None, b"kernel void")],
)
def test_so_do_those_for_adapters_and_images(tmp_path, driver, architecture, mark):
    for model in packed_models(tmp_path, "qwen3_vl"):
        compile_program(model, gpu_target(driver, "portable", architecture), tmp_path / "p.vmfb")
        assert mark in (tmp_path / "p.vmfb").read_bytes()
