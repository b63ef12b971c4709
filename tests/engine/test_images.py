"""Scheduling prompts with images, on a model and a tower that have no device."""

import random

import numpy as np
import pytest
from engine.fakes import PagedModel, random_windows, reference, step_cost

from spurdog import EngineError
from spurdog.core.errors import ConfigError
from spurdog.core.images import Image, ImageTokens
from spurdog.core.options import SamplingParams
from spurdog.engine.output.handle import GenerationHandle


class Tower:
    """A "crop" is the token that its image stands for, and how many pieces it takes."""

    def __init__(self):
        self.pieces = []

    def encode(self, crops):
        [(token, count)] = crops
        for _ in range(count):
            self.pieces.append(token)
            yield
        if token is None:
            raise ConfigError("There is no memory.")
        return np.full((count, 1), token, np.float32)

    def close(self):
        pass


@pytest.fixture(autouse=True)
def embedded(monkeypatch):
    """The model takes an image's rows as the token in its embeddings, and checks that it comes whole."""
    resolved = PagedModel._resolved

    def with_images(model, span):
        span, end = resolved(model, span), span.start + len(span.tokens)
        for run in span.images:
            assert not (model.capabilities.whole_images and run.start < end < run.end)
            for position in range(max(run.start, span.start), min(run.end, end)):
                span.tokens[position - span.start] = int(run.image.embeddings[position - run.start, 0])
        return span

    monkeypatch.setattr(PagedModel, "_resolved", with_images)
    monkeypatch.setattr("spurdog.engine.loop._PIECE_SECONDS", 0)
    monkeypatch.setattr("spurdog.engine.images.ThreadPool.submit", lambda self, call: call())


def submit(rig, parts, **options):
    """A part is a token, or an image as (token, count). Gives the handle, and the prompt that is meant."""
    tokens, meant, runs = [], [], []
    for part in parts:
        token, count = part if isinstance(part, tuple) else (part, 1)
        if isinstance(part, tuple):
            image = Image(repr(part).encode(), count, lambda part=part: [part])
            runs.append(ImageTokens(image, 0, len(tokens), 1, count, len(tokens)))
        tokens += [20 if isinstance(part, tuple) else token] * count
        meant += [token] * count
    params = SamplingParams.of({"temperature": 0, "ignore_eos": True, **options})
    return GenerationHandle(rig.engine.submit([tokens], params, images=runs)), meant


def random_history(make_rig, seed):
    rng, page_tokens = random.Random(seed), random.Random(seed).choice([1, 2, 4, 16])
    windows, whole = random_windows(rng, page_tokens), rng.random() < 0.6
    # As in a real pool, a window's group has room for a window and a step.
    windows["groups"] = [(pages + 1 + 12 // page_tokens, window) for pages, window in windows["groups"]]
    rig = make_rig(
        limits={"whole_images": whole},
        **windows,
        page_tokens=page_tokens,
        pages=-(-rng.choice([48, 60, 200]) // page_tokens),
        rows=rng.choice([9, 12]),
        spans=rng.choice([1, 2, 8, 8]),
        cost=step_cost(*(rng.choice([0, 0.001, 0.02]) for _ in range(4))),
        prefix_caching=rng.random() < 0.8,
        image_encoder=Tower(),
    )
    requests = []
    for _ in range(10):
        parts = [rng.choice([0, 0, 1, (2, 9), (3, 9), (4, 2)]) for _ in range(rng.randint(1, 4))]
        options = {"max_tokens": rng.randint(1, 11), "n": rng.choice([1, 1, 2])}
        requests.append((*submit(rig, parts, **options), options["max_tokens"]))
        rig.step(rng.choice([0, 0, 1, 5, 30]))
        if rng.random() < 0.3:
            handle = rng.choice(requests)[0]
            rng.choice([handle.drop, handle.stop])()
    rig.drain()
    for handle, meant, count in requests:
        for output in () if handle.is_dropped() else handle.read_all(0):
            length = len(output.generated_ids) if output.stop_reason == "cancelled" else count
            assert (output.generated_ids, output.generated_log_probs) == reference(meant, length), seed
    return rig.stats()


def test_any_history_gives_the_plain_loops_tokens_and_a_whole_pool(make_rig):
    ends = [random_history(make_rig, seed) for seed in range(200)]
    assert all((end.running, end.waiting, end.kv_pages_used) == (0, 0, 0) for end in ends)
    for event in ("preemptions", "cached_tokens", "drops"):
        assert sum(getattr(end, event) > 0 for end in ends) > 10, f"too few histories had {event}"


def test_a_small_image_doesnt_wait_for_a_large_one(make_rig):
    rig = make_rig(image_encoder=(tower := Tower()))
    large, small = (submit(rig, [part], max_tokens=1)[0] for part in ((2, 100), (3, 3)))
    rig.step(14)
    assert small.read(0)[0].finish_reason and 3 <= tower.pieces.count(2) < 14
    large.drop()
    rig.drain()
    assert tower.pieces.count(2) < 14


def test_a_towers_failure_fails_only_its_request(make_rig):
    rig = make_rig(image_encoder=Tower())
    (bad, _), (good, meant) = (submit(rig, [part], max_tokens=2) for part in ((None, 2), (3, 3)))
    rig.drain()
    with pytest.raises(EngineError, match="There is no memory"):
        bad.read_all(0)
    assert good.read_all(0)[0].generated_ids == reference(meant, 2)[0]
