"""Adapters against PEFT, images against transformers, and both against their solo runs."""

import adapters
import pytest
import vision_models
from api import test_images, test_lora
from gpus import DEVICE, cases, needs_a_card, on_gpu

OPTIONS = {"device": DEVICE, "kv_cache_tokens": 4096, "step_timeout": 300}


@pytest.mark.parametrize("case", cases(adapters.CASES, [], ["patterns"], ["shared expert"]))
def test_an_adapter_matches_peft(tmp_path, case):
    test_lora.check_against_peft(
        tmp_path, case, 0.02, weights="int8" if case == "patterns" else "bf16", **OPTIONS
    )


@pytest.mark.exhaustive
def test_an_adapter_that_is_added_later_shares_a_step_with_the_base(tmp_path):
    base, prompt, options = (
        adapters.write_base(tmp_path / "base", "regex"),
        [5, 6, 7],
        test_lora.GREEDY | {"max_tokens": 1},
    )
    with on_gpu(base, enable_lora=True) as llm:
        plain = llm.generate(prompt, **options).top_logprobs
        llm.load_lora("a", adapters.write_adapter(tmp_path / "a", base, adapters.CASES["regex"][1]))
        # They queue while the first runs, and then share a step.
        handles = [llm.submit(prompt, lora=lora, **options) for lora in ("a", None, "a")]
        first, second, third = (handle.read_all()[0].top_logprobs for handle in handles)
    assert first == third != second == plain


@needs_a_card
def test_adapters_keep_their_solo_bits(tmp_path):
    test_lora.check_solo_bits(adapters.write_base(tmp_path / "base", "regex"), tmp_path, **OPTIONS)


@pytest.mark.parametrize(
    "case", cases(vision_models.CASES, [], ["gemma3", "qwen3_vl"], ["gemma4", "gemma4_unified"])
)
def test_images_match_transformers(tmp_path, case):
    test_images.check_against_transformers(
        tmp_path, case, 0.02 if "gemma4" in case else 0.005, weights="bf16", **OPTIONS
    )


@needs_a_card
@pytest.mark.parametrize("case", ["gemma3", "gemma4", "qwen3_5"])
def test_images_keep_their_solo_bits(tmp_path, monkeypatch, case):
    test_images.check_solo_bits(tmp_path, case, monkeypatch, **OPTIONS)
