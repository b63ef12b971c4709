"""Real VMFBs against transformers, and against themselves under any batching."""

import subprocess
import sys
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from checkpoints import VARIANTS, outlier_tensors, write_checkpoint
from families import FAMILIES, write_family
from stepping import (
    HERE,
    REFERENCE,
    TOKENS,
    all_logits,
    assert_batch_invariant,
    assert_like_reference,
    every_target,
    log_softmax,
    marked,
    row_errors,
    running,
    spread_errors,
)

from spurdog.compiler.backends.cpu.backend import CpuBackend
from spurdog.compiler.backends.cpu.kernel_sets import KernelSet
from spurdog.compiler.build import compile_program
from spurdog.compiler.targets import PORTABLE, TARGETS
from spurdog.core.step import SamplingSpec, Span, StepBatch
from spurdog.store.prepare import prepare

# Each costs a compile. The families' tests run the other shapes on every kernel set.
CASES = [(variant, target) for variant in VARIANTS for target in (HERE if variant == "odd" else HERE[:1])]
OTHER_CACHES = ["deepseek_v3", "gemma4, with its tower", "gpt_oss", "olmo2", "qwen3_5"]


def name_of(value):
    return getattr(value, "name", value)


def assert_close(logits, case):
    errors = spread_errors(logits[REFERENCE["rows"]], case)
    # Rounding alone, simulated in numpy, moves these random models by 1 to 2% of the spread.
    assert errors.mean() < 0.03 and errors.max() < 0.05


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return {
        name: write_checkpoint(tmp_path_factory.mktemp(name), config) for name, config in VARIANTS.items()
    }


@pytest.mark.parametrize(("variant", "target"), marked(CASES), ids=name_of)
def test_logits_match_transformers(checkpoints, variant, target):
    with running(prepare(checkpoints[variant], target=target)) as executor:
        assert_close(all_logits(executor, TOKENS), variant)


@pytest.mark.parametrize(
    ("weights", "error", "agreement"),
    [("int8", 0.04, 0.95), pytest.param("int4", 0.2, 0.85, marks=pytest.mark.exhaustive)],
)
def test_a_real_model_matches_transformers(real_model, weights, error, agreement):
    assert_like_reference(prepare(real_model, weights), "real", error, agreement)


@pytest.mark.parametrize(
    ("variant", "target", "weights"),
    marked([*((*case, "int8") for case in CASES), *(("odd", target, "int4") for target in HERE)]),
    ids=name_of,
)
def test_batch_invariance_over_chunks_neighbours_threads_and_unused_slots(
    checkpoints, variant, weights, target
):
    assert_batch_invariant(prepare(checkpoints[variant], weights, target))


@pytest.mark.parametrize(
    ("family", "target"),
    marked(
        [*(("odd", t) for t in HERE), *((f, HERE[0]) for f in OTHER_CACHES)],
        OTHER_CACHES,
        ["olmo2", "qwen3_5"],
    ),
    ids=name_of,
)
def test_an_int8_cache_is_close_to_the_usual_one_and_batch_invariant(checkpoints, tmp_path, family, target):
    folder = checkpoints.get(family) or write_family(tmp_path, family)
    usual, small = (prepare(folder, "bf16", target, kv_cache_dtype=dtype) for dtype in ("auto", "int8"))
    assert small.program.interface.page_bytes[0] < 0.56 * usual.program.interface.page_bytes[0]
    with running(usual) as first, running(small) as second:
        errors = row_errors(all_logits(second, TOKENS), all_logits(first, TOKENS))
    assert 0 < np.median(errors) < 0.01
    assert_batch_invariant(small, rounds=1)


def test_any_number_of_workers_gives_the_same_bits_at_any_depth(tmp_path):
    """Deep enough that a split has several segments. With more workers, more of the work is split."""
    config = VARIANTS["odd"] | {"max_position_embeddings": 4096, "head_dim": 64, "num_key_value_heads": 3}
    bundle, tokens = prepare(write_checkpoint(tmp_path, config)), np.resize(TOKENS, 2400).tolist()
    found = []
    for threads, last_chunk in ((1, 400), (2, 1), (3, 5), (16, 1), (40, 20)):
        with running(bundle, threads, pages=150) as executor:
            cuts = [*range(0, 2400, 400), 2400 - last_chunk, 2400]
            for start, end in pairwise(sorted(set(cuts))):
                span = Span(
                    tokens[start:end], start, [range(150)], [SamplingSpec((0, 0, 0), 300, top_logprobs=20)]
                )
                [[answer]] = executor.submit(StepBatch([span])).result()
        found.append(answer)
    assert found == found[:1] * 5


