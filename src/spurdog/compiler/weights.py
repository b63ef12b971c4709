"""What the packer asks of a checkpoint, whatever its file format."""

from collections.abc import Mapping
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

    A role is `embedding`, `positions`, `segments`, `head`, `pooler`, `classifier` or `final_norm`,
    or, in a layer: `query`, `key`, `value`,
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


def place_in_stack(tensors: Mapping[str, str], role: str, shape: Shape, height: int) -> tuple[int, int]:
    """A role's first row in its tensor, and the tensor's rows. Roles that share a name are stacked."""
    stack = [other for other, name in tensors.items() if name == tensors[role]]
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    heights = [{"query": queries, "key": keys, "value": keys}.get(other, height) for other in stack]
    return sum(heights[: stack.index(role)]), sum(heights)
