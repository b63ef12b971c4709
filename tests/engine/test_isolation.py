"""A costly, large or unread request slows only itself, and still gets its solo output."""

import random
import threading
import time
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from engine.fakes import VOCAB, reference, step_cost

from spurdog import EngineError, GenerationStatus, RequestError
from spurdog.core.text import OutputFormat
from spurdog.engine import grammar_masks

PATIENCE = 60


class Gated:
    """A grammar that allows anything, and whose masks each wait for a permit."""

    def __init__(self, permits=None, accepted=None):
        self.permits = permits or threading.Semaphore(0)
        self.accepted = [] if accepted is None else accepted

    def allowed(self):
        return np.packbits(np.arange(VOCAB) < VOCAB - 1, bitorder="little")

    def accept(self, token):
        assert self.permits.acquire(timeout=PATIENCE)
        self.accepted.append(token)

    def copy(self):
        return Gated(self.permits, self.accepted)


@pytest.fixture(autouse=True)
def no_grace(monkeypatch):
    monkeypatch.setattr(grammar_masks, "GRACE_SECONDS", 0)


@pytest.fixture(params=[False, True], ids=["one in flight", "two in flight"])
def rig(make_rig, request):
    return make_rig(overlaps=request.param)


def submit_gated(rig, *prompts, **options):
    grammar = Gated()
    return grammar, rig.submit(*prompts, form=OutputFormat(grammar, param="it"), ignore_eos=False, **options)


def finish(rig, handle):
    """Steps whenever a mask's thread wakes the engine."""
    deadline = time.monotonic() + PATIENCE
    while handle.get_status() in (GenerationStatus.QUEUED, GenerationStatus.RUNNING):
        assert time.monotonic() < deadline
        rig.drain()
        time.sleep(0.0005)
    rig.drain()
    return handle.read_all(0)


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_neighbour_finishes_while_masks_that_fill_every_slot_are_stuck(make_rig, overlaps):
    rig, options = (
        make_rig(spans=4, overlaps=overlaps),
        {"n": 4, "max_tokens": 6, "temperature": 1, "seed": 3},
    )
    grammar, slow = submit_gated(rig, [1, 2], **options)
    rig.drain()
    neighbour = rig.submit([5], max_tokens=9)
    rig.drain()
    assert neighbour.read_all(0)[0].generated_ids == reference([5], 9)[0]
    assert [len(output.generated_ids) for output in slow.read(0).values()] == [1] * 4
    grammar.permits.release(100)
    again, solo = submit_gated(rig, [1, 2], **options)
    again.permits.release(100)
    assert [each.generated_ids for each in finish(rig, slow)] == [
        each.generated_ids for each in finish(rig, solo)
    ]


def test_a_stuck_mask_holds_up_no_other_grammar(rig):
    stuck, first = submit_gated(rig, [1], max_tokens=3)
    free, second = submit_gated(rig, [2], max_tokens=8)
    free.permits.release(100)
    assert finish(rig, second)[0].generated_ids[:-1] == free.accepted
    assert first.get_status() is GenerationStatus.RUNNING
    stuck.permits.release(100)


def test_dropping_a_request_that_waits_for_a_mask_frees_its_pages_and_skips_its_other_masks(rig):
    grammar, handle = submit_gated(rig, [1], n=8, max_tokens=5)
    rig.drain()
    handle.drop()
    rig.drain()
    assert rig.stats().kv_pages_used == rig.stats().running == rig.stats().waiting == 0
    grammar.permits.release(100)
    rig.close()
    assert len(grammar.accepted) <= 1


@pytest.mark.parametrize(("seconds", "fails"), [(0.019, False), (1.0, True)])
def test_a_grammar_ends_with_an_error_once_its_masks_pass_their_budget(rig, monkeypatch, seconds, fails):
    clock = threading.local()

    def thread_time():
        clock.now = getattr(clock, "now", 0) + seconds
        return clock.now

    monkeypatch.setattr(
        grammar_masks, "time", SimpleNamespace(thread_time=thread_time, monotonic=time.monotonic)
    )
    grammar, handle = submit_gated(rig, [1], n=8, max_tokens=100)
    grammar.permits.release(1000)
    if fails:
        with pytest.raises(RequestError, match=r"it is too costly .* 10 s plus 20 ms a token") as caught:
            finish(rig, handle)
        assert (caught.value.param, caught.value.code) == ("it", "grammar_too_costly")
    else:
        assert [len(output.generated_ids) for output in finish(rig, handle)] == [100] * 8


def test_a_matcher_that_crashes_fails_only_its_request(rig, monkeypatch):
    monkeypatch.setattr(Gated, "accept", lambda self, token: 1 / 0)
    with pytest.raises(EngineError, match="division by zero"):
        finish(rig, submit_gated(rig, [1], max_tokens=3)[1])
    rig.engine.check()


