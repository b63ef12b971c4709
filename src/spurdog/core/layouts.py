"""Kernel layouts: how a weight lies in a bundle. A layout's name keeps its meaning for good.

File formats repack into these, and backends implement only these. A tensor is cut into panels of 32
outputs, and a panel into blocks of 32 inputs. Within a block the order is the one in which every CPU's
dot-product instructions read it:

- 8 bits: [8 steps][32 outputs][4 inputs].
- 4 bits: the same, with an even step in the low half of a byte and the next in the high.
- 5 and 6 bits: the low 4 bits like that. Then the high bits, with those of 8 or 4 steps in each byte.
- 16 bits: [16 steps][32 outputs][2 inputs] of bf16.

A weight is scale * (value - zero point) + minimum. The scale and the minimum are each a product of factors,
which are stored as [32 outputs]. Those for 16 or 32 inputs follow their block's values. Those for more come
before the run of blocks that they cover, which is a superblock.

In a rotated layout, the 32 weights under a scale are stored after a Hadamard transform, and the kernels
transform the activations to match. Dot products are unchanged, but an outlier is spread over its group and
no longer sets the scale alone. At 8 bits, the measured KL divergence is about 40% below Q8_0's.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from types import MappingProxyType
from typing import Literal

from spurdog.core.errors import ConfigError
from spurdog.core.parameters import GROUP, Matrix
from spurdog.core.spec import ModelSpec

HALF_NORM = 183
"""No half of a rotated 8-bit group (inputs 0 and 1, or 2 and 3, of every step) has a longer norm.

By Cauchy-Schwarz that lets a CPU without 32-bit dot products sum a whole half in 16 bits.
"""


@dataclass(frozen=True)
class ActivationEncoding:
    """How a matmul wants each group of its input, which the kernel before it writes."""

    quantized: bool
    """Whether int8 with a scale is precise enough. A backend may keep more."""
    rotated: bool


PLAIN, ROTATED, FLOAT = (
    ActivationEncoding(*flags) for flags in ((True, False), (True, True), (False, False))
)
FactorType = Literal["f16", "bf16", "f32", "i8", "u8", "e8m0"]
_FACTOR_BYTES = {"f16": 2, "bf16": 2, "f32": 4, "i8": 1, "u8": 1, "e8m0": 1}


@dataclass(frozen=True)
class Factor:
    term: Literal["scale", "minimum", "zero_point"]
    type: FactorType
    """An e8m0 of n is 2 ** (n - 128), half of MX's, because e2m1's table is doubled to make it integers."""
    inputs: int = GROUP
    """How many of an output's weights share one."""

    @property
    def bytes(self) -> int:
        return _FACTOR_BYTES[self.type]

    @property
    def words(self) -> int:
        """For each block, or for each superblock."""
        return GROUP * self.bytes // 4 * max(1, GROUP // self.inputs)


