"""Scored prompts reuse pages, and get the scores that computing every row gives."""

import random

import pytest
from engine.fakes import VOCAB, cells_of, logits_after, random_windows

from spurdog.core.step import ScoringSpec
from spurdog.engine.cache import scores
from spurdog.runtime.sampling import answer

CONTEXT = [n % 23 for n in range(41)]


def check(prompt, top, output):
    cells = cells_of(prompt)
    rows = [
        answer(ScoringSpec(token, top, VOCAB), logits_after(cells[:n]))
        for n, token in enumerate(prompt[1:], 1)
    ]
    assert output.prompt_logprobs == [each.logprob for each in rows]
    assert output.prompt_top_logprobs == [each.top for each in rows]
    assert output.prompt_ranks == [each.rank for each in rows]


def cached(rig, prompt, top=1, **options):
    handle = rig.submit(prompt, prompt_logprobs=top, max_tokens=0, **options)
    rig.drain()
    [output] = handle.read_all(0)
    check(prompt, top, output)
    return output.usage.cached_tokens


@pytest.mark.parametrize("overlaps", [False, True])
def test_four_choices_that_come_together_compute_their_context_once(make_rig, overlaps):
    rig, prompts = make_rig(overlaps=overlaps), [[*CONTEXT, choice, 3] for choice in range(4)]
    handle = rig.submit(*prompts, prompt_logprobs=1, max_tokens=0)
    rig.drain()
    for prompt, output in zip(prompts, handle.read_all(0), strict=True):
        check(prompt, 1, output)
    assert sum(count for batch in rig.model.batches for _, count in batch) == 40 + 4 * 3


def test_a_page_is_reused_only_with_the_scores_that_are_asked_for(make_rig):
    rig = make_rig()
    unscored = rig.submit(CONTEXT, max_tokens=1)
    rig.drain()
    assert unscored.read_all(0) and cached(rig, CONTEXT, 2) == 0
    assert [cached(rig, CONTEXT, top) for top in (2, 0, 3, 2)] == [40, 40, 0, 40]
    assert cached(rig, [*CONTEXT[:40], 24]) == 36  # The last row of a page scores the token after it.
    assert cached(rig, CONTEXT, cache_salt="secret") == 0
    assert cached(plain := make_rig(prefix_caching=False), CONTEXT) == cached(plain, CONTEXT) == 0


def test_it_keeps_to_its_limit_and_evicts_the_least_recently_used(make_rig, monkeypatch):
    monkeypatch.setattr(scores, "MAX_LOGPROBS", 2 * 80)
    rig, (first, second, third) = make_rig(), ([n, *CONTEXT[1:]] for n in range(3))
    order = first, second, first, third, first, second
    assert [cached(rig, prompt) for prompt in order] == [0, 0, 40, 0, 40, 0]


@pytest.mark.parametrize("seed", range(40))
def test_scores_are_exact_through_eviction_preemption_windows_and_states(make_rig, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(scores, "MAX_LOGPROBS", rng.choice([30, 200, 2**19]))
    rig = make_rig(pages=rng.choice([13, 20, 64]), rows=rng.choice([8, 16, 64]), **random_windows(rng, 4))
    requests = []
    for _ in range(14):
        prompt = CONTEXT[: rng.randrange(1, 42)] + [rng.randrange(2) for _ in range(rng.randrange(5))]
        top = rng.choice([None, 0, 1, 1, 3])
        handle = rig.submit(prompt, prompt_logprobs=top, max_tokens=rng.randrange(6), n=rng.choice([1, 2]))
        requests.append((prompt, top, handle))
        rig.step(rng.choice([0, 1, 10]))
    rig.drain()
    for prompt, top, handle in requests:
        for output in handle.read_all(0) if top is not None else ():
            check(prompt, top, output)
