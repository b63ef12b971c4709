"""Where the weights lie in a bundle. Changing any of it needs a new layout name.

A matrix is cut into panels of 32 outputs, and a panel into blocks of 32 inputs. A block is 1,024
bytes as [8 steps][32 outputs][4 inputs], each a value from -127 to 127 plus 128, then an f16 scale
for each output. That is the order in which every CPU's dot-product instructions read it.

The 32 weights under a scale are stored after a Hadamard transform, and the kernels transform the
activations to match. Products are unchanged, but an outlier is spread over its group and no longer
sets the scale alone, which more than halves the error.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from spurdog.core.bundle import Shape
from spurdog.core.errors import ConfigError

INT8 = "int8-hadamard32-v1"
GROUP = 32
BLOCK_VALUES = GROUP * GROUP
BLOCK_BYTES = BLOCK_VALUES + 2 * GROUP
HALF_NORM = 183
"""No half of a group (inputs 0 and 1, or 2 and 3, of every step) has a longer Euclidean norm.

By Cauchy-Schwarz that lets a CPU without 32-bit dot products sum a whole half in 16 bits.
"""


def layout_for(weights: str | None) -> str:
    if weights not in (None, "int8"):
        raise ConfigError(f"The weight format {weights!r} is not supported. Use 'int8'.")
    return INT8


def groups(size: int) -> int:
    return -(-size // GROUP)


def head_groups(shape: Shape) -> int:
    """Each rotary half of a head is padded to a multiple of 16, so a head is whole groups."""
    return groups(shape.head_size)


@dataclass(frozen=True)
class Matrix:
    panels: int
    depth: int
    """In groups."""
    biased: bool = False

    @property
    def size(self) -> int:
        return self.panels * self.depth * BLOCK_BYTES


def matrices(shape: Shape) -> dict[str, Matrix]:
    """`qkv` is the query heads, the key heads, then the value heads. `gate_up` alternates their panels."""
    width, hidden, head = groups(shape.width), groups(shape.hidden), head_groups(shape)
    return {
        "embedding": Matrix(groups(shape.vocab_size), width),
        "qkv": Matrix((shape.heads + 2 * shape.kv_heads) * head, width, shape.attention_bias),
        "output": Matrix(width, shape.heads * head, shape.attention_bias),
        "gate_up": Matrix(2 * hidden, width, shape.mlp_bias),
        "down": Matrix(width, hidden, shape.mlp_bias),
        "head": Matrix(groups(shape.vocab_size), width),
    }


def parameters(shape: Shape) -> Iterator[tuple[str, int]]:
    """Every parameter's name and size in bytes, in the order of use. Gains and biases are f32."""
    sizes, gain = matrices(shape), groups(shape.width) * GROUP * 4
    yield "embedding", sizes["embedding"].size
    for layer in range(shape.layers):
        yield f"{layer}.attention_norm", gain
        yield f"{layer}.mlp_norm", gain
        for name in ("qkv", "output", "gate_up", "down"):
            yield f"{layer}.{name}", sizes[name].size
            if sizes[name].biased:
                yield f"{layer}.{name}.bias", sizes[name].panels * GROUP * 4
    yield "final_norm", gain
    if not shape.tied_embedding:
        yield "head", sizes["head"].size
