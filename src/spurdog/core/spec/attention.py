"""Attention, and latent attention (MLA)."""

from dataclasses import dataclass
from typing import Literal

from spurdog.core.parameters import (
    GROUP,
    Axis,
    BucketAxis,
    FloatParameter,
    Matrix,
    Parameter,
    Tensor,
    qualified,
)
from spurdog.core.spec.checks import check_positive
from spurdog.core.spec.norm import Norm


@dataclass(frozen=True)
class Rope:
    """With n frequencies, dimension i of a head rotates with i + n, and those from 2n on are left alone."""

    frequencies: tuple[float, ...]
    """Radians per position, after any scaling."""
    attention_factor: float = 1.0
    """Multiplies the cosines and sines."""
    long_frequencies: tuple[float, ...] = ()
    """LongRoPE's. They are used instead, at every position, if the context limit is over `long_after`."""
    long_after: int = 0
    axes: tuple[int, ...] = ()
    """With multimodal RoPE: which of a row's three positions each frequency takes."""

    def __post_init__(self) -> None:
        check_positive(self, "attention_factor")
        if len(self.long_frequencies) not in (0, len(self.frequencies)):
            raise ValueError("RoPE's two lists of frequencies differ in length")
        if len(self.axes) not in (0, len(self.frequencies)) or not set(self.axes) <= {0, 1, 2}:
            raise ValueError("RoPE's axes don't suit its frequencies")

    def disabled(self) -> "Rope":
        """For a layer with no position embedding (NoPE). It can then share its neighbours' kernels."""
        return Rope((0.0,) * len(self.frequencies))


@dataclass(frozen=True)
class QkNorm:
    """An RMSNorm of the queries and another of the keys, before RoPE."""

    eps: float
    per_head: bool = True
    """Otherwise each is over all the heads together, with a weight for every dimension of every head."""

    def __post_init__(self) -> None:
        check_positive(self, "eps")


@dataclass(frozen=True)
class QueryScale:
    """Multiplies a query by 1 + beta * ln(1 + position // interval), as in Llama 4."""

    beta: float
    interval: int

    def __post_init__(self) -> None:
        check_positive(self, "beta", "interval")


@dataclass(frozen=True)
class RelativeBias:
    """A learned bias on each score, by T5's buckets of the distance. All layers share its weights."""

    num_buckets: int
    max_distance: int
    """From here on, distances share the last bucket."""
    max_context: int

    def __post_init__(self) -> None:
        check_positive(self, "max_context")
        if not 4 <= self.num_buckets < 4 * self.max_distance:
            raise ValueError(f"{self.num_buckets} buckets don't suit a distance of {self.max_distance}")

    @property
    def axis(self) -> BucketAxis:
        """Place n is for a key that is n - reach after its query. Kernels read a little past the context."""
        return BucketAxis(self.num_buckets, self.max_distance, self.max_context + 8 * GROUP)

    def parameter(self, num_heads: int) -> FloatParameter:
        tensor = Tensor("relative_bias", None, (self.num_buckets, num_heads))
        return FloatParameter("relative_bias", ((tensor, self.axis),), transposed=True)


@dataclass(frozen=True)
class Attention:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    """Multiplies each query-key dot product."""
    rope: Rope | None = None
    sliding_window: int | None = None
    """How many positions a query sees, counting its own. If it isn't causal, it sees as far ahead."""
    causal: bool = True
    qk_norm: QkNorm | None = None
    query_scale: QueryScale | None = None
    softcap: float | None = None
    """A score becomes softcap * tanh(score / softcap)."""
    qkv_bias: bool = False
    output_bias: bool = False
    sinks: bool = False
    """Whether each head has a learned score that takes a share of the softmax and has no value."""
    output_gate: Literal["element", "head"] | None = None
    """The result is multiplied by the sigmoid of a projection, which has a value for each of these."""
    value_norm: float | None = None
    """The epsilon of an RMSNorm on each value head. It has no weight."""
    keys_as_values: bool = False
    """Whether the values come from the keys' weights, before their norm and RoPE."""
    kv_source: int | None = None
    """An earlier layer whose keys and values it uses, in place of having its own."""
    relative_bias: RelativeBias | None = None
    latent_dim: int | None = None
    """Set in what `LatentAttention` runs. A key is also its value, and the result has only this many
    dimensions: those at the end of each half of the head."""
    image_blocks: bool = False
    """Whether an image's tokens all see each other, as far back as the window allows."""
    kind: Literal["attention"] = "attention"

    def __post_init__(self) -> None:
        check_positive(self, "num_heads", "num_kv_heads", "head_dim", "scale", "sliding_window", "softcap")
        check_positive(self, "value_norm")
        if self.kv_source is not None and self.qk_norm and not self.qk_norm.per_head:
            raise ValueError("a layer that shares its keys has a norm over all its heads")
        if self.num_heads % self.num_kv_heads:
            raise ValueError(f"{self.num_kv_heads} key-value heads can't serve {self.num_heads} heads evenly")
        if 2 * self.rotary_pairs > self.head_dim:
            raise ValueError("RoPE rotates more dimensions than a head has")

    @property
    def rotary_pairs(self) -> int:
        return len(self.rope.frequencies) if self.rope else 0

    @property
    def padded_head_dim(self) -> int:
        return Axis(self.head_dim).padded

    @property
    def num_keys(self) -> int:
        """The key heads that it writes to the cache."""
        return self.num_kv_heads if self.kv_source is None else 0

    @property
    def num_values(self) -> int:
        return 0 if self.latent_dim else self.num_keys

    def matrices(self, layer: int, hidden_size: int) -> tuple[Matrix, Matrix]:
        """The fused QKV projection, with any gate after it, and the output projection."""
        queries, keys = self._rotary_axes(self.num_heads, self.num_kv_heads)
        hidden, heads = Axis(hidden_size), Axis(self.head_dim, self.num_heads)
        segments = [("query", queries)]
        if self.num_keys:
            value = "key" if self.keys_as_values else "value"
            segments += ("key", keys), (value, Axis(self.head_dim, self.num_kv_heads))
        if self.output_gate:
            each_head = Axis(self.num_heads, multiple=self.padded_head_dim)
            segments.append(("output_gate", heads if self.output_gate == "element" else each_head))
        return (
            Matrix("qkv", layer, tuple(segments), hidden, self.qkv_bias),
            Matrix("output", layer, (("output", hidden),), heads, self.output_bias, shard_axis=1),
        )

    def qk_norm_weights(self, layer: int) -> FloatParameter | None:
        """The queries' weights, then the keys'."""
        if not self.qk_norm:
            return None
        counts = (1, 1) if self.qk_norm.per_head else (self.num_heads, self.num_kv_heads)
        axes = zip(("query_norm", "key_norm"), self._rotary_axes(*counts), strict=True)
        pieces = tuple((Tensor(role, layer, (axis.length,)), axis) for role, axis in axes)
        return FloatParameter(qualified("head_norms", layer), pieces if self.num_keys else pieces[:1])

    def parameters(self, layer: int, hidden_size: int) -> list[Parameter]:
        norms = self.qk_norm_weights(layer)
        sinks = FloatParameter.of("sinks", layer, (self.num_heads,)) if self.sinks else None
        bias = self.relative_bias.parameter(self.num_heads) if self.relative_bias else None
        return [*filter(None, (norms, sinks, bias)), *self.matrices(layer, hidden_size)]

    def _rotary_axes(self, *counts: int) -> list[Axis]:
        return [Axis(self.head_dim, count, self.rotary_pairs) for count in counts]


