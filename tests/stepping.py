"""Feeds tokens straight to an executor, with no engine."""

from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import numpy as np

from spurdog.core.step import Score, Span, StepBatch
from spurdog.runtime.device import Device
from spurdog.runtime.executor import BundleExecutor

REFERENCE = np.load(Path(__file__).parent / "reference" / "logits.npz")
PAGES = 80


@contextmanager
def running(bundle, threads=2):
    device = Device(threads=threads)
    executor = BundleExecutor(bundle, device, PAGES, bundle.manifest.shape.max_context)
    try:
        yield executor
    finally:
        executor.close()
        device.close()


def span(tokens, start, stop, pages):
    """Wants every row."""
    return Span([int(token) for token in tokens[start:stop]], start, pages, [Score(0)] * (stop - start))


def all_logits(executor, tokens, chunk=100, pages=range(PAGES)):
    cuts = [*range(0, len(tokens), chunk), len(tokens)]
    steps = [StepBatch([span(tokens, a, b, list(pages))]) for a, b in pairwise(cuts)]
    return np.concatenate([executor.logits(step) for step in steps])


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
