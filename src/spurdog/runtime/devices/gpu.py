"""A GPU, and buffers in its memory."""

import logging
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import iree.runtime as rt
import numpy as np
from numpy.typing import NDArray

from spurdog.core.errors import ConfigError
from spurdog.runtime.devices import vendors
from spurdog.runtime.devices.base import Device, T
from spurdog.runtime.devices.cpu import available_memory
from spurdog.runtime.devices.discovery import choose_gpu, open_driver
from spurdog.runtime.devices.driver_thread import DriverThread

_log = logging.getLogger(__name__)
_USABLE_SHARE = 0.9  # The rest is for the driver, a step's workspace and the display.


class Gpu(Device):
    """Every call to its driver is made on one thread of its own."""

    allocates_lazily = False
    speculates_by_default = False  # What draft tokens cost on a GPU has not been measured.
    relative_speed, bytes_per_second = 1.0, 3e11

    def __init__(self, name: str, number: int | None = None) -> None:
        self.name, self._thread = name, DriverThread(f"spurdog-{name}")
        self.hal = self._driver = None
        self._buffers: weakref.WeakSet[GpuBuffer] = weakref.WeakSet()
        try:
            self.submit(lambda: self._open(number)).result()
        except BaseException:
            self.close()
            raise

    def _open(self, number: int | None) -> None:
        driver = self._driver = open_driver(self.name)
        info = self._info = choose_gpu(self.name, driver, number)
        self.description, self.number, self.architecture = info.name, info.number, info.architecture
        self.max_buffer_bytes = info.largest_buffer
        if info.software:
            _log.warning("%s only imitates a GPU, and is far slower than the device 'cpu'.", info.name)
            self.step_timeout, self.relative_speed, self.bytes_per_second = 1200.0, 1e-3, 1e9
        try:
            self.hal = driver.create_device(info.device_id)
        except (RuntimeError, ValueError) as error:
            raise ConfigError(
                f"Can't open {info.name} ({_cause(error)}). Update its driver, or use the device 'cpu'."
            ) from error

    @property
    def memory(self) -> int:
        if self._info.memory is None:  # Apple's GPUs share the host's.
            return available_memory()
        return int(self._info.memory * _USABLE_SHARE)

    @property
    def free_memory(self) -> int:
        free = self.submit(lambda: vendors.free_memory(self.name)).result()
        return self.memory if free is None else min(self.memory, int(free * _USABLE_SHARE))

    def allocate(self, size: int) -> "GpuBuffer":
        self.check_size("A buffer", size, "Use a smaller cache or model.")

        def allocate() -> GpuBuffer:
            try:
                buffer = GpuBuffer(self, size)
            except (RuntimeError, ValueError, MemoryError) as error:
                raise ConfigError(
                    f"Can't take {size / 2**20:,.0f} MiB on {self.description} ({_cause(error)}). "
                    "Use a smaller cache, or stop what else is using the GPU."
                ) from error
            self._buffers.add(buffer)
            return buffer

        return self.submit(allocate).result()

    def submit(self, function: Callable[[], T]) -> Future[T]:
        return self._thread.submit(function)

    def release(self, resources: list[Any]) -> None:
        self._thread.release(resources)

    def close(self) -> None:
        """Frees the buffers that are still open too, while there is a thread that can."""
        for buffer in list(self._buffers):
            buffer.close()
        # The list is emptied from its end, and the driver must outlive the device.
        resources = [self._driver, self.hal]
        self.hal = self._driver = None
        self.release(resources)
        self._thread.close()


class GpuBuffer:
    """Bytes that stay on the device. It is constructed on the driver's thread."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        self._gpu, self.size = gpu, size
        whole_words = size + -size % 4
        # The device's buffer, then a staging buffer and its mapping once there is one.
        self._resources: list[Any] = [
            gpu.hal.allocator.allocate_buffer(rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT, whole_words)
        ]
        self.close = weakref.finalize(self, gpu.release, self._resources)
        self.close.atexit = False
        self._execute(lambda commands: commands.fill(self.buffer, bytes(4), 0, whole_words))

    @property
    def buffer(self) -> Any:
        return self._resources[0]

    def write(self, start: int, data: NDArray[np.uint8]) -> None:
        def write() -> None:
            staging, array = self._stage(len(data))
            array[:] = data
            self._execute(lambda commands: commands.copy(staging, self.buffer, 0, start, len(data)))

        self._gpu.submit(write).result()

    def read(self, start: int, size: int) -> NDArray[np.uint8]:
        def read() -> NDArray[np.uint8]:
            staging, array = self._stage(size)
            if size:
                self._execute(lambda commands: commands.copy(self.buffer, staging, start, 0, size))
            # A copy, since a view would keep the staging buffer alive until some other thread freed it.
            return array.copy()

        return self._gpu.submit(read).result()

    def copy(self, source: int, target: int, size: int) -> None:
        def record(commands: Any) -> None:
            commands.copy(self.buffer, self.buffer, source, target, size)

        self._gpu.submit(lambda: self._execute(record)).result()

    def _stage(self, size: int) -> tuple[Any, NDArray[np.uint8]]:
        """Host memory that the device can reach. It is kept, since pinning memory is slow."""
        if len(self._resources) == 1 or len(self._resources[2]) < size:
            room = 1 << max(size - 1, 4095).bit_length()
            buffer = self._gpu.hal.allocator.allocate_buffer(
                rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE,
                rt.BufferUsage.TRANSFER | rt.BufferUsage.MAPPING,
                room,
            )
            self._resources[1:] = buffer, buffer.map().asarray([room], np.dtype(np.uint8))
        return self._resources[1], self._resources[2][:size]

    def _execute(self, record: Callable[[Any], object]) -> None:
        hal = self._gpu.hal
        commands, done = rt.HalCommandBuffer(hal), hal.create_semaphore(0)
        record(commands)
        commands.end()
        hal.queue_execute(commands, [], [(done, 1)])
        done.wait(1)


def _cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200]
