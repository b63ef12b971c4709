"""The host's share of a step: `LLM`, the scheduler and the plans, with an executor that runs nothing.

    python benchmarks/gpu/host.py

It needs no GPU. The model has the Llama-3-8B shape's vocabulary.
"""

import socket
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import numpy as np
import random_bundles
import rates

from spurdog import LLM, create_app
from spurdog.api.models import Model
from spurdog.cli.serve import _tune_interpreter
from spurdog.compiler.backends.triton_gpu.backend import TritonBackend
from spurdog.compiler.backends.triton_gpu.tiles import Tiles
from spurdog.compiler.forward import forward
from spurdog.core.config import EngineConfig
from spurdog.runtime.devices.driver_thread import DriverThread
from spurdog.runtime.recorded import executor
from spurdog.server.http.runner import Runner
from spurdog.text.processor import TextProcessor

GPU_STEP_SECONDS = 0.0116
"""cuBLAS's time for 256 streams of that shape on an H200."""


class NullQueue:
    """Each step gives random tokens, and takes `seconds` after the one before it."""

    def __init__(self, results: np.ndarray, seconds: float) -> None:
        self._results, self._seconds, self._ends = results, seconds, [0.0]
        self._tokens = np.random.default_rng(0).integers(256, 99_999, 2**16)

    def run(self, function: str, *_: object) -> int:
        self._ends.append(
            max(self._ends[-1], time.perf_counter()) + self._seconds * (function == "record_forward")
        )
        return len(self._ends) - 1

    def copy_pages(self, *_: object) -> None:
        pass

    def wait(self, number: int | None = None) -> None:
        if (left := self._ends[number or -1] - time.perf_counter()) > 0:
            time.sleep(left)
        self._results[:1024:4] = self._tokens[len(self._ends) % 255 * 256 :][:256]


def null_llm(folder: Path, seconds: float = 0.0) -> LLM:
    model = random_bundles.packed_model("llama-8b/bf16")
    random_bundles.write_text_files("llama-8b/bf16", folder)
    backend = TritonBackend(Tiles("sm_90"), model)
    forward(backend)
    bundle = SimpleNamespace(
        model=model, program=SimpleNamespace(interface=backend.interface()), weights=None
    )
    thread = DriverThread("null")
    device = SimpleNamespace(
        allocate=lambda size: SimpleNamespace(size=size, buffer=None),
        submit=thread.submit,
        release=lambda _: thread.close(),
        relative_speed=10.0,
        bytes_per_second=4e12,
        hal=None,
    )
    executor.upload_weights = lambda *_: None
    executor.HostBuffer = lambda _, words: SimpleNamespace(words=np.zeros(words, np.int32), buffer=None)

    class NullExecutor(executor.RecordedExecutor):
        def _load(self, _: object) -> None:
            self._host = {
                name: executor.HostBuffer(None, self._planner.max_words) for name in (0, 1, "download")
            }
            self._queue = NullQueue(self._host["download"].words, seconds)

    described = Model(
        "null", TextProcessor(folder), "none", "no", 0, 16384, 16, (1,), (None,),
        lambda *arguments: NullExecutor(bundle, device, *arguments),
    )  # fmt: skip
    config = EngineConfig(
        threads=1, kv_cache_tokens=2**18, max_num_seqs=256, max_num_batched_tokens=2048, speculate="off"
    )
    llm = LLM.__new__(LLM)
    llm._start(lambda _: described, config, None)
    return llm


def step_seconds(llm: LLM, work: rates.Work) -> float:
    """While all the streams run. Their replies are read only at the end, as `generate` does."""
    before = llm.stats().steps
    with llm.submit(work.prompts(), max_tokens=work.max_tokens, ignore_eos=True) as handle:
        marks = []
        for steps in (work.ramp + 4, work.max_tokens - 20):
            while (now := llm.stats().steps) < before + steps:
                time.sleep(0.005)
            marks.append((now, time.perf_counter()))
        handle.read_all()
    return (marks[1][1] - marks[0][1]) / (marks[1][0] - marks[0][0])


def served_rate(llm: LLM, work: rates.Work) -> float:
    """The clients have a process of their own."""
    runner = Runner(create_app(llm), 1, print)
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        server = threading.Thread(target=runner.run, args=[[listener]])
        server.start()
        try:
            with ProcessPoolExecutor(1, get_context("spawn")) as clients:
                return median(clients.map(rates.through_http, [listener.getsockname()[1]] * 5, [work] * 5))
        finally:
            runner.should_exit = True
            server.join()


def main() -> None:
    work = rates.Work(256, 512)
    with tempfile.TemporaryDirectory() as folder:
        with null_llm(Path(folder)) as llm:
            for settings in ("Python's", "the server's"):
                seconds = median(step_seconds(llm, work) for _ in range(7))
                print(f"{work}, with {settings} garbage collection: {1e3 * seconds:.2f} ms a step")
                _tune_interpreter()
        with null_llm(Path(folder), GPU_STEP_SECONDS) as llm:
            share = served_rate(llm, work) * GPU_STEP_SECONDS / work.streams
            print(f"Through HTTP, with steps of {1e3 * GPU_STEP_SECONDS:g} ms: {share:.2f} of their rate")


if __name__ == "__main__":
    main()
