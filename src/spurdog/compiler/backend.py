"""The ops that the forward pass is written in, and that a backend implements."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from spurdog.compiler.source import ModuleSource
from spurdog.core.bundle import ProgramInterface
from spurdog.core.errors import ConfigError
from spurdog.core.layouts import ActivationEncoding, Layout, PackedModel
from spurdog.core.parameters import Matrix
from spurdog.core.spec import (
    Attention,
    Experts,
    LatentAttention,
    LmHead,
    Mlp,
    ModelSpec,
    Norm,
    PerLayerInput,
    Recurrent,
)

Input = TypeVar("Input")
"""A backend's handle on activations that are ready for a matmul."""
Output = TypeVar("Output")
"""Its handle on a matmul's result. It may put the matmul off, to fuse it with the op that takes this."""
ALL_FEATURES = frozenset(
    {"attention", "latent_attention", "mlp", "experts", "parallel", "per_layer", "pooling"}
    | {"short_conv", "gated_delta_net", "mamba2", "lora", "images"}
)
"""Those that every backend has so far."""


@dataclass(frozen=True)
class NormWeights:
    norm: Norm
    name: str
    """The parameter with its weight. A LayerNorm's bias has ".bias" after that."""


@dataclass(frozen=True)
class NextInput:
    """How the residual stream becomes the input of a matmul in the next block."""

    norm: NormWeights | None
    encoding: ActivationEncoding


@dataclass(frozen=True)
class ResidualAdd:
    """The residual stream becomes (residual + scale * norm(branch)) * residual_scale."""

    norm: NormWeights | None
    scale: float
    residual_scale: str | None
    """The name of a parameter."""


class Backend(ABC, Generic[Input, Output]):
    """Builds one model's program, an op at a time. It keeps the residual stream and the caches itself.

    An op that gives an `Input` is told, as `then`, which matrix will read it.
    """

    name: ClassVar[str]
    features: ClassVar[frozenset[str]]
    """Those of `required_features` that it implements."""
    layouts: ClassVar[frozenset[Layout]]

    def __init__(self, model: PackedModel) -> None:
        """Refuses a model that needs something that it lacks. That is quick, so it can precede a download."""
        lacking = required_features(model.spec) - self.features
        lacking |= {f"the layout {layout.name}" for layout in set(model.layouts.values()) - self.layouts}
        if lacking:
            raise ConfigError(
                f"This model needs {', '.join(sorted(lacking))}, which the {self.name} backend lacks. "
                "Use another device or model."
            )
        self.model = model

    @abstractmethod
    def embed(self, then: Sequence[NextInput]) -> list[Input]:
        """Starts the residual stream from each row's token, or from its input embedding if it has one."""

    @abstractmethod
    def lookup(self, table: Matrix) -> Output:
        """Each token's row of another embedding."""

    @abstractmethod
    def embeddings(self, start: int, size: int) -> Output:
        """A part of each row's input embedding. A token's is zeros."""

    @abstractmethod
    def linear(self, x: Input, matrix: Matrix) -> Output:
        """For one of the spec's `lora_matrices`, it adds the product with each row's adapter."""

    @abstractmethod
    def clipped_linear(self, x: Input, matrix: Matrix) -> Output:
        """For each segment: clamps the input, multiplies, and clamps the result."""

    @abstractmethod
    def split(self, y: Output, matrix: Matrix) -> dict[str, Output]:
        """A fused matmul's result, by the roles of its segments. Each may be used many times."""

    @abstractmethod
    def as_input(self, y: Output, then: Matrix, norm: NormWeights | None = None) -> Input: ...

    @abstractmethod
    def add(self, terms: Sequence[tuple[Output, NormWeights | None]]) -> Output:
        """The sum of several branches' results, each after its own norm."""

    @abstractmethod
    def attention(self, qkv: Output, attention: Attention, layer: int, then: Matrix, /) -> Input:
        """Applies the QK norms and RoPE, writes the keys and values to the cache, and attends."""

    @abstractmethod
    def latent_heads(
        self, queries: tuple[Output, Output], key: tuple[Output, Output], branch: LatentAttention, layer: int
    ) -> Output:
        """The `qkv` of its absorbed form, from latent and rotary parts. It applies the key's norm."""

    @abstractmethod
    def recurrent(self, y: Output, mixer: Recurrent, layer: int, then: Matrix) -> Input:
        """All that lies between the mixer's two matmuls. It updates the state slots."""

    @abstractmethod
    def activation(self, gate_up: Output, mlp: Mlp, then: Matrix, /) -> Input: ...

    @abstractmethod
    def experts(
        self, x: Input, logits: Output, shared: Output | None, branch: Experts, layer: int, /
    ) -> Output:
        """Routes each row by its `logits`, and adds its experts' results to the shared expert's."""

    @abstractmethod
    def per_layer_input(
        self, gate: Output, inputs: tuple[Output, Output], branch: PerLayerInput, layer: int, then: Matrix
    ) -> Input:
        """`inputs` are the results of the spec's `per_layer_matrices`."""

    @abstractmethod
    def add_norm(self, y: Output, add: ResidualAdd, then: Sequence[NextInput], /) -> list[Input]:
        """Adds a branch's result to the residual stream, and applies the norms that follow."""

    @abstractmethod
    def logits(self, x: Input, matrix: Matrix, head: LmHead) -> None:
        """Ends a decoder. It takes only the rows that the step has outputs for."""

    @abstractmethod
    def pool(self) -> None:
        """Ends an encoder. It reads the residual stream."""

    @abstractmethod
    def next_stage(self) -> None:
        """Starts a vision tower's next function. `attention` does that too, once it has written the cache."""

    @abstractmethod
    def export(self, y: Output | None) -> None:
        """Gives a vision tower's caller a result, or by default the residual stream."""

    def mtp_input(self, norms: tuple[NormWeights, NormWeights], then: Matrix) -> Input:
        """The normed embedding and the normed hidden state, side by side. It clears the residual stream."""
        raise NotImplementedError

    def hidden_states(self, norm: NormWeights) -> None:
        """Gives the caller each row's final state. Only a backend with the feature "mtp" need do it."""

    @abstractmethod
    def finish(self) -> tuple[ModuleSource, ProgramInterface]:
        """The program as MLIR, and how it is called."""


def required_features(spec: ModelSpec) -> set[str]:
    """A part that is added to the spec is named here, so that a backend without it refuses the model."""
    features: set[str] = {branch.kind for _, branch in spec.branches}
    post_norms = (each.post_norm for _, block in spec.blocks for each in block.flattened())
    if any(norm and norm != Norm(norm.eps) for norm in post_norms):
        features.add("a LayerNorm on a branch's output")
    if spec.is_mtp:
        features.add("mtp")
    features |= {name for name, has in (("lora", spec.lora), ("images", spec.embedding_width)) if has}
    return features | ({"pooling"} if spec.is_encoder else set())
