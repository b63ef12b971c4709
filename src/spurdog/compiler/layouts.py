"""Where the weights lie in a bundle. Changing any of it needs a new layout name.

A matrix is cut into panels of 32 outputs, and a panel into blocks of 32 inputs. Within a block the
order is the one in which every CPU's dot-product instructions read it:

- 8 bits: [8 steps][32 outputs][4 inputs], each value plus 128, then an f16 scale for each output.
- 4 bits: the same with each value plus 8, an even step in the low half of a byte and the next in the high.
- 16 bits: [16 steps][32 outputs][2 inputs] of bf16.

In a rotated layout, the 32 weights under a scale are stored after a Hadamard transform, and the kernels
transform the activations to match. Products are unchanged, but an outlier is spread over its group and
no longer sets the scale alone, which more than halves the error.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from spurdog.core.errors import ConfigError
from spurdog.core.shape import Shape

GROUP = 32
HALF_NORM = 183
"""No half of a rotated 8-bit group (inputs 0 and 1, or 2 and 3, of every step) has a longer norm.

By Cauchy-Schwarz that lets a CPU without 32-bit dot products sum a whole half in 16 bits.
"""
MATRICES = ("embedding", "qkv", "output", "gate_up", "down", "head")


@dataclass(frozen=True)
class Layout:
    name: str
    rotated: bool
    bits: tuple[int, ...]
    """For each of `MATRICES`."""

    @property
    def format(self) -> str:
        """As `--weights` names it."""
        return {4: "int4", 8: "int8", 16: "bf16"}[min(self.bits)]


INT8 = Layout("int8-hadamard32-v1", True, (8,) * 6)
# The two ends cost the most accuracy for their size.
INT4 = Layout("int4-hadamard32-v1", True, (8, 4, 4, 4, 4, 8))
BF16 = Layout("bf16-v1", False, (16,) * 6)
_NAMED = (INT4, INT8, BF16)


def plain(bits: tuple[int, ...]) -> Layout:
    """For weights that are already in groups of 32 with an f16 scale, which it keeps exactly."""
    return Layout(f"plain32-v1:{''.join(map(str, bits))}", False, bits)


def layout_named(name: str) -> Layout | None:
    if match := re.fullmatch("plain32-v1:([48]{6})", name):
        return plain(tuple(map(int, match[1])))
    return next((layout for layout in _NAMED if layout.name == name), None)


def layout_for(weights: str) -> Layout:
    for layout in _NAMED:
        if layout.format == weights:
            return layout
    raise ConfigError(f"The weight format {weights!r} is not supported. Use 'int4', 'int8' or 'bf16'.")


def groups(size: int) -> int:
    return -(-size // GROUP)


def head_groups(shape: Shape) -> int:
    return groups(shape.head_size)


def head_order(shape: Shape, rotary: bool) -> list[int]:
    """The dimension in each place of a padded head, or -1. Rotary partners are half a padded head apart."""
    size, pairs = head_groups(shape) * GROUP, shape.rotary_pairs * rotary
    rest = [*range(2 * pairs, shape.head_size), *[-1] * (size - shape.head_size)]
    return [*range(pairs), *rest[: len(rest) // 2], *range(pairs, 2 * pairs), *rest[len(rest) // 2 :]]


@dataclass(frozen=True)
class Matrix:
    panels: int
    depth: int
    """In groups."""
    bits: int
    biased: bool = False

    @property
    def value_words(self) -> int:
        """A block's 32-bit words before its scales."""
        return GROUP * self.bits

    @property
    def block_words(self) -> int:
        return self.value_words + (0 if self.bits == 16 else GROUP // 2)

    @property
    def size(self) -> int:
        return self.panels * self.depth * self.block_words * 4


def matrices(shape: Shape, layout: Layout) -> dict[str, Matrix]:
    """`qkv` is the query heads, the key heads, then the value heads. A gated `gate_up` alternates panels."""
    width, hidden, head = groups(shape.width), groups(shape.hidden), head_groups(shape)
    bits = dict(zip(MATRICES, layout.bits, strict=True))
    sizes = {
        "embedding": (groups(shape.vocab_size), width, False),
        "qkv": ((shape.heads + 2 * shape.kv_heads) * head, width, shape.qkv_bias),
        "output": (width, shape.heads * head, shape.output_bias),
        "gate_up": ((1 + shape.gated) * hidden, width, shape.mlp_bias),
        "down": (width, hidden, shape.mlp_bias),
        "head": (groups(shape.vocab_size), width, False),
    }
    found = {name: Matrix(panels, depth, bits[name], bias) for name, (panels, depth, bias) in sizes.items()}
    return found | ({"head": found["embedding"]} if shape.tied_embedding else {})


def parameters(shape: Shape, layout: Layout) -> Iterator[tuple[str, int]]:
    """Every parameter's name and size in bytes. All but the matrices are f32, padded like their rows."""
    sizes, row = matrices(shape, layout), groups(shape.width) * GROUP * 4

    def norm(name: str) -> list[tuple[str, int]]:
        return [(name, row), (f"{name}.bias", row)][: 1 + shape.layer_norm]

    yield "embedding", sizes["embedding"].size
    if shape.learned_positions:
        yield "positions", shape.max_context * row
    if shape.segments:
        yield "segments", shape.segments * row
    for layer in range(shape.layers):
        yield from norm(f"{layer}.attention_norm") + norm(f"{layer}.mlp_norm")
        if shape.output_norms:
            yield from ((f"{layer}.{name}_output_norm", row) for name in ("attention", "mlp"))
        if shape.head_norms:
            yield f"{layer}.head_norms", 2 * head_groups(shape) * GROUP * 4  # The queries', then the keys'.
        for name in ("qkv", "output", "gate_up", "down"):
            yield f"{layer}.{name}", sizes[name].size
            if sizes[name].biased:
                yield f"{layer}.{name}.bias", sizes[name].panels * GROUP * 4
    yield from norm("final_norm")
    if shape.scorer:
        yield "scorer", (shape.width + 3) * row  # The tanh layer's rows and biases, then the score's.
    if not shape.tied_embedding:
        yield "head", sizes["head"].size
