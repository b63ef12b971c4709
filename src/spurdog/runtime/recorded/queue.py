"""Records a program's command buffers, keeps them, and runs them in order."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import iree.runtime as rt
import numpy as np

from spurdog.core.step import PageCopy

_MAX_RECORDINGS = 128


class HostBuffer:
    """Words in the host's memory that the device can reach. It is constructed on the driver's thread."""

    def __init__(self, hal: Any, words: int) -> None:
        # Without HOST_CACHED the memory is write-combined, which the host reads very slowly.
        memory = rt.MemoryType.HOST_LOCAL | rt.MemoryType.HOST_CACHED | rt.MemoryType.DEVICE_VISIBLE
        self.buffer = hal.allocator.allocate_buffer(
            memory, rt.BufferUsage.TRANSFER | rt.BufferUsage.MAPPING, 4 * words
        )
        self.words = self.buffer.map().asarray([words], np.dtype(np.int32))


class CommandQueue:
    """Only the driver's thread may use it. Nothing but `wait` waits for the device."""

    def __init__(self, hal: Any, vmfb: bytes) -> None:
        instance = rt.VmInstance()
        self._hal, self._module = hal, rt.VmModule.copy_buffer(instance, vmfb)
        self._context = rt.VmContext(instance, [rt.create_hal_module(instance, hal), self._module])
        self._done, self._submitted = hal.create_semaphore(0), 0
        self._recordings: OrderedDict[tuple[object, ...], Any] = OrderedDict()

    def run(self, function: str, buffers: Sequence[Any], version: object, counts: Sequence[int]) -> int:
        """Gives a number to wait for. `version` must change whenever the buffers do."""
        key = function, version, *counts
        if key not in self._recordings:
            arguments, results = rt.VmVariantList(len(buffers) + len(counts)), rt.VmVariantList(1)
            for buffer in buffers:
                arguments.push_ref(buffer)
            for count in counts:
                arguments.push_int(count)
            self._context.invoke(self._module.lookup_function(function), arguments, results)
            self._recordings[key] = results.get_as_object(0, rt.HalCommandBuffer)
            if len(self._recordings) > _MAX_RECORDINGS:
                self._recordings.popitem(last=False)
        self._recordings.move_to_end(key)
        return self._execute(self._recordings[key])

    def forget(self) -> None:
        """Drops the recordings, which keep their buffers alive."""
        self.wait()
        self._recordings.clear()

    def copy_pages(self, copies: Sequence[PageCopy], pools: Sequence[Any], sizes: Sequence[int]) -> None:
        for group, source, target in copies:
            commands, size = rt.HalCommandBuffer(self._hal), sizes[group]
            commands.copy(pools[group], pools[group], source * size, target * size, size)
            commands.end()
            self._execute(commands)

    def wait(self, number: int | None = None) -> None:
        """By default, for all that has been submitted."""
        self._done.wait(self._submitted if number is None else number)

    def _execute(self, commands: Any) -> int:
        after = [(self._done, self._submitted)] if self._submitted else []
        self._hal.queue_execute(commands, after, [(self._done, self._submitted + 1)])
        self._submitted += 1
        return self._submitted