@pytest.mark.exhaustive
@pytest.mark.parametrize("tuning", [t.kernel_set.tuning for t in TARGETS if t not in HERE], ids=str)
def test_other_cpus_tile_sizes_give_the_same_bits_as_the_portable_ones(checkpoints, tuning):
    """So a machine without AVX-512 still runs the loops that it would have."""
    ops = KernelSet(tuning)
    target = replace(PORTABLE, name=f"portable {tuning}", backend=partial(CpuBackend, ops), kernel_set=ops)
    found = []
    for each in (target, PORTABLE):
        with running(prepare(checkpoints["odd"], target=each, kv_cache_dtype="int8"), threads=5) as executor:
            found.append(all_logits(executor, TOKENS, chunk=7))
    np.testing.assert_array_equal(*found)


@every_target
def test_the_programs_own_choice_and_logprob_agree_with_its_logits(checkpoints, target):
    with running(prepare(checkpoints["odd"], target=target)) as executor:
        logprobs = log_softmax(all_logits(executor, TOKENS[:40]))
        batch = StepBatch([Span(TOKENS[:40].tolist(), 0, [[0, 1, 2]], [SamplingSpec((0, 0, 0), 300)] * 40)])
        [choices] = executor.submit(batch).result()
    assert [choice.token for choice in choices] == logprobs.argmax(1).tolist()
    np.testing.assert_allclose([choice.logprob for choice in choices], logprobs.max(1), atol=1e-5)


@every_target
def test_outliers_overflow_nothing(tmp_path, target):
    with running(prepare(write_checkpoint(tmp_path, tensors=outlier_tensors()), target=target)) as executor:
        assert_close(all_logits(executor, TOKENS), "outliers")


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", [t for t in TARGETS if t not in HERE[:-1]], ids=name_of)
def test_every_target_compiles_on_any_host(tiny_model, tmp_path, target):
    target = replace(target, machine=target.machine or "aarch64")
    compile_program(prepare(tiny_model).model, target, tmp_path / "p.vmfb")
    assert b"\x7fELF" in (tmp_path / "p.vmfb").read_bytes()


def test_iree_run_module_runs_a_bundle(tiny_model, tmp_path):
    bundle = prepare(tiny_model)
    program = bundle.program.interface
    # Token 7 at position 0 in page 0; row 0 is wanted; one span; one tile, whose table is at word 10.
    sizes = [program.work_size(1), program.page_bytes[0] // 4, program.logits_words]
    inputs = ["11xi32=7 0 0 0 0 1 0 0 1 10 0", *(f"{size}xi32=0" for size in sizes), *["1"] * 6]
    command = [
        Path(sys.executable).with_name("iree-run-module"),
        "--device=local-task",
        f"--module={bundle.vmfb}",
        f"--parameters=model={bundle.weights}",
        "--function=step",
        *(f"--input={text}" for text in inputs),
        *["--output="] * 3,
        f"--output=@{tmp_path / 'logits.npy'}",
    ]
    subprocess.run(command, check=True, capture_output=True)
    with running(bundle) as executor:
        np.testing.assert_array_equal(
            np.load(tmp_path / "logits.npy").view(np.float32)[:300], all_logits(executor, [7])[0]
        )


def test_a_far_position_turns_as_exactly_as_a_near_one(tmp_path):
    """With a window of two, logits depend on the last three tokens and on nothing but their distances."""
    config = FAMILIES["mistral"] | {
        "sliding_window": 2,
        "max_position_embeddings": 2**17,
        "rope_theta": 2.0**24,
    }
    config |= {"head_dim": 48}  # So that each frequency is a power of two, and each angle exact.
    with running(prepare(write_checkpoint(tmp_path, config), "bf16")) as executor:
        near, far = (
            executor.logits(
                StepBatch([Span([5, 6, 7], start, [[0] * 2**13], [SamplingSpec((0, 0, 0), 300)])])
            )
            for start in (1, 2**17 - 15)
        )
    np.testing.assert_allclose(far, near, atol=1e-3)