@dataclass(frozen=True)
class LatentAttention:
    """Multi-head latent attention. The cache holds one latent vector and one rotary key for each token.

    It runs in the absorbed form: each query is projected into the latent space, and its result back out.
    """

    num_heads: int
    query_rank: int | None
    kv_rank: int
    nope_dim: int
    value_dim: int
    rope: Rope
    scale: float
    norm: Norm
    """Of each latent vector."""
    interleaved_rope: bool = True
    query_scale: QueryScale | None = None
    kind: Literal["latent_attention"] = "latent_attention"

    def __post_init__(self) -> None:
        check_positive(self, "num_heads", "query_rank", "kv_rank", "nope_dim", "value_dim", "scale")
        if not self.rope.frequencies or self.norm != Norm(self.norm.eps):
            raise ValueError("latent attention needs RoPE and a plain RMSNorm")

    @property
    def latent_axis(self) -> Axis:
        return Axis(self.kv_rank, multiple=2 * GROUP)

    def rope_axis(self, count: int = 1) -> Axis:
        """Each half is whole groups."""
        pairs = len(self.rope.frequencies)
        return Axis(2 * pairs, count, pairs, 2 * GROUP, self.interleaved_rope)

    @property
    def absorbed(self) -> Attention:
        """Each half of its head is half of the rotary part, and then half of the latent part."""
        latent_dim = self.latent_axis.padded
        head_dim = self.rope_axis().padded + latent_dim
        return Attention(
            self.num_heads,
            1,
            head_dim,
            self.scale,
            self.rope,
            query_scale=self.query_scale,
            latent_dim=latent_dim,
        )

    def matrices(self, layer: int, hidden_size: int) -> tuple[Matrix, ...]:
        """To the latents; to the queries, if they have one; each head's key and value projections; output."""
        heads, hidden = self.num_heads, Axis(hidden_size)
        queries = ("query", Axis(self.nope_dim, heads)), ("query_rope", self.rope_axis(heads))
        keys = ("kv_latent", self.latent_axis), ("key_rope", self.rope_axis())
        first = [Matrix("latent", layer, (*queries, *keys), hidden)]
        if self.query_rank:
            rank = Axis(self.query_rank)
            first = [
                Matrix("latent", layer, (("query_latent", rank), *keys), hidden),
                Matrix("query_up", layer, queries, rank),
            ]

        def for_each_head(role: str, outputs: Axis, inputs: Axis) -> Matrix:
            return Matrix(role, layer, ((role, outputs),), inputs, count=heads, per_head=True)

        return (
            *first,
            for_each_head("key_up", self.latent_axis, Axis(self.nope_dim)),
            for_each_head("value_up", Axis(self.value_dim), self.latent_axis),
            Matrix("output", layer, (("output", hidden),), Axis(self.value_dim, heads), shard_axis=1),
        )

    def parameters(self, layer: int, hidden_size: int) -> list[Parameter]:
        norms = [FloatParameter.along("kv_latent_norm", layer, self.latent_axis)]
        if self.query_rank:
            norms.append(FloatParameter.of("query_latent_norm", layer, (self.query_rank,)))
        return [*norms, *self.matrices(layer, hidden_size)]
