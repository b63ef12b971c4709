"""Everything about a model that its program depends on. A new field needs a default."""

import math
from dataclasses import dataclass, fields
from typing import Any

ACTIVATIONS = ("silu", "gelu_tanh", "gelu")


@dataclass(frozen=True)
class Rope:
    """With n frequencies, dimension i of a head turns with i + n, and those from 2n on are left alone."""

    frequencies: tuple[float, ...]
    """Radians a position, after any scaling."""
    gain: float = 1.0
    long_frequencies: tuple[float, ...] = ()
    """Used instead, at every position, if the context limit is more than `long_after`."""
    long_after: int = 0

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Rope":
        lists: dict[str, Any] = {
            name: tuple(map(float, stored[name])) for name in ("frequencies", "long_frequencies")
        }
        rope = cls(**stored | lists)
        _check_numbers(rope)
        return rope


@dataclass(frozen=True)
class Shape:
    vocab_size: int
    max_context: int
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    norm_eps: float
    attention_scale: float
    ropes: tuple[Rope, ...]
    layer_ropes: tuple[int, ...]
    """For each layer, an index into `ropes`, or -1 for none."""
    windows: tuple[int, ...]
    """For each layer, how many positions a query sees, counting its own, or 0 for all."""
    tied_embedding: bool = False
    embedding_scale: float = 1.0
    learned_positions: bool = False
    layer_norm: bool = False
    """Norms subtract the mean and add a bias. Otherwise they are RMS norms."""
    head_norms: bool = False
    """Each query and key head has an RMS norm before RoPE."""
    output_norms: bool = False
    """Attention's and the MLP's results have an RMS norm before they join the residual stream."""
    activation: str = "silu"
    gated: bool = True
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    attention_cap: float = 0.0
    """Unless it is 0, a score becomes cap * tanh(score / cap)."""
    logit_cap: float = 0.0
    encoder: bool = False
    """Every position sees all, each norm's result replaces the residual stream, and there is no head."""
    segments: int = 0
    """An encoder's token types. A token of type t is fed as its id plus t times `vocab_size`."""
    scorer: bool = False
    """An encoder also gives one score for a text, from a tanh layer over its first position."""

    @property
    def rotary_pairs(self) -> int:
        return len(self.ropes[0].frequencies) if self.ropes else 0

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Shape":
        """Raises KeyError, TypeError or ValueError on fields that no compiler wrote."""
        lists: dict[str, Any] = {name: tuple(map(int, stored[name])) for name in ("layer_ropes", "windows")}
        lists["ropes"] = tuple(map(Rope.from_json, stored["ropes"]))
        shape = cls(**stored | lists)
        _check_numbers(shape)
        lengths = {
            len(row) for rope in shape.ropes for row in (rope.frequencies, rope.long_frequencies) if row
        }
        if not (
            shape.heads % shape.kv_heads == 0
            and len(shape.layer_ropes) == len(shape.windows) == shape.layers
            and all(-1 <= rope < len(shape.ropes) for rope in shape.layer_ropes)
            and min(shape.windows) >= 0
            and lengths <= {shape.rotary_pairs}
            and 2 * shape.rotary_pairs <= shape.head_size
            and shape.activation in ACTIVATIONS
        ):
            raise ValueError("its fields disagree")
        return shape


def _check_numbers(record: Any) -> None:
    """Each has its declared type, and is positive unless it has its default."""
    for field in fields(record):
        value = getattr(record, field.name)
        if field.type in (int, float, bool) and not (
            type(value) is field.type
            and (value == field.default or field.type is bool or 0 < value < math.inf)
        ):
            raise ValueError(f"{field.name} is {value!r}")
