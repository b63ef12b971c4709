"""Residual blocks, and the model that they make up."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from spurdog.core.parameters import Axis, FloatParameter, Matrix, Parameter, Tensor
from spurdog.core.spec.attention import Attention, LatentAttention
from spurdog.core.spec.checks import check_positive
from spurdog.core.spec.mlp import Experts, Mlp, PerLayerInput
from spurdog.core.spec.norm import Norm
from spurdog.core.spec.pooler import Pooler
from spurdog.core.spec.recurrent import Recurrent
from spurdog.core.spec.vision import ImageInputs, Projector

_CLIPPED_ROLES = ("qkv", "output", "gate_up", "down")


@dataclass(frozen=True)
class Parallel:
    """The sum of several branches, each between its own norms."""

    blocks: tuple["Block", ...]
    kind: Literal["parallel"] = "parallel"

    def __post_init__(self) -> None:
        if not self.blocks or any(b != Block(b.branch, b.pre_norm, b.post_norm) for b in self.blocks):
            raise ValueError("parallel branches are missing, or are scaled")

    def parameters(self, layer: int, hidden_size: int) -> list[Parameter]:
        return [parameter for block in self.blocks for parameter in block.parameters(layer, hidden_size)]


Branch = Attention | LatentAttention | Mlp | Experts | Recurrent | PerLayerInput | Parallel


@dataclass(frozen=True)
class Block:
    """residual += scale * post_norm(branch(pre_norm(residual))), where either norm may be absent."""

    branch: Branch
    pre_norm: Norm | None = None
    post_norm: Norm | None = None
    scale: float = 1.0
    scales_residual: bool = False
    """Whether the sum is then multiplied by a learned scalar."""

    def __post_init__(self) -> None:
        check_positive(self, "scale")
        if isinstance(self.branch, Parallel) and self.pre_norm:
            raise ValueError("parallel branches have a norm before their own")

    @property
    def role(self) -> str:
        """What its norms are named for."""
        return "attention" if isinstance(self.branch, LatentAttention | Recurrent) else self.branch.kind

    @property
    def pre_norm_role(self) -> str:
        return f"{self.role}_norm"

    @property
    def post_norm_role(self) -> str:
        return f"{self.role}_output_norm"

    def flattened(self) -> list["Block"]:
        """Itself, and any blocks within it."""
        inner = self.branch.blocks if isinstance(self.branch, Parallel) else ()
        return [self, *(each for block in inner for each in block.flattened())]

    def parameters(self, layer: int, hidden_size: int) -> Iterator[Parameter]:
        for role, norm in ((self.pre_norm_role, self.pre_norm), (self.post_norm_role, self.post_norm)):
            if norm:
                yield from norm.parameters(role, layer, hidden_size)
        if self.scales_residual:
            yield FloatParameter.of("residual_scale", layer, (1,))
        yield from self.branch.parameters(layer, hidden_size)


Layer = tuple[Block, ...]


@dataclass(frozen=True)
class PerLayerEmbedding:
    """Gives each `PerLayerInput` its input: a second embedding, plus a normed projection of the first."""

    size: int
    norm_eps: float

    def __post_init__(self) -> None:
        check_positive(self, "size", "norm_eps")


@dataclass(frozen=True)
class Embedding:
    scale: float = 1.0
    learned_positions: bool = False
    token_types: int | None = None
    """An encoder's. A token of type t is fed as its id plus t times the size of the vocabulary."""
    per_layer: PerLayerEmbedding | None = None

    def __post_init__(self) -> None:
        check_positive(self, "scale", "token_types")


@dataclass(frozen=True)
class LmHead:
    tied: bool = False
    """Whether it uses the embedding's matrix."""
    scale: float = 1.0
    softcap: float | None = None
    kind: Literal["lm_head"] = "lm_head"

    def __post_init__(self) -> None:
        check_positive(self, "scale", "softcap")


