"""Host memory for updated weights. Touching new pages can take longer than packing into them."""

import mmap
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from spurdog.core.errors import ModelError
from spurdog.runtime.devices.cpu import anonymous_memory, available_memory, default_threads


class ArchiveMemory:
    """It keeps a replaced archive's pages for the next, but lets the system take them if it needs them."""

    def __init__(self) -> None:
        self._spare: NDArray[np.uint8] | None = None

    def allocate(self, size: int) -> NDArray[np.uint8]:
        """Each byte is zero, or what an archive of that size had there."""
        spare, self._spare = self._spare, None
        if spare is not None and len(spare) == size:
            return spare
        if size > (free := available_memory()):
            raise ModelError(
                f"The new weights take {size / 1e6:,.0f} MB beside the old, but only {free / 1e6:,.0f} MB of "
                "memory is available. Free some."
            )
        array, threads = np.ndarray([size], np.uint8, anonymous_memory(size)), default_threads()
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(lambda part: part.fill(0), np.array_split(array[:: mmap.PAGESIZE], 16 * threads)))
        return array

    def recycle(self, archive: NDArray[np.uint8]) -> None:
        """Nothing may read it any more."""
        assert isinstance(archive.base, mmap.mmap)
        with suppress(AttributeError, OSError):  # Without this advice, the pages are freed.
            archive.base.madvise(mmap.MADV_FREE)
            self._spare = archive

    def clear(self) -> None:
        self._spare = None
