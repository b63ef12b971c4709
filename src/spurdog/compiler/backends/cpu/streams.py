"""With few rows, memory sets a matmul's pace, and some cores read it faster from several places at once."""

from spurdog.compiler.backends.cpu.panel import ROW_BLOCK, Panels
from spurdog.compiler.mlir.kernel import Kernel
from spurdog.compiler.mlir.values import Value

_ALL_WORKERS_STREAMS = 32
"""These saturate the memory, so many workers are better served by smaller work items."""


class Streams:
    """Shares a matrix's strips among `items` work items. Each strip of an item is a stream.

    Every worker starts with an equal range of strips. Its streams are spread over that, and each goes on
    from where it was in the item before.
    """

    def __init__(self, k: Kernel, strips: int, rows: Value, streams: int) -> None:
        """The sums of all an item's streams have to fit where those of one block of rows would."""
        most = (k.lift(_ALL_WORKERS_STREAMS) // k.size("workers")).min(streams)
        is_used = (rows * streams < ROW_BLOCK + 1) & (most > 1)
        self._strips, self._ranges = strips, k.size("workers").min(strips).where(is_used, 1)
        self._stride = k.lift(strips).ceil_div(self._ranges * most.where(is_used, 1))
        self.items = self._stride * self._ranges

    def panels(self, item: Value, size: int, expert: Value | None = None) -> Panels:
        """The first panel of each of the item's strips, which have `size` panels."""
        start, end = ((item // self._stride + n) * self._strips // self._ranges for n in (0, 1))
        first = start + item % self._stride
        return Panels(first * size, self._stride * size, (end - first).ceil_div(self._stride), expert)
