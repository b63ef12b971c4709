"""A program's parameters, and the checkpoint tensors that each is packed from."""

import math
from dataclasses import dataclass, replace
from itertools import accumulate, takewhile

import numpy as np
from numpy.typing import NDArray

GROUP = 32
"""Kernels work on groups of this many values, so every axis is padded to a multiple of it."""


def groups(size: int) -> int:
    return -(-size // GROUP)


@dataclass(frozen=True)
class Tensor:
    """One weight or bias of a checkpoint. A matrix is [outputs, inputs]."""

    role: str
    """What it is for, such as "query". Each family maps roles to its own names."""
    layer: int | None
    shape: tuple[int, ...]
    part: str = "weight"
    shard_axis: int | None = None
    """The axis along which tensor parallelism could split it."""
    count: int = 1
    """How many matrices it stacks, one for each expert or head. The first axis has the rows of them all."""

    @property
    def name(self) -> str:
        return qualified(self.role, self.layer)


def qualified(role: str, layer: int | None) -> str:
    return role if layer is None else f"{layer}.{role}"


@dataclass(frozen=True)
class Axis:
    """An axis of a tensor as kernels see it: `count` heads of `size` values, each padded with zeros."""

    size: int
    count: int = 1
    rotary_pairs: int = 0
    """RoPE's partners are moved to half a padded head apart."""
    multiple: int = GROUP
    interleaved: bool = False
    """Whether the checkpoint has those partners side by side."""

    @property
    def length(self) -> int:
        return self.count * self.size

    @property
    def padded(self) -> int:
        return self.count * (self.size + -self.size % self.multiple)

    @property
    def is_unchanged(self) -> bool:
        """Whether the values are neither padded nor reordered."""
        return self.padded == self.length and 2 * self.rotary_pairs in (0, self.size) and not self.interleaved

    def order(self) -> NDArray[np.intp]:
        """For each padded place, the index in the checkpoint that goes there, or -1."""
        pairs, padding = self.rotary_pairs, -self.size % self.multiple
        rest = np.pad(np.arange(2 * pairs, self.size), (0, padding), constant_values=-1)
        half = len(rest) // 2
        rotary = np.arange(2 * pairs)
        first, second = (rotary[::2], rotary[1::2]) if self.interleaved else (rotary[:pairs], rotary[pairs:])
        head = np.concatenate([first, rest[:half], second, rest[half:]])
        return np.where(head < 0, -1, head + self.size * np.arange(self.count)[:, None]).ravel()


@dataclass(frozen=True)
class JoinedAxis:
    """Axes that follow one another, each with its own padding."""

    parts: tuple[Axis, ...]

    @property
    def length(self) -> int:
        return sum(part.length for part in self.parts)

    @property
    def padded(self) -> int:
        return sum(part.padded for part in self.parts)

    def order(self) -> NDArray[np.intp]:
        starts = accumulate((part.length for part in self.parts), initial=0)
        orders = zip((part.order() for part in self.parts), starts, strict=False)
        return np.concatenate([np.where(order < 0, -1, order + start) for order, start in orders])


@dataclass(frozen=True)
class BucketAxis:
    """T5's relative positions: a place for each distance from -reach on, which takes its bucket's value."""

    length: int
    max_distance: int
    reach: int

    @property
    def padded(self) -> int:
        return 2 * self.reach

    def order(self) -> NDArray[np.intp]:
        offsets, half, exact = np.arange(-self.reach, self.reach), self.length // 2, self.length // 4
        # In f32, as transformers has it, since some distances fall on the edge of a bucket.
        logs = np.log(np.maximum(abs(offsets), exact).astype(np.float32) / np.float32(exact))
        far = exact + (logs / np.float32(math.log(self.max_distance / exact)) * (half - exact)).astype(
            np.intp
        )
        buckets = np.where(abs(offsets) < exact, abs(offsets), np.minimum(far, half - 1))
        return np.where(offsets > 0, buckets + half, buckets)


AnyAxis = Axis | JoinedAxis | BucketAxis


@dataclass(frozen=True)
class FloatParameter:
    """Tensors kept as f32, one after another. Each comes with the padding of its last axis."""

    name: str
    pieces: tuple[tuple[Tensor, AnyAxis], ...]
    transposed: bool = False
    """Whether each is transposed first."""

    @property
    def size(self) -> int:
        """In bytes."""
        return 4 * sum(math.prod(tensor.shape) // axis.length * axis.padded for tensor, axis in self.pieces)

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor, _ in self.pieces]

    @classmethod
    def along(cls, role: str, layer: int | None, axis: Axis) -> "FloatParameter":
        return cls(qualified(role, layer), ((Tensor(role, layer, (axis.length,)), axis),))

    @classmethod
    def of(
        cls, role: str, layer: int | None, shape: tuple[int, ...], part: str = "weight"
    ) -> "FloatParameter":
        name = qualified(role, layer) + (".bias" if part == "bias" else "")
        return cls(name, ((Tensor(role, layer, shape, part), Axis(shape[-1])),))


@dataclass(frozen=True)
class Matrix:
    """The weight of a linear layer, or of several fused ones that share an input."""

    role: str
    layer: int | None
    segments: tuple[tuple[str, Axis], ...]
    """The role and the outputs of each tensor in it. Each may have its own layout."""
    inputs: Axis
    biased: bool = False
    interleaved: bool = False
    """Whether the segments alternate, 32 outputs at a time, and don't follow one another."""
    shard_axis: int = 0
    count: int = 1
    """How many such matrices it stacks, one after another."""
    per_head: bool = False
    """Whether each of those has its own part of the input and of the output. Otherwise they are experts."""
    precise: bool = False
    """Whether it is never quantized. A router's error would change which experts run."""

    @property
    def name(self) -> str:
        return qualified(self.role, self.layer)

    @property
    def bias_name(self) -> str:
        """The parameter with an f32 for each padded output, if the matrix is `biased`."""
        return f"{self.name}.bias"

    @property
    def input_size(self) -> int:
        """A row's, once padded."""
        return self.inputs.padded * (self.count if self.per_head else 1)

    @property
    def output_size(self) -> int:
        return sum(outputs.padded for _, outputs in self.segments) * (self.count if self.per_head else 1)

    def start_of(self, role: str) -> int:
        """Where a segment starts in the output, unless they are interleaved."""
        before = takewhile(lambda segment: segment[0] != role, self.segments)
        return sum(outputs.padded for _, outputs in before)

    def unfused(self) -> list["Matrix"]:
        """A matrix for each segment, named for its tensor."""
        return [replace(self, role=each[0], segments=(each,), interleaved=False) for each in self.segments]

    @property
    def bounds(self) -> FloatParameter:
        """Of a clipped linear layer: the least and the most of its input, and then of its output."""
        return FloatParameter.of(f"{self.role}_bounds", self.layer, (4,))

    @property
    def weights(self) -> list[Tensor]:
        count, inputs = self.count, self.inputs.length
        return [
            Tensor(role, self.layer, (count * outputs.length, inputs), "weight", self.shard_axis, count)
            for role, outputs in self.segments
        ]

    @property
    def tensors(self) -> list[Tensor]:
        return self.weights + self.biases

    @property
    def biases(self) -> list[Tensor]:
        segments = self.segments if self.biased else ()
        return [
            Tensor(role, self.layer, (self.count * outputs.length,), "bias", count=self.count)
            for role, outputs in segments
        ]


Parameter = FloatParameter | Matrix
