"""The device's sampler, against the host's and against numpy."""

from dataclasses import replace

import numpy as np
import pytest
from checkpoints import TINY, random_tensors, write_checkpoint
from gpus import DEVICE, needs_a_card, on_gpu
from stepping import log_softmax, running

from spurdog.core.step import LogitsAdjustment, SamplingSpec, ScoringSpec, Span, StepBatch
from spurdog.runtime.sampling import answer

VOCAB, KNOWN = 8300, 8290  # Several chunks, and some ids that the tokenizer lacks.
GREEDY = SamplingSpec((7, 0, 0), KNOWN)


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    """Answers requests about one row of logits, which it has as `logits`."""
    config = TINY | {"vocab_size": VOCAB, "num_hidden_layers": 1}
    tensors = random_tensors(config)
    tensors["lm_head.weight"][1000:1010] = tensors["lm_head.weight"][1000]  # Ties.
    with on_gpu(
        write_checkpoint(tmp_path_factory.mktemp("wide"), config, tensors=tensors), weights="bf16"
    ) as llm:
        bundle = llm._bundle
    with running(bundle, device=DEVICE) as executor:

        def sample(requests):
            spans = [Span([5], 0, [[0]], [request]) for request in requests]
            return [each for [each] in executor.submit(StepBatch(spans)).result()]

        [sample.logits] = executor.logits(StepBatch([Span([5], 0, [[0]], [GREEDY])]))
        yield sample


def adjustment(repeated=(), penalty=1.0, biases=(), suppressed=(), allowed=None):
    biases, bits = (
        dict(biases),
        allowed is not None and np.packbits(np.isin(np.arange(KNOWN), allowed), bitorder="little"),
    )
    tokens = (np.array(list(each), np.intp) for each in (repeated, biases, suppressed))
    mask = None if allowed is None else lambda: bits
    return LogitsAdjustment(
        next(tokens), penalty, next(tokens), np.array([*biases.values()], np.float32), next(tokens), mask
    )


def kept_tokens(logits, spec):
    """By transformers' rules."""
    order = np.argsort(-logits[:KNOWN], kind="stable")[: spec.top_k or None]
    odds = np.exp(log_softmax(logits[order] / spec.temperature))
    return order[(odds.cumsum() - odds < spec.top_p) & (odds >= spec.min_p * odds[0])]


def test_greedy_choices_scores_and_top_logprobs_are_the_hosts(sample):
    best = np.argsort(-sample.logits[:KNOWN])[:6].tolist()
    adjustments = [
        adjustment(repeated=[*best[:3], VOCAB + 5], penalty=2.0),
        adjustment(biases={best[0]: -3.0, 4100: 100.0}),
        adjustment(suppressed=best[:2]),
        adjustment(suppressed=[9], allowed=[9]),
        adjustment(allowed=range(1000, 1010)),
        adjustment(repeated=[20], penalty=1e-70, biases={20: 50.0}, suppressed=[20], allowed=[3, 8200]),
    ]
    requests = [
        replace(GREEDY, top_logprobs=100),
        ScoringSpec(8200, 3, KNOWN),
        replace(GREEDY, vocab_size=2, top_logprobs=5),
    ]
    requests += [replace(GREEDY, adjustment=each, top_logprobs=2) for each in adjustments]
    for request, found in zip(requests, sample(requests), strict=True):
        expected = answer(request, sample.logits)
        assert found.token == expected.token and found.logprob == pytest.approx(expected.logprob, abs=1e-4)
        np.testing.assert_allclose(found.top, expected.top, atol=1e-4)
        assert found.rank == expected.rank
    [scored] = sample([replace(GREEDY, scored_tokens=(8000, 3))])
    assert scored.pooled.vector.tolist() == sample.logits[[8000, 3]].tolist()


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "limits",
    [
        {"top_k": 5},
        {"top_p": 0.3},
        {"min_p": 0.2},
        {"top_k": 3000, "top_p": 0.5, "min_p": 0.001},
        {"top_p": 1e-9},
    ],
    ids=str,
)
def test_truncating_gives_the_token_that_a_mask_of_the_same_set_gives(sample, limits):
    plain = [SamplingSpec((seed, 1, 2), KNOWN, 1.3) for seed in range(6)]
    mask = adjustment(allowed=kept_tokens(sample.logits, replace(plain[0], **limits)))
    truncated = sample([replace(each, **limits) for each in plain])
    assert truncated == sample([replace(each, adjustment=mask) for each in plain]) != sample(plain)


def test_each_logprobs_mode_gives_the_hosts_values_and_changes_no_token(sample):
    plain, masked = replace(GREEDY, temperature=0.7, top_logprobs=4), adjustment(allowed=[3, 4100, 8200])
    requests = [
        replace(plain, logprobs_mode="processed_logprobs", **each)
        for each in (
            {},
            {"top_p": 0.4},
            {"top_k": 30, "top_p": 0.8, "min_p": 0.1},
            {"min_p": 0.5},
            {"top_k": 1},
            {"adjustment": masked},
            {"temperature": 0, "adjustment": adjustment(biases={7: 5.0})},
        )
    ]
    requests += [replace(plain, logprobs_mode=mode, top_k=2) for mode in ("raw_logits", "processed_logits")]
    answers = sample(
        [*requests, *(replace(each, logprobs_mode="raw_logprobs", top_logprobs=0) for each in requests)]
    )
    for request, found, raw in zip(requests, answers, answers[len(requests) :], strict=False):
        expected = answer(request, sample.logits, drawn=found.token)
        assert found.token == raw.token and found.logprob == pytest.approx(expected.logprob, abs=1e-4)
        possible = [[pair for pair in each.top if pair[1] > -np.inf] for each in (found, expected)]
        np.testing.assert_allclose(*possible, atol=1e-4)


def test_each_part_of_the_key_changes_the_draw(sample):
    keys = [(1, 0, 0), (2, 0, 0), (2**40 + 1, 0, 0), (1, 1, 0), (1, 0, 1), (1, 0, 0)]
    *tokens, again = (each.token for each in sample([SamplingSpec(key, KNOWN, 100.0) for key in keys]))
    assert len(set(tokens)) == len(tokens) and again == tokens[0]


@needs_a_card
@pytest.mark.parametrize("limits", [{}, {"top_k": 40, "top_p": 0.9}], ids=str)
def test_draws_follow_the_softmax(sample, limits):
    spec, count = replace(GREEDY, temperature=0.6, **limits), 128 * 100
    steps = ([replace(spec, key=(start + n, 0, 9)) for n in range(128)] for start in range(0, count, 128))
    seen = np.bincount([each.token for step in steps for each in sample(step)], minlength=VOCAB)
    kept = kept_tokens(sample.logits, spec)
    expected = (count * np.exp(log_softmax(sample.logits[kept] / spec.temperature)))[:20]
    assert seen[kept].sum() == count
    assert ((seen[kept[:20]] - expected) ** 2 / expected).mean() < 2.5