@dataclass(frozen=True)
class CacheGroup:
    """Attention layers that keep their keys and values for equally long, and so share a page table."""

    sliding_window: int | None
    layers: tuple[tuple[int, Attention], ...]


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    max_context: int
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: LmHead | Pooler | Projector = LmHead()
    embedding: Embedding = Embedding()
    has_mtp: bool = False
    """Whether the weights end with a layer for multi-token prediction, which `mtp` describes."""
    first_layer: int = 0
    """The number of its first layer. It is set only in another model's `mtp`."""
    lora: bool = False
    """Whether its program takes LoRA adapters. This and `images` are set at start-up, and never stored."""
    images: ImageInputs | None = None

    def __post_init__(self) -> None:
        check_positive(self, "vocab_size", "hidden_size", "max_context")
        roles = [[each.role for block in layer for each in block.flattened()] for layer in self.layers]
        # A block's parameters are named for its role.
        if not all(each and len(set(each)) == len(each) for each in roles):
            raise ValueError("a layer is empty, or has two blocks of one kind")
        if not self.attentions and (self.layers or not self.projector):
            raise ValueError("no layer has attention")
        if self.has_mtp and (self.is_encoder or self.embedding != Embedding() or not self._mtp_layer()):
            raise ValueError("it has no place for multi-token prediction")
        size = self.embedding.per_layer and self.embedding.per_layer.size
        for layer, branch in self.branches:
            if isinstance(branch, PerLayerInput) and branch.size != size:
                raise ValueError(f"layer {layer} has no per-layer embedding of its size")
            if isinstance(branch, Attention):
                self._check_attention(layer, branch)

    def _check_attention(self, layer: int, attention: Attention) -> None:
        """Kernels check no bounds, so parts that depend on each other must agree."""
        if attention.latent_dim is not None:
            raise ValueError(f"layer {layer} has a latent_dim but no latent attention")
        if attention.relative_bias and attention.relative_bias.max_context < self.max_context:
            raise ValueError(f"layer {layer} has a relative bias for less than the context")
        if (number := attention.kv_source) is not None:
            source = dict(self.attentions).get(number) if number < layer else None
            names = "num_kv_heads", "head_dim", "sliding_window", "causal", "latent_dim"
            if not (
                source and source.num_keys and all(getattr(source, n) == getattr(attention, n) for n in names)
            ):
                raise ValueError(f"layer {layer} can't share the keys of layer {number}")

    @property
    def is_encoder(self) -> bool:
        """Whether it pools in place of generating, even if its attention is causal."""
        return isinstance(self.head, Pooler)

    @property
    def projector(self) -> Projector | None:
        """Only a vision tower has one."""
        return self.head if isinstance(self.head, Projector) else None

    @property
    def has_extras(self) -> bool:
        return bool(self.lora or self.embedding_width)

    @property
    def embedding_width(self) -> int:
        """Of a row of "embeddings". A tower's is a position embedding and a patch, or else merged patches."""
        hidden = Axis(self.hidden_size).padded
        if head := self.projector:
            return max(
                hidden + Axis(head.patch_values).padded, Axis(head.merged_size(self.hidden_size)).padded
            )
        return hidden * (1 + self.images.deepstack_layers) if self.images else 0

    def with_images(self, images: ImageInputs | None) -> "ModelSpec":
        own = images or ImageInputs()

        def changed(branch: Branch) -> Branch:
            if not isinstance(branch, Attention):
                return branch
            rope = branch.rope and replace(branch.rope, axes=own.rope_axes(branch.rotary_pairs))
            blocks = own.bidirectional in ("all", "sliding" if branch.sliding_window else "all")
            return replace(branch, rope=rope, image_blocks=blocks)

        return replace(self.map_branches(changed), images=images)

    def is_clipped(self, matrix: Matrix) -> bool:
        """Then its segments are multiplied, and stored, one by one."""
        return bool(self.projector and self.projector.clipped) and matrix.role in _CLIPPED_ROLES

    @cached_property
    def lora_matrices(self) -> dict[Matrix, int]:
        """Those that an adapter may change, each with the number of its entry. Experts are not among them."""
        matrices = (
            matrix
            for matrix in (self.active_shares if self.lora else ())
            if matrix.layer is not None
            and not (matrix.precise or matrix.per_head or matrix.role.startswith("expert_"))
        )
        return {matrix: number for number, matrix in enumerate(matrices)}

    @property
    def is_reranker(self) -> bool:
        return isinstance(self.head, Pooler) and (self.head.classifier or self.head.scores)

    @property
    def is_causal(self) -> bool:
        return all(attention.causal for _, attention in self.attentions)

    @property
    def whole_prompts(self) -> bool:
        """Whether a text must run in one step. Otherwise it gets chunked prefill and prefix caching."""
        return isinstance(self.head, Pooler) and not (self.is_causal and self.head.mode == "lasttoken")

    @property
    def is_mtp(self) -> bool:
        return self.first_layer > 0

    @cached_property
    def mtp(self) -> "ModelSpec | None":
        """A model of one layer, with this one's embedding and head, that predicts the token after next.

        Its input at a position is a projection of the next token's embedding and this model's hidden state.
        """
        if not self.has_mtp:
            return None
        text = self.with_images(None)  # A draft needs neither adapters nor images.
        layers, first = (text._mtp_layer(),), len(self.layers)
        return replace(text, layers=layers, has_mtp=False, first_layer=first, lora=False)

    def _mtp_layer(self) -> Layer:
        """The last attention and the last MLP or experts."""
        blocks = [block for _, block in reversed(self.blocks)]
        kinds = Attention | LatentAttention, Mlp | Experts
        found = [next((block for block in blocks if isinstance(block.branch, kind)), None) for kind in kinds]
        return tuple(filter(None, found)) if all(found) else ()

    @property
    def mtp_projection(self) -> Matrix:
        size, role = self.hidden_size, "mtp_projection"
        return Matrix(role, self.first_layer, ((role, Axis(size)),), Axis(size, 2))

    @property
    def final_norm_place(self) -> tuple[str, int | None]:
        """Its role and its layer."""
        return ("mtp_final_norm", self.first_layer) if self.is_mtp else ("final_norm", None)

    def pooled(self, head: Pooler) -> "ModelSpec":
        """Pooling reads the residual stream, so the final norm must write it."""
        return replace(self, head=head, final_norm=replace(self.final_norm, replaces_residual=True))

    @cached_property
    def blocks(self) -> list[tuple[int, Block]]:
        """In order, each with the number of its layer."""
        return [
            (number, block) for number, layer in enumerate(self.layers, self.first_layer) for block in layer
        ]

    @cached_property
    def branches(self) -> list[tuple[int, Branch]]:
        """Those within parallel blocks too."""
        return [(layer, each.branch) for layer, block in self.blocks for each in block.flattened()]

    @cached_property
    def attentions(self) -> list[tuple[int, Attention]]:
        return [
            (layer, branch if isinstance(branch, Attention) else branch.absorbed)
            for layer, branch in self.branches
            if isinstance(branch, Attention | LatentAttention)
        ]

    @cached_property
    def recurrent_layers(self) -> list[tuple[int, Recurrent]]:
        return [(layer, branch) for layer, branch in self.branches if isinstance(branch, Recurrent)]

    @cached_property
    def active_shares(self) -> dict[Matrix, float]:
        """The matrices that the layers multiply by, and how much of each a token uses."""
        own = range(self.first_layer, self.first_layer + len(self.layers))
        shares = {matrix: 1.0 for matrix in self.matrices if matrix.layer in own}
        for layer, branch in self.branches:
            if isinstance(branch, Experts):
                share = branch.router.top_k / branch.router.num_experts
                shares |= dict.fromkeys(branch.expert_matrices(layer, self.hidden_size), share)
        return shares | dict.fromkeys(self.per_layer_matrices[1:], 1.0)

    @cached_property
    def cache_groups(self) -> list[CacheGroup]:
        """Full attention first, then the sliding windows from the widest. With no layers, an empty one."""
        by_reach: dict[int, list[tuple[int, Attention]]] = {}
        for layer, attention in self.attentions:
            window = attention.sliding_window if attention.causal else None
            reach = min(window or self.max_context, self.max_context)
            by_reach.setdefault(reach, []).append((layer, attention))
        return [
            CacheGroup(reach if reach < self.max_context else None, tuple(by_reach[reach]))
            for reach in sorted(by_reach, reverse=True)
        ] or [CacheGroup(None, ())]

    @property
    def embedding_matrix(self) -> Matrix:
        return self._vocabulary_matrix("embedding")

    @property
    def head_matrix(self) -> Matrix:
        is_own = isinstance(self.head, LmHead) and not self.head.tied
        return self._vocabulary_matrix("head" if is_own else "embedding")

    @property
    def per_layer_matrices(self) -> tuple[Matrix, ...]:
        """The per-layer embedding and the projection that is added to it, if the model has them."""
        if not self.embedding.per_layer:
            return ()
        inputs = Axis(self.embedding.per_layer.size, len(self.layers))
        return (
            Matrix("per_layer_embedding", None, (("per_layer_embedding", Axis(self.vocab_size)),), inputs),
            Matrix("per_layer_projection", None, (("per_layer_projection", inputs),), Axis(self.hidden_size)),
        )

    @cached_property
    def parameters(self) -> list[Parameter]:
        size = self.hidden_size
        if self.projector:
            return [*self._tower_parameters(), *self.projector.parameters(size, self.final_norm)]
        found: list[Parameter] = [self.embedding_matrix]
        if self.embedding.learned_positions:
            found.append(FloatParameter.of("positions", None, (self.max_context, size)))
        if self.embedding.token_types:
            found.append(FloatParameter.of("segments", None, (self.embedding.token_types, size)))
        if per_layer := self.embedding.per_layer:
            found += (
                *self.per_layer_matrices,
                FloatParameter.of("per_layer_input_norm", None, (per_layer.size,)),
            )
        if self.is_mtp:
            for role in ("mtp_embedding_norm", "mtp_hidden_norm"):
                found += self.final_norm.parameters(role, self.first_layer, size)
            found.append(self.mtp_projection)
        for layer, block in self.blocks:
            found += block.parameters(layer, size)
        found += self.final_norm.parameters(*self.final_norm_place, size)
        if isinstance(self.head, Pooler):
            found += self.head.parameters(size)
        if self.head_matrix != self.embedding_matrix:
            found.append(self.head_matrix)
        found += self.mtp.parameters if self.mtp else []
        return list(dict.fromkeys(found))  # Layers may share one.

    def _tower_parameters(self) -> Iterator[Parameter]:
        for layer, block in self.blocks:
            for parameter in block.parameters(layer, self.hidden_size):
                if isinstance(parameter, Matrix) and self.is_clipped(parameter):
                    yield from (each for part in parameter.unfused() for each in (part, part.bounds))
                else:
                    yield parameter

    @cached_property
    def matrices(self) -> list[Matrix]:
        return [parameter for parameter in self.parameters if isinstance(parameter, Matrix)]

    @cached_property
    def tensors(self) -> list[Tensor]:
        """All that a checkpoint must have."""
        return list(dict.fromkeys(tensor for parameter in self.parameters for tensor in parameter.tensors))

    def map_branches(self, change: Callable[[Branch], Branch]) -> "ModelSpec":
        def changed(blocks: Layer) -> Layer:
            return tuple(replace(block, branch=changed_branch(block.branch)) for block in blocks)

        def changed_branch(branch: Branch) -> Branch:
            return Parallel(changed(branch.blocks)) if isinstance(branch, Parallel) else change(branch)

        return replace(self, layers=tuple(map(changed, self.layers)))

    def _vocabulary_matrix(self, role: str) -> Matrix:
        return Matrix(role, None, ((role, Axis(self.vocab_size)),), Axis(self.hidden_size))
