"""The CPU as an IREE device, with a chosen number of threads, and host memory that it can use."""

import contextlib
import mmap
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import iree.runtime as rt
import numpy as np
import psutil
from numpy.typing import NDArray

from spurdog.core.bundle import MAX_WORKERS
from spurdog.core.errors import ConfigError
from spurdog.runtime.devices import cgroups
from spurdog.runtime.devices.base import Device, T
from spurdog.runtime.devices.discovery import CPU

# Long enough to bridge two dispatches. Any longer would keep the engine from a core after a step.
_SPIN_MICROSECONDS = 20
_STACK_BYTES = 1024 * 1024
_THREAD_BYTES_PER_SECOND = 12e9
_TASKS = Path("/proc/self/task")
# IREE reads a driver's settings from process-wide flags.
_FLAGS_LOCK = threading.Lock()


def available_memory() -> int:
    available = psutil.virtual_memory().available
    for limit in cgroups.memory_limits():
        available = min(available, limit - psutil.Process().memory_info().rss)
    return max(available, 0)


def anonymous_memory(size: int) -> mmap.mmap:
    try:
        private = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
        memory = mmap.mmap(-1, size, **private)
    except (OSError, OverflowError) as error:
        raise ConfigError(
            f"Can't reserve {size / 2**30:,.1f} GiB of memory ({error}). Use a smaller cache."
        ) from error
    if hasattr(mmap, "MADV_HUGEPAGE"):
        # Attention reads the pool in scattered pieces, each of which would miss in the TLB.
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def default_threads() -> int:
    """One for each physical core, within the process's affinity and its cgroup's quota."""
    limits = [MAX_WORKERS, psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    return max(1, min(*limits, *cgroups.cpu_limits()))


def avoid_preempting_workers() -> None:
    """Keeps this thread from preempting the IREE worker that wakes it at the end of a step.

    IREE spins until that worker has finished waking it, which would then take a whole time slice.
    """
    with contextlib.suppress(AttributeError, OSError):  # Only Linux has the policy.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def worker_flags(threads: int) -> list[str]:
    return [
        f"--task_topology_group_count={threads}",
        f"--task_worker_spin_us={_SPIN_MICROSECONDS}",
        f"--task_worker_stack_size={_STACK_BYTES}",
    ]


@contextlib.contextmanager
def _inheriting_affinity() -> Iterator[None]:
    """Keeps the threads that start within it on this thread's CPUs. IREE lets its workers out onto all."""
    if not _TASKS.is_dir() or len(os.sched_getaffinity(0)) == os.cpu_count():
        yield
        return
    before = set(_TASKS.iterdir())
    yield
    deadline = time.monotonic() + 1
    for task in set(_TASKS.iterdir()) - before:
        with contextlib.suppress(OSError):
            # A worker widens its own mask as it starts, so wait until it first sleeps.
            while "(sleeping)" not in (task / "status").read_text() and time.monotonic() < deadline:
                time.sleep(0.001)
            os.sched_setaffinity(int(task.name), os.sched_getaffinity(0))


@dataclass(frozen=True)
class HostBuffer:
    """Bytes seen by numpy and by the device. `array` keeps them mapped, so it must outlive `buffer`."""

    buffer: Any
    array: NDArray[np.uint8]

    @property
    def size(self) -> int:
        return len(self.array)

    def write(self, start: int, data: NDArray[np.uint8]) -> None:
        self.array[start : start + len(data)] = data

    def read(self, start: int, size: int) -> NDArray[np.uint8]:
        """A view, not a copy."""
        return self.array[start : start + size]

    def copy(self, source: int, target: int, size: int) -> None:
        self.write(target, self.read(source, size))


class Cpu(Device):
    name, description = CPU, "the CPU"
    max_buffer_bytes = sys.maxsize
    allocates_lazily = speculates_by_default = maps_weights = True

    def __init__(self, threads: int | None = None) -> None:
        if threads is not None and (type(threads) is not int or not 1 <= threads <= MAX_WORKERS):
            raise ConfigError(f"threads must be a whole number from 1 to {MAX_WORKERS}, not {threads!r}.")
        self.threads = threads or default_threads()
        self.relative_speed, self.bytes_per_second = self.threads, self.threads * _THREAD_BYTES_PER_SECOND
        with _FLAGS_LOCK:
            rt.flags.parse_flags(*worker_flags(self.threads))
            # The driver that `get_driver` caches would ignore a new count.
            with _inheriting_affinity():
                self._driver = rt._binding.create_hal_driver(self.name)
                self.hal = self._driver.create_default_device()

    @property
    def memory(self) -> int:
        return available_memory()

    def allocate(self, size: int) -> HostBuffer:
        """Zeroed memory that costs nothing until it is touched."""
        array = np.frombuffer(anonymous_memory(size), np.uint8)
        buffer = self.hal.allocator.import_host_allocation(
            array,
            rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE,
            rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING,
        )
        return HostBuffer(buffer, array)

    def submit(self, function: Callable[[], T]) -> Future[T]:
        """Any thread may drive the CPU, so it runs on this one, which saves two hand-overs a step."""
        future: Future[T] = Future()
        future.set_result(function())
        return future

    def release(self, resources: list[Any]) -> None:
        resources.clear()

    def close(self) -> None:
        """Ends the worker threads, once no executor holds the device."""
        self.hal = self._driver = None
