"""Runs a bundle's `step` function."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from spurdog.core.bundle import Bundle
from spurdog.core.config import EngineConfig
from spurdog.core.cost import StepCost
from spurdog.core.errors import ModelError
from spurdog.core.step import KvCacheGroup, StepBatch, StepResult
from spurdog.runtime.adapters import AdapterPool
from spurdog.runtime.bundles import capabilities_of, cost_model_of, mapped_files_of
from spurdog.runtime.devices.base import Buffer, Device
from spurdog.runtime.hidden_states import HiddenStates
from spurdog.runtime.plan import max_plan_words, write_plan
from spurdog.runtime.pooler import pooler_for
from spurdog.runtime.row_inputs import embeddings_bytes, row_inputs
from spurdog.runtime.sampling import answer, program_request
from spurdog.runtime.step_functions import StepFunctions

_GREEDY = bytes(24)


class BundleExecutor:
    def __init__(
        self,
        bundle: Bundle,
        device: Device,
        config: EngineConfig,
        groups: Sequence[KvCacheGroup],
        max_context: int,
        state_slots: int = 0,
        hidden_states: HiddenStates | None = None,
        adapters: AdapterPool | None = None,
    ) -> None:
        spec, program = bundle.model.spec, bundle.program.interface
        self._bundle, self._spec, self._program, self._device = bundle, spec, program, device
        limits = self.capabilities = capabilities_of(bundle, config, groups, max_context, state_slots)
        self._cost_model = cost_model_of(bundle, device, config)
        rows, outputs = limits.max_num_batched_tokens, limits.max_outputs
        self._plan = device.allocate(
            4 * max_plan_words(program, rows, outputs, limits.max_num_seqs, max_context)
        )
        self._work = device.allocate(4 * program.work_size(rows))
        self.pools = [
            device.allocate(g.total_pages * size) for g, size in zip(groups, program.page_bytes, strict=True)
        ]
        if limits.state_slots:
            self.pools.append(device.allocate(limits.state_slots * program.state_bytes))
        self._hidden_states, self._adapters = hidden_states, adapters
        self._embeddings = [device.allocate(embeddings_bytes(spec, rows))] if spec.images else []
        self._hidden = [device.allocate(4 * rows * program.hidden_words)] if program.hidden_words else []
        self._pooler = pooler_for(bundle)
        self._logits = device.allocate(4 * outputs * program.logits_words)
        self._files = mapped_files_of(bundle, device)
        try:
            self._functions = device.submit(partial(StepFunctions, bundle, device)).result()
        except ModelError:
            self.close()
            raise

    @property
    def cost(self) -> StepCost:
        return self._cost_model.cost

    def submit(self, batch: StepBatch) -> Future[StepResult]:
        return self._device.submit(partial(self._pool if self._spec.is_encoder else self._sample, batch))

    def logits(self, batch: StepBatch) -> NDArray[np.float32]:
        """Runs a step, and gives a copy of the logits of each row that has a request."""
        return self._device.submit(lambda: self._forward(batch)[:, : self._spec.vocab_size].copy()).result()

    def page_buffer(self, pool: int) -> Buffer:
        """A pool's memory, to read or write between steps."""
        return self.pools[pool]

    @contextmanager
    def staged_weights(self, archive: NDArray[np.uint8]) -> Iterator[Callable[[], None]]:
        bundle = replace(self._bundle, updated=archive)
        pooler = pooler_for(bundle)
        spare = [self._device.submit(partial(StepFunctions, bundle, self._device)).result()]

        def swap() -> None:
            spare[0], self._functions, self._pooler = self._functions, spare[0], pooler
            self._files.close()

        try:
            yield swap
        finally:
            self._device.release(spare)

    def check(self) -> None:
        self._files.check()

    def close(self) -> None:
        """Releases the weights and the cache."""
        self._files.close()
        if self._adapters:
            self._adapters.close()
        buffers = "_plan", "_work", "pools", "_hidden", "_embeddings", "_logits"
        names = *buffers, "_functions", "_pooler", "_hidden_states"
        self._device.release([self.__dict__.pop(name, None) for name in names])

    # On a thread that may call the device's driver.

    def _sample(self, batch: StepBatch) -> StepResult:
        program = self._program
        requests = [request for span in batch.spans for request in span.requests]
        encoded = [program_request(request) if program.samples else None for request in requests]
        if program.samples:
            for end, words in enumerate(encoded, 1):
                self._logits.write(
                    4 * (end * program.logits_words - 9), np.frombuffer(words or _GREEDY, np.uint8)
                )
        rows = self._forward(batch)
        found = zip(
            requests,
            encoded,
            rows[:, : self._spec.vocab_size],
            rows[:, -3:-1].view(np.int32).tolist(),
            rows[:, -1].tolist(),
            strict=True,
        )
        answers = (
            answer(request, logits, argmax, logsumexp, sampled if words else None)
            for request, words, logits, (sampled, argmax), logsumexp in found
        )
        return [list(islice(answers, len(span.requests))) for span in batch.spans]

    def _pool(self, batch: StepBatch) -> StepResult:
        assert self._pooler
        answers = map(self._pooler.answer, self._forward(batch))
        return [list(islice(answers, len(span.requests))) for span in batch.spans]

    @contextmanager
    def _passing_hidden_states(self, batch: StepBatch) -> Iterator[None]:
        if not (states := self._hidden_states):
            yield
            return
        [buffer] = self._hidden  # Only a CPU's program has one, so this is a view.
        rows = buffer.read(0, buffer.size).view(np.float32).reshape(-1, self._program.hidden_words)
        if self._spec.is_mtp:
            states.give(batch, rows)
        yield
        (states.keep_predicted if self._spec.is_mtp else states.keep)(batch, rows)

    def _forward(self, batch: StepBatch) -> NDArray[np.float32]:
        started, program, limits = time.perf_counter(), self._program, self.capabilities
        for group, source, target in batch.copies:
            size = program.page_bytes[group]
            self.pools[group].copy(source * size, target * size, size)
        inputs = row_inputs(batch.spans, self._spec)
        plan, counts = write_plan(batch, program, inputs)
        # The kernels check no bounds.
        if not 0 < counts.rows <= limits.max_num_batched_tokens or counts.outputs > limits.max_outputs:
            raise ValueError(
                f"A step of {counts.rows} rows and {counts.outputs} outputs is beyond this executor."
            )
        self._plan.write(0, np.frombuffer(plan, np.uint8))
        if inputs and self._embeddings:
            inputs.write_embeddings(*self._embeddings)
        optional = [*self._hidden, *([self._adapters.buffer] if self._adapters else []), *self._embeddings]
        buffers = [self._plan, self._work, *self.pools, *optional, self._logits]
        with self._files, self._passing_hidden_states(batch):
            self._functions.call("step", buffers, (*counts, self._device.threads, limits.max_context))
        rows = self._logits.read(0, 4 * counts.outputs * program.logits_words)
        self._cost_model.observe(batch, time.perf_counter() - started)
        return rows.view(np.float32).reshape(-1, program.logits_words)
