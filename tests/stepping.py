"""Feeds tokens straight to an executor, with no engine."""

import random
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from marks import MATRIX

from spurdog.compiler.targets import host_targets
from spurdog.core.config import EngineConfig
from spurdog.core.step import KvCacheGroup, ScoringSpec, Span, StepBatch
from spurdog.runtime.devices.cpu import Cpu
from spurdog.runtime.devices.discovery import parse_device
from spurdog.runtime.devices.gpu import Gpu
from spurdog.runtime.executor import BundleExecutor
from spurdog.runtime.recorded.executor import RecordedExecutor

REFERENCE = np.load(Path(__file__).parent / "reference" / "logits.npz")
TOKENS = REFERENCE["tokens"]
PAGES = 80
HERE = host_targets()


# The kernel sets share their code for floats, so where only that is tested, CI runs two of them.
ALIKE = [target for target in HERE[1:] if target.name != ("portable" if HERE[0].name == "avx2" else "avx2")]


def marked(cases, exhaustive=(), matrix=()):
    """Each case costs a compile, so `make test` runs only the fastest kernel set's, less `exhaustive`.

    CI leaves out those in `matrix`, which has whole cases or values of their parameters.
    """
    slower = [*HERE[1:], "vulkan", *exhaustive]

    def marks(case):
        if tuple(case) in matrix or any(each in matrix for each in case):
            return MATRIX
        return [pytest.mark.exhaustive] * any(each in slower for each in case)

    return [pytest.param(*case, marks=marks(case)) for case in cases]


every_target = pytest.mark.parametrize(
    "target", marked([target] for target in HERE), ids=lambda each: each.name
)


@contextmanager
def running(bundle, threads=2, context=None, device=None, pages=PAGES):
    device = device or (bundle.program.target == "vulkan" and "vulkan")
    device = Gpu(*parse_device(device)) if device else Cpu(threads=threads)
    kind = RecordedExecutor if bundle.program.interface.recording else BundleExecutor
    spec = bundle.model.spec
    groups = [KvCacheGroup(pages)] * len(spec.cache_groups)
    executor = kind(bundle, device, EngineConfig(), groups, context or spec.max_context, PAGES)
    try:
        yield executor
    finally:
        executor.close()
        device.close()


def span(executor, tokens, start, stop, pages):
    """Asks for every row. Each cache group gets other pages, so that confusing two of them shows."""
    limits = executor.capabilities
    tables = [[(page + 7 * n) % PAGES for page in pages] for n in range(len(limits.cache_groups))]
    # Recurrent state stays in one slot for three rows, then moves to another.
    states = [pages[position // 3 % 2] for position in range(start, stop + 1)] if limits.state_slots else ()
    requests = [ScoringSpec(0)] * (stop - start)
    return Span([int(token) for token in tokens[start:stop]], start, tables, requests, states)


def all_logits(executor, tokens, chunk=100, pages=range(PAGES)):
    cuts = [*range(0, len(tokens), chunk), len(tokens)]
    steps = [StepBatch([span(executor, tokens, a, b, list(pages))]) for a, b in pairwise(cuts)]
    return np.concatenate([executor.logits(step) for step in steps])


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def row_errors(logits, expected):
    """Each row's largest error, as a share of the spread of the expected logits."""
    return np.abs(logits - expected).max(1) / np.ptp(expected, axis=1)


def spread_errors(logits, case):
    """The `row_errors` against transformers."""
    return row_errors(logits, REFERENCE[case].astype(np.float32))


def assert_like_reference(bundle, case, error, agreement):
    """Compares a real model's logprobs with those of transformers' likeliest tokens."""
    with running(bundle) as executor:
        found = log_softmax(all_logits(executor, REFERENCE[f"{case} tokens"]))
    top, expected = REFERENCE[f"{case} top"].astype(int), REFERENCE[f"{case} logprobs"]
    errors = np.abs(np.take_along_axis(found, top, 1) - expected)
    assert (np.exp(expected) * errors).sum(1).mean() < error
    assert (found.argmax(1) == top[:, 0]).mean() > agreement


def assert_batch_invariant(bundle, rounds=2, device=None):
    """Whatever the chunks, the neighbours, the threads and the unused slots."""
    prompts, dice = [TOKENS, TOKENS[::-1][:170], TOKENS[50:90]], random.Random(0)
    with running(bundle, threads=1, device=device) as executor:
        solo = [all_logits(executor, prompt, chunk=128) for prompt in prompts]
    for threads in range(2, 2 + rounds):
        with running(bundle, threads, device=device) as executor:
            for pool in executor.pools:
                pool.write(0, np.full(pool.size, 0xFF, np.uint8))  # NaN as a float of any width.
            shuffled = dice.sample(range(PAGES), PAGES)
            tables, done = [shuffled[n :: len(prompts)] for n in range(len(prompts))], [0] * len(prompts)
            while unfinished := [n for n, prompt in enumerate(prompts) if done[n] < len(prompt)]:
                spans, expected = [], []
                for n in dice.sample(unfinished, dice.randint(1, len(unfinished))):
                    stop = min(done[n] + dice.choice([1, 1, 2, 3, 7, 16, 41]), len(prompts[n]))
                    spans.append(span(executor, prompts[n], done[n], stop, tables[n]))
                    expected.append(solo[n][done[n] : stop])
                    done[n] = stop
                np.testing.assert_array_equal(executor.logits(StepBatch(spans)), np.concatenate(expected))
