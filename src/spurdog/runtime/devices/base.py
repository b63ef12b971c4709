"""What the rest of spurdog knows about a device, so that no caller asks which kind it has."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from spurdog.core.errors import ConfigError

T = TypeVar("T")


class Buffer(Protocol):
    """Bytes that a device can use. Any thread may call its methods, which return when the work is done."""

    @property
    def buffer(self) -> Any:
        """The `iree.runtime.HalBuffer`."""

    @property
    def size(self) -> int: ...

    def write(self, start: int, data: NDArray[np.uint8]) -> None: ...

    def read(self, start: int, size: int) -> NDArray[np.uint8]:
        """The result is valid until the buffer is next used."""

    def copy(self, source: int, target: int, size: int) -> None: ...


class Device(ABC):
    name: str
    """IREE's name for the driver."""
    description: str
    """What messages call it."""
    hal: Any
    """The `iree.runtime.HalDevice`, or None once it is closed."""
    threads: int = 0
    number: int | None = None
    """Which of its driver's GPUs it is."""
    architecture: str | None = None
    """Under CUDA and HIP."""
    max_buffer_bytes: int
    allocates_lazily: bool
    """Whether a buffer costs memory only as it is written."""
    maps_weights: bool = False
    """Whether it reads the weights from their files as it runs, in place of keeping a copy."""
    speculates_by_default: bool
    step_timeout: float = 120.0
    relative_speed: float
    """With `bytes_per_second`, the estimate that sizes steps until some have been timed."""
    bytes_per_second: float

    @property
    @abstractmethod
    def memory(self) -> int:
        """The bytes that a model may take."""

    @property
    def free_memory(self) -> int:
        """What is left of that beside other processes and the models that are open, if that is known."""
        return self.memory

    @abstractmethod
    def allocate(self, size: int) -> Buffer:
        """Zeroed memory."""

    @abstractmethod
    def submit(self, function: Callable[[], T]) -> Future[T]:
        """Runs a function on a thread that may call the device's driver."""

    @abstractmethod
    def release(self, resources: list[Any]) -> None:
        """Empties the list on such a thread. It takes no lock, so a finalizer may call it."""

    @abstractmethod
    def close(self) -> None: ...

    def check_size(self, what: str, size: int, way_out: str) -> None:
        if size > self.max_buffer_bytes:
            raise ConfigError(
                f"{what} takes {size / 2**20:,.0f} MiB, but {self.description} allows "
                f"{self.max_buffer_bytes / 2**20:,.0f} MiB in one {self.name} buffer. {way_out}"
            )
