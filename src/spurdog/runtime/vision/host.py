"""The host's part of a vision tower: position embeddings, and merging patches. It has no matmul."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from spurdog.core.bundle import Bundle
from spurdog.core.images import Crop, Floats
from spurdog.core.parameters import Axis, FloatParameter, qualified
from spurdog.core.spec import Norm, Projector
from spurdog.weights import archive


class HostOps:
    def __init__(self, bundle: Bundle, head: Projector) -> None:
        self._bundle, self._spec, self._head = bundle, bundle.model.spec, head

    def embed(self, crop: Crop, pixels: Floats, coordinates: NDArray[np.int32]) -> tuple[Floats, Floats]:
        """The start of the residual stream, and the patch embedding's input."""
        if not self._head.norms_pixels:
            return self._positions(crop, coordinates), pixels
        zeros = np.zeros((len(pixels), self._spec.hidden_size), np.float32)
        return zeros, self._normalize(pixels, self._spec.final_norm, "pixel_norm")

    def merge(self, crop: Crop, patches: Floats, coordinates: NDArray[np.int32], part: int) -> Floats:
        """The projector's input for one part of the embeddings, from whole blocks of a layer's results."""
        head, size = self._head, self._spec.hidden_size
        x = patches[:, :size]
        if head.norms_pixels:
            x = self._normalize(x, self._spec.final_norm, "patch_norm") + self._positions(crop, coordinates)
        if part == 0 and head.norms_patches:
            x = self._normalize(x, self._spec.final_norm, "final_norm")
        x = x.reshape(-1, head.merge**2, size)
        x = (x.mean(1) if head.pooling == "mean" else x.reshape(len(x), -1)) * np.float32(head.scale)
        if head.standardizes:
            x = (x - self._floats["std_bias"]) * self._floats["std_scale"]
        norm = self._spec.final_norm if part else head.norm
        return self._normalize(x, norm, qualified("merged_norm", part)) if norm else x

    def _positions(self, crop: Crop, coordinates: NDArray[np.int32]) -> Floats:
        table, side, (y, x) = self._floats["positions"], self._head.position_side, coordinates.T
        if self._head.position_table == "axes":
            return np.asarray(table[x] + table[side + y])
        if crop.height == crop.width == side:
            return np.asarray(table[y * side + x])
        total = np.zeros((len(y), table.shape[1]), np.float32)
        for row, row_weight in _neighbours(y, crop.height, side):
            for column, column_weight in _neighbours(x, crop.width, side):
                total += table[row * side + column] * (row_weight * column_weight)[:, None]
        return total

    def _normalize(self, x: Floats, norm: Norm, name: str) -> Floats:
        x = x - x.mean(1, keepdims=True) if norm.kind == "layer" else x
        x = x / np.sqrt(np.square(x).mean(1, keepdims=True) + np.float32(norm.eps)) * self._floats[name]
        return np.asarray(x + self._floats[f"{name}.bias"] if norm.has_bias else x)

    @cached_property
    def _floats(self) -> dict[str, Floats]:
        sizes, found = self._bundle.model.parameter_sizes, {}
        offsets = archive.header(sizes)[1]
        for each in self._head.host_parameters(self._spec.hidden_size, self._spec.final_norm):
            assert isinstance(each, FloatParameter)
            values = self._bundle.read_weights(offsets[each.name], each.size).view(np.float32)
            width = each.tensors[0].shape[-1]
            found[each.name] = values.reshape(-1, Axis(width).padded)[:, :width]
        return found


def _neighbours(index: NDArray[np.int32], count: int, side: int) -> list[tuple[NDArray[np.intp], Floats]]:
    """For bilinear interpolation with the corners aligned."""
    exact = index.astype(np.float32) * np.float32(side - 1) / np.float32(max(count - 1, 1))
    lower = exact.astype(np.intp)
    beyond = exact - np.floor(exact)
    return [(lower, 1 - beyond), (np.minimum(lower + 1, side - 1), beyond)]
