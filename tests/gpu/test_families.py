"""Every family against transformers, and against its own solo run."""

import numpy as np
import pytest
from api.test_embedders import check_case
from checkpoints import TINY, add_tokens
from embedders import CASES, write_case
from families import FAMILIES, write_family
from gpus import DEVICE, IS_INTERPRETED, cases, needs_a_card, on_gpu
from modern_families import MODERN
from stepping import REFERENCE, TOKENS, assert_batch_invariant, log_softmax

EVERY_OP = ("gemma2", "gpt2", "olmo3", "ministral3", "gpt_oss", "qwen3_next", "lfm3", "nemotron_h, latent")
EVERY_OP += ("gemma4", "gemma4, experts", "deepseek_v3")
ROWS = [row for row in REFERENCE["rows"].tolist() if row < 20 or not IS_INTERPRETED]


def errors(llm, family):
    """Of each row's likeliest tokens' logprobs, as a share of the spread of its logits. The worst is last."""
    results = llm.generate(
        [TOKENS[: row + 1].tolist() for row in ROWS], max_tokens=1, top_logprobs=8, ignore_eos=True
    )
    found = []
    for result, expected in zip(results, log_softmax(REFERENCE[family].astype(np.float32)), strict=False):
        tokens, logprobs = zip(*result.top_logprobs[0], strict=True)
        found.append(np.abs(expected[list(tokens)] - logprobs).max() / np.ptp(expected))
    return sorted(found)


@pytest.mark.parametrize("family", cases([*FAMILIES, *MODERN], ["gpt_oss"], EVERY_OP))
def test_bf16_matches_transformers(tmp_path, family):
    with on_gpu(add_tokens(write_family(tmp_path, family), TINY["vocab_size"]), weights="bf16") as llm:
        found = errors(llm, family)
    # Activations are rounded to bf16. That can flip a near tie between two experts, which spoils a row.
    assert found[-1 - (family in MODERN)] < 0.012


@pytest.mark.parametrize(
    "family", cases(["gemma3", "gpt2", "lfm2", "qwen3_5", "deepseek_v3"], matrix=["lfm2"])
)
def test_int8_is_close(tmp_path, family):
    with on_gpu(add_tokens(write_family(tmp_path, family), TINY["vocab_size"])) as llm:
        assert np.median(errors(llm, family)) < 0.03


@needs_a_card
@pytest.mark.parametrize("family", EVERY_OP)
def test_no_logit_depends_on_chunks_neighbours_or_unused_slots(tmp_path, family):
    with on_gpu(write_family(tmp_path, family), weights="bf16") as llm:
        bundle = llm._bundle
    assert_batch_invariant(bundle, rounds=1, device=DEVICE)


@pytest.mark.parametrize("name", cases(CASES, [], ["mpnet", "modernbert-mean-reranker", "logit-score"]))
def test_embedders_and_rerankers_match_sentence_transformers(tmp_path, name):
    check_case(write_case(tmp_path, name), error_limit=0.02, device=DEVICE, kv_cache_tokens=4096)
