"""What the packer asks of a checkpoint, whatever its file format."""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from spurdog.core.shape import Shape

Floats = NDArray[np.float32]


class Stored(NamedTuple):
    """Rows that are already quantized: a weight is its value times the scale of its group of 32."""

    values: NDArray[np.int8]
    scales: NDArray[np.float16]


class Weights(Protocol):
    """Several threads read at once.

    A role is `embedding`, `positions`, `head` or `final_norm`, or, in a layer: `query`, `key`, `value`,
    `output`, `gate`, `up`, `down`, or `attention`, `mlp`, `query`, `key`, `attention_output` or
    `mlp_output` with `_norm` after it. A matrix is [outputs, inputs], a head's dimensions are in the
    order that `Rope` describes, and a norm's weight is the whole of what it multiplies by.
    """

    @property
    def shape(self) -> Shape: ...

    def read(
        self, role: str, size: tuple[int, ...], *, layer: int = 0, part: str = "weight", rows: slice = ...
    ) -> Floats:
        """Some rows of a role's "weight" or "bias", which must have `size` and be finite."""

    def stored_bits(self, role: str, layer: int = 0) -> int | None:
        """4 or 8, if the role's weight can be read with `read_stored`."""

    def read_stored(self, role: str, size: tuple[int, ...], *, layer: int, rows: slice) -> Stored: ...
