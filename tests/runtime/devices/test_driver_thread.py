"""A GPU's driver is called only from the thread that has its context. None of this needs a GPU."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from fake_cuda import build_driver

from spurdog import ClosedError, PagedCache, SystemManager
from spurdog.runtime.devices import gpu
from spurdog.runtime.devices.discovery import GPU_DRIVERS

SERVE = """
import sys, threading, spurdog

def use_cache(fiber):
    cache = spurdog.PagedCache(fiber, pages=2, page_shape=(4,))
    cache.write(cache.take()[0], 1)
    print(cache.read(0).shape)

with spurdog.SystemManager("cuda") as manager:
    with spurdog.LLM(sys.argv[1], manager=manager, target="portable") as llm:
        print(len(llm.generate("Hello", max_tokens=3, num_beams=2).token_ids))
    fiber = manager.create_fiber(manager.create_worker("cache"))
    fiber.worker.call(use_cache, fiber).result()
    left_open = spurdog.PagedCache(fiber, pages=2, page_shape=(4,))
llm = spurdog.LLM(sys.argv[1], device="cuda", target="portable")
print(len(llm.generate("Hello", max_tokens=3, ignore_eos=True).token_ids))
"""
WRONG_THREAD = """
import concurrent.futures, iree.runtime as rt
hal = rt.get_device("cuda")
arguments = rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT, 64
concurrent.futures.ThreadPoolExecutor().submit(hal.allocator.allocate_buffer, *arguments).result()
"""


@pytest.fixture(scope="module")
def on_fake_cuda(tmp_path_factory):
    folder = build_driver(tmp_path_factory.mktemp("cuda"))

    def run(code, *arguments):
        env = os.environ | {"LD_LIBRARY_PATH": str(folder)}
        return subprocess.run(
            [sys.executable, "-c", code, *arguments], env=env, capture_output=True, text=True
        )

    return run


def test_the_stand_in_refuses_a_thread_with_no_context(on_fake_cuda):
    assert "CUDA_ERROR_INVALID_CONTEXT" in on_fake_cuda(WRONG_THREAD).stderr


def test_a_model_and_a_cache_work_through_irees_cuda_driver(on_fake_cuda, tiny_model):
    done = on_fake_cuda(SERVE, tiny_model)
    assert (done.returncode, done.stdout.split()) == (0, ["3", "(4,)", "3"]), done.stderr
    assert "no context" not in done.stderr


class Recorder:
    """Stands in for any of IREE's objects, and notes which threads call it or free it."""

    def __init__(self, threads):
        self._threads = threads

    def __getattr__(self, name):
        return Recorder(self._threads)

    def __call__(self, *arguments):
        self._threads.add(threading.current_thread())
        return Recorder(self._threads)

    def __del__(self):
        self._threads.add(threading.current_thread())

    def query_available_devices(self):
        return [{"device_id": 0, "name": "Fake GPU"}]

    def dump_device_info(self, device):
        return ""

    def asarray(self, shape, dtype):
        return np.zeros(shape, dtype)


@pytest.mark.parametrize("driver", GPU_DRIVERS)
def test_one_thread_opens_uses_and_frees_everything(driver, monkeypatch):
    threads = set()
    constants = {name: getattr(gpu.rt, name) for name in ("MemoryType", "BufferUsage")}
    monkeypatch.setattr(gpu, "open_driver", lambda name: Recorder(threads)())
    monkeypatch.setattr(gpu, "rt", SimpleNamespace(HalCommandBuffer=lambda hal: hal(), **constants))

    def use(fiber):
        cache = PagedCache(fiber, pages=2, page_shape=(4,))
        [page] = cache.take()
        cache.write(page, 1)
        cache.read(page)
        return cache

    with SystemManager(driver) as manager, ThreadPoolExecutor(2) as pool:
        fiber = manager.create_fiber(manager.create_worker("cache"))
        closed, forgotten, left_open = pool.map(use, [fiber] * 3)
        closed.close()
        del forgotten
    [thread] = threads
    assert thread.name == f"spurdog-{driver}" and not thread.is_alive()
    with pytest.raises(ClosedError):
        left_open.read(0)
