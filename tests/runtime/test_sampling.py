import itertools
import math
from dataclasses import replace

import numpy as np
import pytest

from spurdog.core.step import SamplingSpec, ScoringSpec
from spurdog.runtime.sampling import answer


def row(size, seed=0, spread=3.0):
    logits = np.random.default_rng(seed).normal(0, spread, size).astype(np.float32)
    logits.flags.writeable = False
    return logits


def softmax(logits):
    weights = np.exp(logits.astype(np.float64) - logits.max())
    return weights / weights.sum()


def plain_distribution(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """By a full sort, in f64."""
    order = np.argsort(-logits, kind="stable")[: top_k or None]
    ranked = softmax(logits[order] / temperature)
    ranked = ranked * ((ranked.cumsum() - ranked < top_p) | (top_p == 1)) * (ranked >= min_p * ranked[0])
    probabilities = np.zeros(len(logits))
    probabilities[order] = ranked / ranked.sum()
    return probabilities


def draws(logits, count, vocab_size=None, **settings):
    wants = (
        SamplingSpec((7, 0, position), vocab_size or len(logits), **settings) for position in range(count)
    )
    return [answer(want, logits).token for want in wants]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 0.5},
        {"temperature": 1.5, "top_p": 0.3},
        {"temperature": 1.0, "top_p": 0.8},
        {"temperature": 2.0, "top_k": 7},
        {"temperature": 3.0, "top_k": 300},
        {"temperature": 1.0, "min_p": 0.2},
        {"temperature": 2.0, "top_k": 40, "top_p": 0.7, "min_p": 0.3},
    ],
    ids=str,
)
def test_draws_follow_the_plain_distribution(settings):
    logits, count = row(1100), 3000
    expected = plain_distribution(logits, **settings) * count
    seen = np.bincount(draws(logits, count, **settings), minlength=len(logits))
    assert not seen[expected == 0].any()
    common = expected >= 10
    assert seen[common].all()
    expected, seen = (np.append(part[common], part[~common].sum()) for part in (expected, seen))
    chi_square = ((seen - expected) ** 2 / np.maximum(expected, 1)).sum()
    assert chi_square < len(seen) + 4 * math.sqrt(2 * len(seen))


@pytest.mark.filterwarnings("error")
def test_extreme_settings_leave_a_candidate_and_no_nan():
    logits = row(3000).copy()
    logits[::2] = -np.inf
    extremes = itertools.product(
        [0, 5e-324, 1e-19, 1e-3, 1e19, 1e308], [0, 5e-324, 1], [0, 1, 2, 10**18], [0, 1]
    )
    for position, (temperature, top_p, top_k, min_p) in enumerate(extremes):
        choice = answer(SamplingSpec((1, 0, position), 3000, temperature, top_p, top_k, min_p), logits)
        assert math.isfinite(choice.logprob)
        if temperature < 1 or top_p < 1 or top_k == 1:
            assert choice.token == logits.argmax()


def test_padding_is_never_drawn_or_listed():
    logits = row(600).copy()
    logits[500:] = 50
    for settings in ({}, {"temperature": 1.0}, {"temperature": 1.0, "top_k": 5, "top_p": 0.5}):
        assert max(draws(logits, 50, 500, **settings)) < 500
    top = answer(SamplingSpec((0, 0, 0), 500, top_logprobs=3), logits).top
    assert [token for token, _ in top] == list(np.argsort(-logits[:500])[:3])


@pytest.mark.parametrize("size", [5, 1024, 49152, 50257])
def test_logprobs_are_the_models_own_and_the_top_matches_a_full_sort(size):
    logits = row(size, seed=size).round(1)  # With many ties.
    logits[-1] = logits.max()
    plain = np.log(softmax(logits))
    for want in (ScoringSpec(3, 20), SamplingSpec((1, 0, 0), size, 0.3, top_logprobs=20)):
        choice = answer(want, logits)
        assert choice.logprob == pytest.approx(plain[choice.token], abs=1e-5)
        assert [token for token, _ in choice.top] == list(np.argsort(-logits, kind="stable")[:20])
        assert [value for _, value in choice.top] == pytest.approx(np.sort(plain)[::-1][:20], abs=1e-5)
    assert dict(choice.top)[choice.token] == choice.logprob


def test_a_draw_depends_on_each_part_of_its_key_and_not_on_where_the_row_lies():
    logits = row(5000, spread=0.1)
    keys = [(1, 0, 0), (2, 0, 0), (1, 1, 0), (1, 0, 1), (-1, 0, 0)]
    choices = [answer(SamplingSpec(key, 5000, 0.9, 0.9), logits) for key in keys]
    assert len({choice.token for choice in choices}) == len(keys)
    for offset in range(1, 16):
        moved = np.concatenate([np.zeros(offset, np.float32), logits])[offset:]
        assert [answer(SamplingSpec(key, 5000, 0.9, 0.9), moved) for key in keys] == choices


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_row_that_is_not_finite_is_flagged(value):
    logits = row(300).copy()
    logits[17] = value
    assert math.isnan(answer(SamplingSpec((0, 0, 0), 300, 1.0, 0.5), logits).logprob)


def test_padding_is_never_among_a_scored_tokens_alternatives():
    logits = np.arange(10, dtype=np.float32)
    assert [token for token, _ in answer(ScoringSpec(0, 2, 8), logits).top] == [7, 6]


@pytest.mark.parametrize("seed", range(40))
def test_processed_logprobs_are_those_of_the_plain_distribution_and_change_no_token(seed):
    rng, logits = np.random.default_rng(seed), row(1100, seed)
    settings = {
        "temperature": rng.choice([0.05, 0.7, 1, 2.5]).item(),
        "top_k": rng.choice([0, 0, 1, 7, 300, 5000]).item(),
        "top_p": rng.choice([1, 1, 0.3, 0.9, 1e-9]).item(),
        "min_p": rng.choice([0, 0, 0.02, 1]).item(),
    }
    spec = SamplingSpec((seed, 0, 0), 1090, top_logprobs=20, **settings)
    expected = plain_distribution(logits[:1090], **settings)
    found, scaled, raw = (
        answer(replace(spec, logprobs_mode=mode), logits)
        for mode in ("processed_logprobs", "processed_logits", "raw_logits")
    )
    assert found.token == scaled.token == raw.token == answer(spec, logits).token
    for token, logprob in [(found.token, found.logprob), *found.top]:
        assert math.exp(logprob) == pytest.approx(expected[token], rel=1e-4, abs=1e-30)
    for token, logit in [(scaled.token, scaled.logprob), *scaled.top]:
        kept = logits[token] / settings["temperature"] if expected[token] else -math.inf
        assert logit == pytest.approx(kept, abs=1e-4)
    assert all(logit == logits[token] for token, logit in [(raw.token, raw.logprob), *raw.top])


def test_a_scored_tokens_rank_counts_the_likelier_ones_but_no_padding():
    logits = row(1100)
    order = np.argsort(-logits[:1000]).tolist()
    assert [answer(ScoringSpec(order[n], 0, 1000), logits).rank for n in (0, 5, 999)] == [1, 6, 1000]
