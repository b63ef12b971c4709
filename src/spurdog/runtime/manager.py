"""Owns the device and the threads that drive it."""

import asyncio
import atexit
import logging
import threading
import time
import weakref
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from numbers import Real
from types import MappingProxyType
from typing import Protocol, Self

from spurdog.core.errors import ClosedError, ConfigError
from spurdog.runtime.descriptors import require_descriptors
from spurdog.runtime.devices.base import Device
from spurdog.runtime.devices.cpu import Cpu, avoid_preempting_workers
from spurdog.runtime.devices.discovery import CPU, parse_device
from spurdog.runtime.devices.gpu import Gpu
from spurdog.runtime.time_slicing import TimeShare, TimeSlicer
from spurdog.runtime.worker import Fiber, Worker

_log = logging.getLogger(__name__)
_SHUTDOWN_SECONDS = 10.0
_EXIT_SECONDS = 1.0
_FOR_EVER = threading.TIMEOUT_MAX / 2


class _Closable(Protocol):
    @property
    def closed(self) -> bool: ...

    def close(self) -> None: ...


class IdleModels(Protocol):
    """Models that may be unloaded to make room for another."""

    def idle_bytes(self) -> int: ...

    def unload_idle(self, size: int) -> None: ...


def _chosen(device: str, device_ids: Sequence[int | str] | None) -> tuple[str, int | None]:
    driver, number = parse_device(device)
    if device_ids is None:
        return driver, number
    given = [str(each) for each in device_ids] if isinstance(device_ids, list | tuple) else []
    if driver == CPU and given != ["0"]:
        raise ConfigError(
            f"device_ids is {device_ids!r} but the CPU is one device. Pass [0] or leave it out."
        )
    if len(given) != 1 or not given[0].isdecimal():
        raise ConfigError(
            f"device_ids is {device_ids!r} but a model runs on one GPU. Pass one number, as in [0]."
        )
    if number not in (None, int(given[0])):
        raise ConfigError(f"device_ids is {device_ids!r} but the device is {device}. Leave one out.")
    return driver, int(given[0])


