import numpy as np
import pytest
from checkpoints import write_checkpoint
from families import FAMILIES, family_tensors, write_family
from stepping import (
    ALIKE,
    HERE,
    PAGES,
    REFERENCE,
    TOKENS,
    all_logits,
    assert_batch_invariant,
    assert_like_reference,
    marked,
    running,
    spread_errors,
)

from spurdog.core.step import ScoringSpec, Span, StepBatch
from spurdog.models import identify
from spurdog.store.prepare import prepare


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: write_family(tmp_path_factory.mktemp(name), name) for name in FAMILIES}


# Each costs a compile, so the other kernel sets get only enough families to cover every op.
EVERY_OP = ("gemma2", "gpt2", "olmo3")
CASES = [(family, HERE[0]) for family in FAMILIES]
CASES += [(family, target) for family in EVERY_OP for target in HERE[1:]]


@pytest.mark.parametrize(
    ("family", "target"),
    marked(CASES, set(FAMILIES) - set(EVERY_OP), ALIKE),
    ids=lambda value: getattr(value, "name", value),
)
def test_bf16_matches_transformers_and_is_batch_invariant(folders, family, target):
    bundle = prepare(folders[family], "bf16", target)
    with running(bundle) as executor:
        assert spread_errors(all_logits(executor, TOKENS)[REFERENCE["rows"]], family).max() < 0.002
    assert_batch_invariant(bundle)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["gemma3", "gpt2", "olmo2"])
def test_norms_that_are_not_fused_work_with_int8(folders, family):
    with running(prepare(folders[family])) as executor:
        assert spread_errors(all_logits(executor, TOKENS)[REFERENCE["rows"]], family).mean() < 0.03


@pytest.mark.exhaustive
def test_real_gpt2_matches_transformers():
    # Its weights are f32. Rounded to bf16, they move transformers' own logprobs by 0.0352.
    assert_like_reference(prepare("openai-community/gpt2", "bf16"), "real gpt2", 0.036, 0.96)


def test_longrope_takes_its_factors_from_the_context_limit(folders):
    for context, short in ((64, True), (65, False)):
        with running(prepare(folders["phi3"], "bf16"), context=context) as executor:
            assert (
                spread_errors(all_logits(executor, TOKENS[:60])[-4:], "phi3 short").max() < 0.002
            ) == short


def test_a_window_reads_no_page_that_it_cant_see(folders):
    with running(prepare(folders["mistral"], "bf16")) as executor:
        expected = all_logits(executor, TOKENS)[-1:]
        # The last token's window starts in page 9. Reading an earlier one would now be far out of bounds.
        last = Span([int(TOKENS[299])], 299, [[2**30] * 9 + list(range(9, PAGES))], [ScoringSpec(0)])
        np.testing.assert_array_equal(executor.logits(StepBatch([last])), expected)


def test_gemma3s_text_model_is_read_from_beside_its_vision_tower(folders, tmp_path):
    tensors = {f"language_model.{name}": values for name, values in family_tensors("gemma3").items()}
    tensors["vision_tower.norm.weight"] = np.ones(3, np.float32)
    write_checkpoint(tmp_path, {"model_type": "gemma3", "text_config": FAMILIES["gemma3"]}, tensors=tensors)
    assert prepare(tmp_path).weights.read_bytes() == prepare(folders["gemma3"]).weights.read_bytes()


def test_gemma3_is_read_as_transformers_5_saves_it():
    old = FAMILIES["gemma3"]
    new = {key: value for key, value in old.items() if "rope" not in key and "pattern" not in key}
    new["layer_types"] = ["sliding_attention", "full_attention", "sliding_attention"]
    new["rope_parameters"] = {
        "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e3},
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    }
    assert identify(new) == identify(old)
