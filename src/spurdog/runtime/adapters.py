"""The buffer that holds a model's LoRA adapters."""

import threading
import weakref
from queue import SimpleQueue

import numpy as np
from numpy.typing import NDArray

from spurdog.core.errors import ClosedError, ConfigError
from spurdog.core.lora import ALIGNMENT, ENTRY_WORDS, MAX_POOL_WORDS, Adapter
from spurdog.core.spec import ModelSpec
from spurdog.runtime.devices.base import Device

_COPIED_BYTES = 1 << 25


class AdapterPool:
    """Any thread may add one while steps run, since an adapter's place is never one that a step reads."""

    def __init__(self, spec: ModelSpec, device: Device) -> None:
        base = ENTRY_WORDS * len(spec.lora_matrices) // ALIGNMENT * ALIGNMENT + ALIGNMENT
        self.buffer = device.allocate(4 * base)
        """It is replaced when it is outgrown. Adapters keep their places."""
        self._device, self._lock = device, threading.Lock()
        self._used, self._is_closed = {0: base}, False
        self._freed: SimpleQueue[int] = SimpleQueue()

    def add(self, key: str, words: NDArray[np.int32]) -> Adapter:
        with self._lock:
            if self._is_closed:
                raise ClosedError("This model has been closed. Make a new LLM to load an adapter.")
            while not self._freed.empty():
                del self._used[self._freed.get()]
            start = 0
            for first, size in sorted(self._used.items()):
                if first - start >= len(words):
                    break
                start = first + size
            self._grow(4 * (start + len(words)))
            self.buffer.write(4 * start, words.view(np.uint8))
            self._used[start] = len(words)
        adapter = Adapter(key, start)
        weakref.finalize(adapter, self._freed.put, start)
        return adapter

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._device.release([self.__dict__.pop("buffer", None)])

    def _grow(self, size: int) -> None:
        old, most = self.buffer, min(4 * MAX_POOL_WORDS, self._device.max_buffer_bytes)
        if size <= old.size:
            return
        if size > most:
            raise ConfigError(
                f"With this adapter, the model's would take {size / 2**20:,.0f} MiB, and the limit is "
                f"{most / 2**20:,.0f} MiB. Unload one first."
            )
        new = self._device.allocate(
            min(most, max(size, 2 * old.size if self._device.allocates_lazily else 0))
        )
        for at in range(0, old.size, _COPIED_BYTES):
            new.write(at, old.read(at, min(_COPIED_BYTES, old.size - at)))
        self.buffer = new
