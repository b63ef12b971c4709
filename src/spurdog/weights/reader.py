"""Reads a spec's tensors for the packer, whatever the file format."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from spurdog.core.errors import ModelError
from spurdog.core.layouts import Layout
from spurdog.core.parameters import Tensor
from spurdog.core.spec import ModelSpec
from spurdog.weights.names import Place

Floats = NDArray[np.float32]


class Quantized(NamedTuple):
    """Rows of a matrix, in the terms of a layout."""

    codes: NDArray[np.uint8]
    factors: tuple[NDArray[Any], ...]
    """For each of the layout's, in its own type: a column for each run of inputs that shares one."""

    def take(self, rows: NDArray[np.intp]) -> "Quantized":
        return Quantized(self.codes[rows], tuple(factor[rows] for factor in self.factors))


class Stored(Protocol):
    """A tensor in a file. Its rows run along its last axis, and its other axes are merged."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def layout(self) -> Layout | None:
        """The one that `quantized` can fill without loss, if there is one."""

    @property
    def quantization(self) -> str | None:
        """The file format's name for it, if it is quantized."""

    def floats(self, rows: slice, transposed: bool = False) -> Floats:
        """With `transposed`, its last two axes are swapped first."""

    def quantized(self, rows: slice) -> Quantized: ...


class TensorReader(Protocol):
    """What the packer needs of a `WeightReader`."""

    def read(self, tensor: Tensor, rows: slice = ...) -> Floats: ...

    def read_bf16(self, tensor: Tensor, rows: slice) -> NDArray[Any] | None: ...

    def stored_layout(self, tensor: Tensor) -> Layout | None: ...

    def read_quantized(self, tensor: Tensor, rows: slice) -> Quantized: ...


class WeightReader(ABC):
    """Several threads read at once, each within one matrix of a stack.

    A head's dimensions come in the order that `Rope` describes, and a norm's weight includes any offset.
    """

    _places: Mapping[Tensor, Place]

    @property
    @abstractmethod
    def spec(self) -> ModelSpec: ...

    @abstractmethod
    def _stored(self, name: str) -> Stored:
        """Raises `ModelError` if the file lacks it."""

    @abstractmethod
    def _wrong_shape(self, name: str, expected: list[int]) -> ModelError: ...

    @abstractmethod
    def _not_finite(self, name: str) -> ModelError: ...

    def read(self, tensor: Tensor, rows: slice = slice(None)) -> Floats:
        """Raises `ModelError` if the values are not finite."""
        place = self._places[tensor]
        if place.source.transposed_heads:
            height, width = tensor.shape[0] // tensor.count, tensor.shape[1]
            head, first = divmod(rows.start, height)
            whole = self._floats(tensor, slice(head * width, (head + 1) * width))
            return np.ascontiguousarray(whole.T[first : first + rows.stop - rows.start])
        values = self._floats(tensor, slice(*rows.indices(tensor.shape[0])))
        return place.source.convert(values) if place.source.convert else values

    def read_bf16(self, tensor: Tensor, rows: slice) -> NDArray[Any] | None:
        """A matrix's rows, if they are stored as bf16 and need no change. It is much quicker than `read`."""
        return None

    def stored_layout(self, tensor: Tensor) -> Layout | None:
        """The layout that `read_quantized` can fill without loss, if there is one."""
        place = self._places[tensor]
        layouts = {self._stored(name).layout for name in place.names}
        is_moved = place.source.transposed_heads or self._is_transposed(tensor)
        return layouts.pop() if len(layouts) == 1 and not is_moved else None

    def quantization(self, tensor: Tensor) -> str | None:
        return self._stored(self._places[tensor].names[0]).quantization

    def read_quantized(self, tensor: Tensor, rows: slice) -> Quantized:
        name, wanted = self._rows(tensor, rows)
        found = (
            self._stored(name).quantized(slice(wanted.min(), wanted.max() + 1)).take(wanted - wanted.min())
        )
        if not all(np.isfinite(factor).all() for factor in found.factors):
            raise self._not_finite(name)
        return found

    def _rows(self, tensor: Tensor, rows: slice) -> tuple[str, NDArray[np.intp]]:
        return self._places[tensor].rows(range(rows.start, rows.stop))

    def _floats(self, tensor: Tensor, rows: slice) -> Floats:
        name, wanted = self._rows(tensor, rows)
        stored, first, last = self._stored(name), int(wanted.min()), int(wanted.max()) + 1
        with np.errstate(all="ignore"):
            if len(tensor.shape) == 1 or len(stored.shape) == 1:
                values = stored.floats(slice(0, math.prod(stored.shape[:-1]))).reshape(-1, *tensor.shape[1:])[
                    wanted
                ]
            else:
                values = stored.floats(slice(first, last), self._is_transposed(tensor))
                values = values if np.array_equal(wanted, range(first, last)) else values[wanted - first]
        if not np.isfinite(values).all():
            raise self._not_finite(name)
        return np.ascontiguousarray(values)

    def _is_transposed(self, tensor: Tensor) -> bool:
        place = self._places[tensor]
        if len(tensor.shape) == 1 or place.source.transposed is not None:
            return len(tensor.shape) > 1 and bool(place.source.transposed)
        return self._stored(place.names[0]).shape[-1:] != tensor.shape[-1:]

    def _check_shapes(self, tensors: Iterable[Tensor] | None = None) -> None:
        for tensor in self._places if tensors is None else tensors:
            place = self._places[tensor]
            expected, is_transposed = self._stored_shape(tensor), self._is_transposed(tensor)
            for name in place.names:
                shape = self._stored(name).shape
                merged = _merged((*shape[:-2], *shape[:-3:-1]) if is_transposed else shape)
                # Files fold small tensors in various ways, such as a row for each expert or group.
                is_vector = len(expected) == 1 and math.prod(shape) == expected[0]
                if not shape or not (is_vector or merged == expected):
                    raise self._wrong_shape(name, [*expected[:: -1 if is_transposed else 1]])

    def _stored_shape(self, tensor: Tensor) -> tuple[int, ...]:
        return self._places[tensor].shape


def _merged(shape: tuple[int, ...]) -> tuple[int, ...]:
    return math.prod(shape[:-1]), *shape[-1:]
