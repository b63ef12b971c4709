"""A GPU, and buffers in its memory."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import iree.runtime as rt
import numpy as np
from numpy.typing import NDArray

from spurdog.core.errors import ConfigError
from spurdog.runtime.device import available_memory
from spurdog.runtime.discovery import choose_gpu, open_driver

_log = logging.getLogger(__name__)
_USABLE_SHARE = 0.9  # The rest is for the driver, a step's workspace and the display.


class Gpu:
    threads = 0

    def __init__(self, name: str, number: int | None = None) -> None:
        self.name, self._driver = name, open_driver(name)
        self.info = choose_gpu(name, self._driver, number)
        if self.info.software:
            _log.warning("%s only imitates a GPU, and is far slower than the device 'cpu'.", self.info.name)
        try:
            self.hal = self._driver.create_device(self.info.device_id)
        except (RuntimeError, ValueError) as error:
            raise ConfigError(
                f"Can't open {self.info.name} ({_cause(error)}). Update its driver, or use the device 'cpu'."
            ) from error

    @property
    def power(self) -> int:
        """How many times a program's nominal speed it has."""
        return 0 if self.info.software else 1

    @property
    def memory(self) -> int:
        """What a model may take. The drivers don't say how much of it is in use."""
        if self.info.memory is None:  # Apple's GPUs share the host's.
            return available_memory()
        return int(self.info.memory * _USABLE_SHARE)

    def check_size(self, what: str, size: int, way_out: str) -> None:
        if size > self.info.largest_buffer:
            raise ConfigError(
                f"{what} takes {size / 2**20:,.0f} MiB, but {self.info.name} allows "
                f"{self.info.largest_buffer / 2**20:,.0f} MiB in one {self.name} buffer. {way_out}"
            )

    def allocate(self, size: int) -> "GpuBuffer":
        """Zeroed memory, all taken at once."""
        self.check_size("A buffer", size, "Use a smaller cache or model.")
        try:
            return GpuBuffer(self.hal, size)
        except (RuntimeError, ValueError, MemoryError) as error:
            raise ConfigError(
                f"Can't take {size / 2**20:,.0f} MiB on {self.info.name} ({_cause(error)}). "
                "Use a smaller cache, or stop what else is using the GPU."
            ) from error

    def close(self) -> None:
        self.hal = self._driver = None


class GpuBuffer:
    """Bytes that stay on the device. Each method returns when the device has finished."""

    def __init__(self, hal: Any, size: int) -> None:
        self._hal, self.size = hal, size
        self._staging: tuple[Any, NDArray[np.uint8]] | None = None
        whole_words = size + -size % 4
        self.buffer = hal.allocator.allocate_buffer(
            rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT, whole_words
        )
        with self._commands() as commands:
            commands.fill(self.buffer, bytes(4), 0, whole_words)

    def write(self, start: int, data: NDArray[np.uint8]) -> None:
        staging, array = self._stage(len(data))
        array[:] = data
        with self._commands() as commands:
            commands.copy(staging, self.buffer, 0, start, len(data))

    def read(self, start: int, size: int) -> NDArray[np.uint8]:
        """The result is valid until the next `read` or `write`."""
        staging, array = self._stage(size)
        if size:
            with self._commands() as commands:
                commands.copy(self.buffer, staging, start, 0, size)
        return array

    def copy(self, source: int, target: int, size: int) -> None:
        with self._commands() as commands:
            commands.copy(self.buffer, self.buffer, source, target, size)

    def _stage(self, size: int) -> tuple[Any, NDArray[np.uint8]]:
        """Host memory that the device can reach. It is kept, since pinning memory is slow."""
        if self._staging is None or len(self._staging[1]) < size:
            room = 1 << max(size - 1, 4095).bit_length()
            buffer = self._hal.allocator.allocate_buffer(
                rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE,
                rt.BufferUsage.TRANSFER | rt.BufferUsage.MAPPING,
                room,
            )
            self._staging = buffer, buffer.map().asarray([room], np.dtype(np.uint8))
        return self._staging[0], self._staging[1][:size]

    @contextmanager
    def _commands(self) -> Iterator[Any]:
        commands, done = rt.HalCommandBuffer(self._hal), self._hal.create_semaphore(0)
        yield commands
        commands.end()
        self._hal.queue_execute(commands, [], [(done, 1)])
        done.wait(1)


def _cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200]