def test_a_request_pauses_while_too_much_is_unread_and_gives_up_its_pages(make_rig):
    rig = make_rig(pages=16, spans=4)
    unread = rig.submit([1], [2], [3], [4], [5], max_tokens=40, top_logprobs=4)
    unread.limit_unread(200)
    rig.drain()
    assert rig.stats().generated_tokens == 44  # The first step past the limit is the last.
    neighbour = rig.submit([6] * 40, max_tokens=24)  # It needs the whole pool.
    rig.drain()
    assert neighbour.read_all(0)[0].generated_ids == reference([6] * 40, 24)[0]
    assert rig.stats().running + rig.stats().waiting == 5
    with pytest.raises(RequestError, match="more than 200 tokens and logprobs"):
        unread.read_all(0)
    tokens = [[] for _ in range(5)]
    while outputs := unread.read(0):
        assert sum(len(output.generated_ids) for output in outputs.values()) <= 44
        for index, output in outputs.items():
            tokens[index] += output.generated_ids
        rig.drain()
    assert tokens == [reference([first], 40)[0] for first in range(1, 6)]


def test_unread_prompt_logprobs_stop_further_prompts_from_starting(make_rig):
    rig = make_rig(spans=2)
    handle = rig.submit(*[[n, 1, 2, 3, 4] for n in range(20)], max_tokens=0, prompt_logprobs=9)
    handle.limit_unread(50)
    rig.drain()
    assert len(handle.read(0)) <= 3
    handle.limit_unread(10_000)
    rig.drain()
    assert [len(output.prompt_logprobs) for output in handle.read_all(0)] == [4] * 20


@pytest.mark.parametrize("pages", [40, 400])
def test_a_request_with_many_choices_gives_way_to_a_newcomer(make_rig, pages):
    rig = make_rig(pages=pages, spans=16, rows=32)
    large = rig.submit([1], [2], n=32, max_tokens=30, temperature=1, seed=5)
    rig.step(12)
    short = rig.submit([7, 8], max_tokens=5)
    rig.step(5)
    assert short.read_all(0)[0].generated_ids == reference([7, 8], 5)[0]
    rig.drain()
    expected = [reference([first], 30, 1, 5, choice)[0] for first in (1, 2) for choice in range(32)]
    assert [output.generated_ids for output in large.read_all(0)] == expected


def test_queued_choices_share_their_prompt_and_options(make_rig):
    rig = make_rig(pages=1100, context=4200, spans=128, rows=128, max_queue=5000, speculate=True)
    running = rig.submit([0] * 4000)
    rig.step()
    prompts = [[first] + [1] * 3999 for first in range(1, 17)]
    options = {"repetition_penalty": 2, "logit_bias": dict.fromkeys(range(VOCAB), 1), "max_tokens": 9}
    tracemalloc.start()
    try:
        handles = [rig.submit(*prompts, n=128, **options), *(rig.submit(each, n=16) for each in prompts)]
        rig.step()
        used = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert rig.stats().waiting == sum(handle.num_sequences for handle in handles)
    assert used < 3 * (2 * 16 * 4000 * 8)  # The two copies of the prompts that `Rig.submit` makes.
    running.drop()


def test_any_mix_of_large_and_unread_requests_ends_with_the_solo_outputs(make_rig):
    preemptions = 0
    for seed in range(40):
        rng = random.Random(seed)
        rig = make_rig(
            pages=rng.choice([10, 24, 200]),
            spans=rng.choice([2, 8, 16]),
            rows=rng.choice([16, 64]),
            cost=step_cost(rng.choice([0, 0.02])),
        )
        requests = []
        for _ in range(6):
            prompt, n = rng.choices(range(3), k=rng.randint(1, 20)), rng.choice([1, 2, 12])
            handle = rig.submit(prompt, n=n, max_tokens=10, temperature=1, seed=1)
            if rng.random() < 0.5:
                handle.limit_unread(rng.randint(1, 20))
            requests.append((handle, prompt, [[] for _ in range(n)]))
            rig.step(rng.choice([0, 4]))
        for _ in range(3000):
            if not (unfinished := [each for each in requests if sum(map(len, each[2])) < 10 * len(each[2])]):
                break
            handle, _, tokens = rng.choice(unfinished)
            for index, output in handle.read(0).items() if handle.can_read() else ():
                tokens[index] += output.generated_ids
            rig.step(rng.choice([1, 10]))
        for _, prompt, tokens in requests:
            assert tokens == [reference(prompt, 10, 1, 1, n)[0] for n in range(len(tokens))], f"seed {seed}"
        rig.drain()
        assert rig.stats().kv_pages_used == rig.stats().waiting == 0
        preemptions += rig.stats().preemptions
    assert preemptions > 100