class SystemManager:
    """A device, its thread count, and workers. Any thread may call any method, in any order.

    No order can hang, because nothing waits for `start`: a worker runs once it is made, and the device is
    opened by whatever needs it first.

    Args:
        device: "cpu", "vulkan", "cuda", "hip" or "metal". "auto" is a GPU if there is one. The default is
            IREE's name for the CPU.
        device_ids: Which device of that kind to use, as a list of one number. The CPU is number 0.
        async_allocs: Whether a device may defer allocations. None does, which suits both values.
        threads: The CPU's threads. The default is one for each physical core that the process may use.
    """

    def __init__(
        self,
        device: str = "local-task",
        device_ids: Sequence[int | str] | None = None,
        async_allocs: bool = True,
        *,
        threads: int | None = None,
    ) -> None:
        self._driver, self._number = _chosen(device, device_ids)
        if self._driver != CPU and threads is not None:
            raise ConfigError(f"threads is for the CPU, but the device is {self._driver}. Leave it out.")
        if not isinstance(async_allocs, bool):
            raise ConfigError(f"async_allocs must be True or False, not {async_allocs!r}.")
        self._threads = threads
        self._lock = threading.RLock()
        self._device: Device | None = None
        self._workers: list[Worker] = []
        self._names: set[str] = set()
        self._models: Fiber | None = None
        self._slicer: TimeSlicer | None = None
        self._resources: weakref.WeakKeyDictionary[_Closable, int] = weakref.WeakKeyDictionary()
        """The open models, each with the most memory that it may use."""
        self._models_to_load = 1
        """How many models must share the free memory: the next to load, and those known to follow."""
        self._idle_models: IdleModels | None = None
        self._memory_limit: int | None = None
        """For all its models together."""
        self._closed = False
        self._ref_count = 1
        """Counts the manager and each live worker. The device is closed when it reaches zero."""
        atexit.register(self._at_exit)

    @property
    def ls(self) -> Self:
        """The manager itself. Shortfin keeps `create_worker` and `create_fiber` under this name."""
        return self

    @property
    def device(self) -> Device:
        with self._lock:
            self._check()
            if self._device is None:
                require_descriptors(3, "Opening a device")
                self._device = Cpu(self._threads) if self._driver == CPU else Gpu(self._driver, self._number)
            return self._device

    @property
    def threads(self) -> int:
        return self.device.threads

    def start(self) -> None:
        """Opens the device now, if nothing has yet. It is idempotent."""
        _ = self.device

    def create_worker(self, name: str) -> Worker:
        """Starts a thread. No two of a manager's workers may have the same name."""
        with self._lock:
            self._check()
            if name in self._names:
                raise ConfigError(f"This manager already has a worker named {name!r}. Choose another name.")
            worker = self._spawn(name)
            self._names.add(name)
            return worker

    def create_fiber(self, worker: Worker) -> Fiber:
        """Binds one of this manager's workers to its device."""
        with self._lock:
            device = self.device
            if worker not in self._workers:
                raise ConfigError(f"{worker!r} is not this manager's. Make one with its create_worker.")
            return Fiber(worker, MappingProxyType({"cpu0" if self._driver == CPU else "gpu0": device}))

    def shutdown(self, timeout: float | None = _SHUTDOWN_SECONDS) -> None:
        """Closes its models, ends its workers and frees the device. It is idempotent.

        It waits up to `timeout` seconds for the workers, with no limit if that is None, and not at all
        when called from one of them.
        """
        if timeout is not None and (not isinstance(timeout, Real) or timeout != timeout):
            raise ConfigError(f"timeout must be a number of seconds or None, not {timeout!r}.")
        self._close()
        if all(worker.thread is not threading.current_thread() for worker in self._workers):
            self._join(self._workers, float(_FOR_EVER if timeout is None else min(timeout, _FOR_EVER)))

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """For `FastAPI(lifespan=manager.lifespan)`."""
        self.start()
        try:
            yield
        finally:
            self._close()
            await asyncio.to_thread(self.shutdown)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _model_fiber(self) -> Fiber:
        """The one fiber that every model runs on, so that they take turns."""
        with self._lock:
            self.start()
            if self._models is None:
                self._models = self.create_fiber(self._spawn("spurdog-engine"))
                self._models.worker.call(avoid_preempting_workers)
            return self._models

    def _time_share(self) -> TimeShare:
        """A new model's share of that fiber's time."""
        with self._lock:
            self._slicer = self._slicer or TimeSlicer(self._model_fiber().worker)
            return TimeShare(self._slicer)

    def _reserved_memory(self) -> int:
        """The memory of its open models. Mapped weights and untouched pools still look free to the system."""
        with self._lock:
            return sum(size for resource, size in self._resources.items() if not resource.closed)

    def _memory_of(self, resource: _Closable) -> int:
        return self._resources[resource]

    def _available_memory(self) -> int:
        device = self.device
        return min((self._memory_limit or device.memory) - self._reserved_memory(), device.free_memory)

    def _spawn(self, name: str) -> Worker:
        require_descriptors(3, "Starting a worker")
        worker = Worker(name, self._leave)
        self._workers.append(worker)
        self._ref_count += 1
        return worker

    def _register(self, resource: _Closable, memory: int = 0) -> None:
        """Closes `resource` at shutdown, while the workers still run. Its `close` must not wait for them."""
        with self._lock:
            self._check()
            self._resources[resource] = memory

    def _check(self) -> None:
        if self._closed:
            raise ClosedError("This SystemManager has been shut down. Make a new one.")

    def _close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
        try:
            for resource in list(self._resources):
                resource.close()
        finally:
            for worker in self._workers:
                worker._stop()
            self._leave()

    def _leave(self) -> None:
        with self._lock:
            self._ref_count -= 1
            if not self._ref_count:
                if self._device:
                    self._device.close()
                atexit.unregister(self._at_exit)

    def _join(self, workers: list[Worker], timeout: float) -> None:
        deadline = time.monotonic() + timeout
        for worker in workers:
            worker.thread.join(max(0.0, deadline - time.monotonic()))
            if worker.thread.is_alive():
                _log.warning("The worker %r is still busy after %g s. Not waiting.", worker.name, timeout)

    def _at_exit(self) -> None:
        self._close()
        # A thread that returns from a step while the interpreter is finalizing aborts the process.
        if self._models:
            self._join([self._models.worker], _SHUTDOWN_SECONDS)
        self._join(self._workers, _EXIT_SECONDS)
