"""The executor for Triton kernels. A step is a forward pass and then its sampling, each a recording."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spurdog.core.bundle import Bundle
from spurdog.core.config import EngineConfig
from spurdog.core.cost import StepCost
from spurdog.core.errors import ClosedError
from spurdog.core.recording import SAMPLING_COUNTS, buffer_names, weight_offsets
from spurdog.core.step import (
    Capabilities,
    KvCacheGroup,
    LogitsAdjustment,
    RowRequest,
    SampledToken,
    SamplingSpec,
    StepBatch,
    StepResult,
)
from spurdog.runtime.adapters import AdapterPool
from spurdog.runtime.bundles import capabilities_of, cost_model_of, loading_error
from spurdog.runtime.devices.base import Buffer, Device
from spurdog.runtime.pooler import pooler_for
from spurdog.runtime.recorded import sampling
from spurdog.runtime.recorded.plan import Planner
from spurdog.runtime.recorded.queue import CommandQueue, HostBuffer
from spurdog.runtime.recorded.weights import upload_weights
from spurdog.runtime.row_inputs import embeddings_bytes, row_inputs

_FIRST_REQUEST_WORDS = 2**16
_LEAST_BYTES = 256


def workspace_bytes(bundle: Bundle, config: EngineConfig, max_context: int) -> int:
    """What it takes on the device besides the weights and the pools."""
    groups = [KvCacheGroup(1)] * len(bundle.model.spec.cache_groups)
    limits = capabilities_of(bundle, config, groups, max_context, 0)
    return sum(_workspace(bundle, _planner(bundle, limits)).values())


def _planner(bundle: Bundle, limits: Capabilities) -> Planner:
    windows = [group.sliding_window for group in bundle.model.spec.cache_groups]
    return Planner(bundle.program.interface, limits, windows)


def _workspace(bundle: Bundle, planner: Planner) -> dict[str, int]:
    program, outputs = bundle.program.interface, planner.max_outputs
    assert program.recording
    return {
        "work": 4 * planner.max_rows * program.work_words,
        "partials": planner.max_segments * program.recording.segment_bytes,
        "logits": 4 * outputs * program.logits_words,
        "scratch": outputs * program.recording.scratch_bytes,
        "results": 4 * outputs * sampling.MAX_RESULT_WORDS,
        "embeddings": embeddings_bytes(bundle.model.spec, planner.max_rows),
        "plan": 4 * planner.max_words,
    }


class RecordedExecutor:
    """It hands work to the driver's thread without waiting, so a step waits for that thread only once."""

    def __init__(
        self,
        bundle: Bundle,
        device: Device,
        config: EngineConfig,
        groups: Sequence[KvCacheGroup],
        max_context: int,
        state_slots: int = 0,
        adapters: AdapterPool | None = None,
    ) -> None:
        spec, program = bundle.model.spec, bundle.program.interface
        assert program.recording
        self._bundle, self._spec, self._program, self._device = bundle, spec, program, device
        limits = capabilities_of(bundle, config, groups, max_context, state_slots)
        self.capabilities = replace(limits, overlaps_steps=not spec.is_encoder)
        self.tiles = dict.fromkeys(program.recording.choices, 0)
        """For tuning: which tile each of these kernels uses."""
        self._cost_model, self._planner = cost_model_of(bundle, device, config), _planner(bundle, limits)
        self._pooler = pooler_for(bundle)
        pools = {f"pool{n}": group.total_pages * program.page_bytes[n] for n, group in enumerate(groups)}
        pools["states"] = limits.state_slots * program.state_bytes
        sizes = {"weights": weight_offsets(bundle.model)["end"], **_workspace(bundle, self._planner), **pools}
        self._buffers = {name: device.allocate(max(size, _LEAST_BYTES)) for name, size in sizes.items()}
        self._adapters = adapters
        self._buffers["adapters"] = adapters.buffer if adapters else self._buffers["plan"]
        self.pools = [self._buffers[name] for name, size in pools.items() if size]
        self._host: dict[object, HostBuffer] = {}
        self._unchecked: list[Future[Any]] = []
        self._steps, self._request_words, self._last_result = 0, 0, 0.0
        try:
            upload_weights(bundle, max_context, self._buffers["weights"])
            device.submit(partial(self._load, bundle)).result()
        except (OSError, RuntimeError, ValueError, IndexError) as error:
            self.close()
            raise loading_error(bundle, device, error) from error

    @property
    def cost(self) -> StepCost:
        return self._cost_model.cost

    def submit(self, batch: StepBatch) -> "_Step":
        # The step before may not have uploaded its plan yet, so they take turns with two buffers.
        self._steps += 1
        slot, started = self._steps % 2, time.perf_counter()
        inputs = row_inputs(batch.spans, self._spec)
        counts = self._planner.write(batch.spans, self._host[slot].words, inputs)
        if inputs and inputs.embeddings:
            self._wait()  # The step before may be reading its own.
            inputs.write_embeddings(self._buffers["embeddings"])
        return _Step(self, batch, started, self._post(partial(self._forward, batch, slot, counts)))

    def logits(self, batch: StepBatch) -> NDArray[np.float32]:
        """Runs a step, and gives the logits of each row that has a request."""
        self.submit(batch)
        return self._rows(sum(len(span.requests) for span in batch.spans))[:, : self._spec.vocab_size]

    def seconds(self, batch: StepBatch) -> float:
        """Times a forward pass, without the writing of its plan."""
        self.submit(batch)
        started = time.perf_counter()
        self._wait()
        return time.perf_counter() - started

    def page_buffer(self, pool: int) -> Buffer:
        """A pool's memory, once the device has finished the steps that were submitted."""
        self._wait()
        return self.pools[pool]

    @contextmanager
    def staged_weights(self, archive: NDArray[np.uint8]) -> Iterator[Callable[[], None]]:
        """The pool leaves no room for a second copy, so the swap overwrites the first."""
        bundle = replace(self._bundle, updated=archive)
        pooler = pooler_for(bundle)

        def swap() -> None:
            self._wait()
            upload_weights(bundle, self.capabilities.max_context, self._buffers["weights"])
            self._pooler = pooler

        yield swap

    def check(self) -> None:
        """The weights were copied, so no file can spoil them."""

    def close(self) -> None:
        """Releases the weights and the cache, once the device has finished with them."""
        if hasattr(self, "_queue"):
            with suppress(ClosedError, RuntimeError, ValueError):
                self._device.submit(lambda: self._queue.wait()).result()
        if self._adapters:
            self._adapters.close()
        self._device.release(
            [self.__dict__.pop(name, None) for name in ("_buffers", "pools", "_host", "_queue")]
        )

    def _post(self, call: Callable[[], int]) -> Future[int]:
        self._unchecked.append(self._device.submit(call))
        return self._unchecked[-1]

    def _wait(self, submitted: Future[int] | None = None) -> None:
        """By default, for all. It raises the error of any call since the last wait."""
        calls, self._unchecked = self._unchecked, []

        def wait() -> None:
            for call in calls:
                call.result()
            self._queue.wait(submitted.result() if submitted else None)

        self._device.submit(wait).result()

    def _rows(self, count: int) -> NDArray[np.float32]:
        self._wait()
        words = self._program.logits_words
        return self._buffers["logits"].read(0, 4 * count * words).view(np.float32).reshape(-1, words)

    def _start_sampling(
        self, requests: list[RowRequest], adjustments: Mapping[int, LogitsAdjustment]
    ) -> tuple[Future[int], int]:
        """Gives what to wait for, and how many words it downloads."""
        data, counts = sampling.encode(requests, adjustments, self._spec.vocab_size)
        return self._post(partial(self._sample, data, counts)), counts["result_words"]

    def _observe(self, batch: StepBatch, started: float) -> None:
        """A step that was submitted early began when the one before it ended."""
        began, self._last_result = max(started, self._last_result), time.perf_counter()
        self._cost_model.observe(batch, self._last_result - began)

    # On the driver's thread.

    def _load(self, bundle: Bundle) -> None:
        hal = self._device.hal
        self._host = {slot: HostBuffer(hal, self._planner.max_words) for slot in range(2)}
        self._host["download"] = HostBuffer(hal, self._buffers["results"].size // 4)
        self._queue = CommandQueue(hal, bundle.vmfb.read_bytes())

    def _arguments(self, plan: str, upload: object) -> list[Any]:
        own = {"plan": self._buffers[plan], "upload": self._host[upload], "download": self._host["download"]}
        buffers: dict[str, Any] = self._buffers | own
        return [buffers[name].buffer for name in buffer_names(len(self._program.page_bytes))]

    def _forward(self, batch: StepBatch, slot: int, counts: dict[str, int]) -> int:
        if self._adapters and self._adapters.buffer is not self._buffers["adapters"]:
            self._queue.forget()
            self._buffers["adapters"] = self._adapters.buffer
        pools = [pool.buffer for pool in self.pools]
        self._queue.copy_pages(batch.copies, pools, self._program.page_bytes)
        return self._queue.run(
            "record_forward", self._arguments("plan", slot), slot, [*counts.values(), *self.tiles.values()]
        )

    def _sample(self, data: bytes, counts: dict[str, int]) -> int:
        if counts["words"] > self._request_words:  # Penalties' lists have no useful bound.
            words = self._request_words = max(counts["words"], _FIRST_REQUEST_WORDS)
            self._host["requests"], self._buffers["requests"] = (
                HostBuffer(self._device.hal, words),
                self._device.allocate(4 * words),
            )
        self._host["requests"].words[: len(data) // 4] = np.frombuffer(data, np.int32)
        buffers = self._arguments("requests", "requests")
        return self._queue.run(
            "record_sampling", buffers, self._request_words, [counts[name] for name in SAMPLING_COUNTS]
        )


class _Step:
    def __init__(
        self, executor: RecordedExecutor, batch: StepBatch, started: float, forward: Future[int]
    ) -> None:
        self._executor, self._batch, self._started, self._last = executor, batch, started, forward
        self._requests = [request for span in batch.spans for request in span.requests]
        self._result_words: int | None = None

    def sample(self, adjustments: Mapping[int, LogitsAdjustment]) -> None:
        self._result_words = 0
        if self._requests:
            self._last, self._result_words = self._executor._start_sampling(self._requests, adjustments)

    def result(self) -> StepResult:
        executor, answers = self._executor, list[SampledToken]()
        if executor._pooler:
            answers = list(map(executor._pooler.answer, executor._rows(len(self._requests))))
        else:
            if self._result_words is None:
                own = enumerate(self._requests)
                self.sample(
                    {
                        n: each.adjustment
                        for n, each in own
                        if isinstance(each, SamplingSpec) and each.adjustment
                    }
                )
            executor._wait(self._last)
            results = executor._host["download"].words[: self._result_words].copy()
            answers = sampling.decode(self._requests, results, executor._spec.vocab_size)
        executor._observe(self._batch, self._started)
        ends = accumulate([len(span.requests) for span in self._batch.spans], initial=0)
        every = tuple(answers)
        return [every[start:end] for start, end in pairwise(ends)]
