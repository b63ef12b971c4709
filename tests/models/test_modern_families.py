"""Mixtures of experts, hybrids, Gemma 4 and latent attention, against transformers."""

from itertools import product

import numpy as np
import pytest
from arm import arm_errors, needs_arm
from families import write_family
from marks import matrix
from modern_families import MODERN
from stepping import (
    ALIKE,
    HERE,
    REFERENCE,
    TOKENS,
    all_logits,
    assert_batch_invariant,
    marked,
    running,
    spread_errors,
)

from spurdog.core.spec import Experts
from spurdog.store.prepare import prepare

# Each costs a compile, so the other kernel sets get only enough families to cover every op.
EVERY_OP = ("gpt_oss", "qwen3_next", "lfm3", "nemotron_h, latent", "gemma4", "gemma4, experts", "deepseek_v3")
OTHERS = [family for family in MODERN if family not in EVERY_OP]
CASES = [(family, target) for family in MODERN for target in (HERE[0], "vulkan")]
CASES += [(family, target) for family in EVERY_OP for target in HERE[1:]]
# Here a tie flips in row 32, before the last layer, so every later row attends to a little of the difference.
EARLY_TIES = [("qwen3_vl_moe", "vulkan")]


def prepared(folder, family, weights, target, request):
    target = request.getfixturevalue(target) if target == "vulkan" else target
    return prepare(write_family(folder, family), weights, target)


def errors(bundle, family):
    with running(bundle) as executor:
        return np.sort(spread_errors(all_logits(executor, TOKENS)[REFERENCE["rows"]], family))


@pytest.mark.parametrize(
    ("family", "target"),
    marked(
        CASES,
        [*OTHERS, "lfm3", "gemma4, experts"],
        [*ALIKE, *((family, "vulkan") for family in (*OTHERS, "lfm3", "gemma4"))],
    ),
    ids=lambda value: getattr(value, "name", value),
)
def test_bf16_matches_transformers_and_is_batch_invariant(tmp_path, request, family, target):
    bundle = prepared(tmp_path, family, "bf16", target, request)
    # Rounding can flip a near tie between two experts, which spoils that row.
    has_experts = any(isinstance(branch, Experts) for _, branch in bundle.model.spec.branches)
    assert errors(bundle, family)[-1 - has_experts] < (0.01 if (family, target) in EARLY_TIES else 0.002)
    if target != "vulkan" or family in EVERY_OP:
        assert_batch_invariant(bundle, rounds=1)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "target"),
    marked(
        product(("qwen3_next", "deepseek_v3", "gemma4"), (HERE[0], "vulkan")),
        matrix=[("deepseek_v3", "vulkan"), ("gemma4", "vulkan")],
    ),
    ids=lambda value: getattr(value, "name", value),
)
def test_int8_is_close_and_batch_invariant(tmp_path, request, family, target):
    bundle = prepared(tmp_path, family, "int8", target, request)
    # Recurrent state carries a flipped expert forward. Noise of int8's size in the weights alone gives 0.035.
    assert np.median(errors(bundle, family)) < (0.08 if family == "qwen3_next" else 0.045)
    if target != "vulkan":
        assert_batch_invariant(bundle, rounds=1)


@needs_arm
@pytest.mark.parametrize("family", matrix(EVERY_OP, ["gpt_oss", "qwen3_next", "nemotron_h, latent"]))
def test_arm_gives_this_machines_logits(tmp_path, family):
    assert np.median(arm_errors(write_family(tmp_path, family), "bf16", tmp_path)) < 0.001
