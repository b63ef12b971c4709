"""Adapters against PEFT, images against transformers, and both against their solo runs."""

import adapters
import pytest
import vision_models
from api import test_images, test_lora
from gpus import DEVICE, IS_INTERPRETED, cases, needs_a_card, on_gpu

OPTIONS = {"device": DEVICE, "kv_cache_tokens": 4096, "step_timeout": 300}


@pytest.mark.parametrize("case", cases(adapters.CASES, [], ["patterns", "shared expert"]))
def test_an_adapter_matches_peft(tmp_path, case):
    test_lora.check_against_peft(
        tmp_path, case, 0.02, weights="int8" if case == "patterns" else "bf16", **OPTIONS
    )


@pytest.mark.exhaustive
def test_adapters_share_steps_with_their_solo_bits_and_may_be_added(tmp_path):
    base, tokens = adapters.write_base(tmp_path / "base", "regex"), 2 if IS_INTERPRETED else 12
    test_lora.check_solo_bits(base, tmp_path, tokens, **OPTIONS)
    with on_gpu(base, enable_lora=True) as llm:
        before = test_lora.error(llm, "regex")
        llm.load_lora("a", tmp_path / "regex")
        assert test_lora.error(llm, "regex", lora="a") < 0.02 < before


@pytest.mark.parametrize("case", cases(vision_models.CASES, [], ["gemma3", "gemma4", "qwen3_vl"]))
def test_images_match_transformers(tmp_path, case):
    test_images.check_against_transformers(
        tmp_path, case, 0.02 if "gemma4" in case else 0.005, weights="bf16", **OPTIONS
    )


@needs_a_card
@pytest.mark.parametrize("case", ["gemma3", "gemma4", "qwen3_5"])
def test_images_keep_their_solo_bits(tmp_path, monkeypatch, case):
    test_images.check_solo_bits(tmp_path, case, monkeypatch, **OPTIONS)
