import threading
import time

import pytest

from spurdog import LLM
from spurdog.runtime.executor import BundleExecutor


class Gate:
    """Holds each step until it is allowed, so that a test counts steps however fast the model is."""

    def __init__(self):
        self._changed = threading.Condition()
        self._allowed = 0
        self._held = False
        self.executors = []
        """Whose turn each step was."""

    def allow(self, steps):
        with self._changed:
            self._allowed += steps
            self._changed.notify_all()

    def open(self):
        self.allow(float("inf"))

    def shut(self):
        with self._changed:
            self._allowed = 0

    def wait_until_held(self):
        """Returns once the allowed steps are done and the next one has been planned."""
        with self._changed:
            assert self._changed.wait_for(lambda: self._held and not self._allowed, 60)

    def drain(self, llm):
        """Lets the engine go idle, and gives its stats."""
        self.open()
        for _ in range(60_000):
            stats = llm.stats()
            if not stats.running and not stats.waiting:
                return stats
            time.sleep(0.001)
        raise AssertionError("the engine never went idle")

    def enter(self, executor):
        with self._changed:
            self._held = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._allowed)
            self._held = False
            self._allowed -= 1
            self.executors.append(executor)


@pytest.fixture
def llm(tiny_model):
    # The tests count a token to a step.
    with LLM(tiny_model, threads=1, speculate="off") as llm:
        yield llm


@pytest.fixture
def gate(llm, monkeypatch):
    """It depends on `llm` so that it is open by the time that closes."""
    gate, run = Gate(), BundleExecutor.submit

    def gated(executor, batch):
        gate.enter(executor)
        return run(executor, batch)

    monkeypatch.setattr(BundleExecutor, "submit", gated)
    yield gate
    gate.open()