@dataclass(frozen=True)
class Layout:
    name: str
    bits: int
    activations: ActivationEncoding
    factors: tuple[Factor, ...] = ()
    table: tuple[int, ...] = ()
    """The value of each 4-bit code. Without one, a code is an integer, or with float activations a float."""

    @property
    def rotated(self) -> bool:
        return self.activations.rotated

    @property
    def is_float(self) -> bool:
        """Whether its values are bf16 or e4m3."""
        return not self.activations.quantized

    @property
    def is_symmetric(self) -> bool:
        return all(factor.term == "scale" for factor in self.factors)

    @property
    def offset(self) -> int:
        """What is taken from an integer code to give its value."""
        return 1 << self.bits - 1 if self.is_symmetric else 0

    @property
    def parts(self) -> int:
        """How many scales an output has in a block."""
        return max([1, *(GROUP // factor.inputs for factor in self.factors)])

    @property
    def value_words(self) -> int:
        """A block's 32-bit words before its factors."""
        return GROUP * self.bits

    @property
    def block_words(self) -> int:
        return self.value_words + sum(factor.words for factor in self.factors if factor.inputs <= GROUP)

    @property
    def superblock_blocks(self) -> int:
        return max([1, *(factor.inputs // GROUP for factor in self.factors)])

    @property
    def header_words(self) -> int:
        """A superblock's words before its first block."""
        return sum(factor.words for factor in self.factors if factor.inputs > GROUP)

    def panel_words(self, depth: int) -> int:
        """For `depth` blocks, which must be whole superblocks."""
        return depth * self.block_words + depth // self.superblock_blocks * self.header_words

    def start_of(self, factor: Factor) -> int:
        """In words, from the start of its block or superblock."""
        is_outer, earlier = factor.inputs > GROUP, self.factors[: self.factors.index(factor)]
        before = sum(each.words for each in earlier if (each.inputs > GROUP) == is_outer)
        return before if is_outer else self.value_words + before


_SCALE = (Factor("scale", "f16"),)
_MINIMUM = (*_SCALE, Factor("minimum", "f16"))
_OUTER_SCALE = Factor("scale", "f16", 256)
_TWO_LEVEL = (Factor("scale", "i8"), Factor("minimum", "i8"), _OUTER_SCALE, Factor("minimum", "f16", 256))
_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_E2M1 = tuple(sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12))

INT4, INT5, INT8 = (Layout(f"int{bits}-g32", bits, PLAIN, _SCALE) for bits in (4, 5, 8))
INT4_ROTATED, INT8_ROTATED = (Layout(f"int{bits}-g32-hadamard", bits, ROTATED, _SCALE) for bits in (4, 8))
UINT4, UINT5 = (Layout(f"uint{bits}-g32", bits, PLAIN, _MINIMUM) for bits in (4, 5))
UINT4_TWO_LEVEL, UINT5_TWO_LEVEL = (
    Layout(f"uint{bits}-g32-g256", bits, PLAIN, _TWO_LEVEL) for bits in (4, 5)
)
INT6_TWO_LEVEL = Layout("int6-g16-g256", 6, PLAIN, (Factor("scale", "i8", 16), _OUTER_SCALE))
NONLINEAR4 = Layout("nl4-g32", 4, PLAIN, _SCALE, _NONLINEAR)
NONLINEAR4_TWO_LEVEL = Layout("nl4-g32-g256", 4, PLAIN, (Factor("scale", "i8"), _OUTER_SCALE), _NONLINEAR)
MXFP4 = Layout("mxfp4", 4, PLAIN, (Factor("scale", "e8m0"),), _E2M1)
BF16 = Layout("bf16", 16, FLOAT)

# Levels for normal values, as rotated weights nearly are. Sixteen of the largest keep to `HALF_NORM`. They
# lie on three straight lines, which a GPU works out faster than it looks up, for 3% more squared error.
_NORMAL = (-40, -33, -26, -19, -15, -11, -7, -3, 1, 5, 9, 13, 17, 21, 27, 33)


def rotated_layout(bits: int, two_level: bool) -> Layout:
    """Of 4, 5 or 6 bits. Two levels of scales take less room, but need whole superblocks."""
    name = f"{'nl' if bits == 4 else 'int'}{bits}-g32{'-g256' * two_level}-hadamard"
    factors = (Factor("scale", "i8"), _OUTER_SCALE) if two_level else _SCALE
    return Layout(name, bits, ROTATED, factors, _NORMAL if bits == 4 else ())


GROUP_SIZES = (128, 64, 32)
"""Of `grouped_integers` and `grouped_fp8`. A larger group repeats its scale."""
_SCALE_TYPES: tuple[FactorType, ...] = ("f16", "bf16", "f32")


def grouped_integers(bits: int, inputs: int, scale: FactorType, zero_point: bool) -> Layout:
    """4 or 8 bits, with a scale and perhaps a zero point for each group, as AWQ and GPTQ have."""
    factors = Factor("scale", scale, inputs), Factor("zero_point", "u8", inputs)
    name = f"int{bits}-g{inputs}" + f"-{scale}" * (scale != "f16") + "-zp" * zero_point
    return Layout(name, bits, PLAIN, factors[: 1 + zero_point])


def grouped_fp8(inputs: int) -> Layout:
    return Layout(f"e4m3-g{inputs}", 8, FLOAT, (Factor("scale", "f32", inputs),))


LAYOUTS = MappingProxyType(
    {
        layout.name: layout
        for layout in (
            *(
                INT5,
                INT4_ROTATED,
                INT8_ROTATED,
                UINT4,
                UINT5,
                UINT4_TWO_LEVEL,
                UINT5_TWO_LEVEL,
                INT6_TWO_LEVEL,
            ),
            *(NONLINEAR4, NONLINEAR4_TWO_LEVEL, MXFP4, BF16),
            *(grouped_integers(*each) for each in product((4, 8), GROUP_SIZES, _SCALE_TYPES, (False, True))),
            *map(grouped_fp8, GROUP_SIZES),
            *(rotated_layout(bits, True) for bits in (4, 5, 6)),
            *(rotated_layout(bits, False) for bits in (5, 6)),
        )
    }
)


WEIGHT_FORMATS = ("int4", "int8", "bf16")
"""Those that can be asked for."""


def check_weight_format(name: str) -> None:
    if name not in WEIGHT_FORMATS:
        raise ConfigError(f"The weight format {name!r} is not supported. Use 'int4', 'int8' or 'bf16'.")


def _int4_layout(spec: ModelSpec, matrix: Matrix, role: str) -> Layout:
    """Wider where an error costs the most. In all it takes less than llama.cpp's Q4_K_M would."""
    two_level = matrix.inputs.padded % _OUTER_SCALE.inputs == 0
    if matrix == spec.head_matrix:
        return rotated_layout(6, True) if two_level else INT8_ROTATED
    if role == "value":
        return rotated_layout(6, two_level)
    is_outer = not 1 / 8 < ((matrix.layer or 0) + 0.5) / len(spec.layers) < 7 / 8
    is_wider = (is_outer or spec.hidden_size % _OUTER_SCALE.inputs > 0) and role in (
        "down",
        "shared_down",
        "expert_down",
    )
    return rotated_layout((4 if two_level else 5) + is_wider, two_level)


@dataclass(frozen=True)
class PackedMatrix:
    """A matrix as a kernel sees it. It has no name, so that layers with equal ones share a kernel."""

    segments: tuple[tuple[int, Layout], ...]
    """Each one's panels and layout."""
    depth: int
    """The blocks in a panel."""
    biased: bool
    interleaved: bool
    count: int = 1
    per_head: bool = False

    @property
    def panels(self) -> int:
        """Of one matrix in its stack."""
        return sum(panels for panels, _ in self.segments)

    @property
    def activations(self) -> ActivationEncoding:
        return self.segments[0][1].activations

    @property
    def words(self) -> int:
        """Of one matrix in its stack."""
        return sum(panels * layout.panel_words(self.depth) for panels, layout in self.segments)


@dataclass(frozen=True)
class PackedModel:
    """A spec, with a layout for each of its matrices' tensors."""

    spec: ModelSpec
    layouts: Mapping[str, Layout]
    """By the tensor's name, such as "3.query"."""

    def __post_init__(self) -> None:
        for matrix in self.spec.matrices:
            packed = self.packed(matrix)
            if len({layout.activations for _, layout in packed.segments}) > 1:
                raise ValueError(f"the tensors of {matrix.name} need their input in different encodings")
            if any(packed.depth % layout.superblock_blocks for _, layout in packed.segments):
                raise ValueError(f"the rows of {matrix.name} are not whole superblocks")

    @classmethod
    def preset(cls, spec: ModelSpec, weight_format: str) -> "PackedModel":
        check_weight_format(weight_format)

        def layout(matrix: Matrix, role: str) -> Layout:
            if matrix.precise or weight_format == "bf16":
                return BF16
            return INT8_ROTATED if weight_format == "int8" else _int4_layout(spec, matrix, role)

        return cls(spec, {t.name: layout(matrix, t.role) for matrix in spec.matrices for t in matrix.weights})

    @classmethod
    def default(cls, spec: ModelSpec) -> "PackedModel":
        """For unquantized weights. Embeddings are compared with other libraries', so encoders keep bf16."""
        return cls.preset(spec, "bf16" if spec.is_encoder else "int8")

    @property
    def weight_format(self) -> str:
        """By its narrowest layout, as `--weights` names it. A file's own may also be int5, int6 or fp8."""
        narrowest = min(self.layouts.values(), key=lambda layout: (layout.bits, not layout.is_float))
        if narrowest.rotated and narrowest.bits < 8:  # Even if no rows are whole superblocks, so none has 4.
            return "int4"
        return "bf16" if narrowest == BF16 else f"{'fp' if narrowest.is_float else 'int'}{narrowest.bits}"

    @property
    def mtp(self) -> "PackedModel | None":
        """Its parameters are among this model's."""
        if not (spec := self.spec.mtp):
            return None
        names = (tensor.name for matrix in spec.matrices for tensor in matrix.weights)
        return PackedModel(spec, {name: self.layouts[name] for name in names})

    @cached_property
    def without_mtp(self) -> "PackedModel":
        return PackedModel(replace(self.spec, has_mtp=False), self.layouts) if self.spec.has_mtp else self

    def input_encoding(self, matrix: Matrix) -> ActivationEncoding:
        """A clipped matrix encodes its input itself, once it has clamped it."""
        return FLOAT if self.spec.is_clipped(matrix) else self.packed(matrix).activations

    def packed(self, matrix: Matrix) -> PackedMatrix:
        segments = tuple(
            (outputs.padded // GROUP, self.layouts[tensor.name])
            for (_, outputs), tensor in zip(matrix.segments, matrix.weights, strict=True)
        )
        depth = matrix.inputs.padded // GROUP
        return PackedMatrix(segments, depth, matrix.biased, matrix.interleaved, matrix.count, matrix.per_head)

    @cached_property
    def parameter_sizes(self) -> dict[str, int]:
        """In bytes, by name, in the order of the archive."""
        sizes = {}
        for parameter in self.spec.parameters:
            if not isinstance(parameter, Matrix):
                sizes[parameter.name] = parameter.size
                continue
            packed = self.packed(parameter)
            sizes[parameter.name] = 4 * packed.count * packed.words
            if packed.biased:
                sizes[parameter.bias_name] = 4 * packed.count * packed.panels * GROUP
        return sizes
