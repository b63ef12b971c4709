"""What makes a stack of layers a vision tower, and how a language model takes its results.

An image's patches come in blocks of `merge` by `merge`, each of which becomes one token. A tower's program is
cut into stages, and each runs for every chunk of the patches before the next starts:

- stage 2n writes layer n's keys and values, and stage 0 first embeds the patches;
- stage 2n + 1 is the rest of layer n. If `exports` has n, it leaves the residual stream in "logits";
- then there is a stage for each of `exports`, which projects merged patches to the language model's width.

A tower with no layers has one stage in their place, which embeds the patches and exports them.
The host merges the patches, and applies the norms around that.
"""

from dataclasses import dataclass
from typing import Literal

from spurdog.core.parameters import Axis, FloatParameter, Matrix, Parameter
from spurdog.core.spec.checks import check_positive
from spurdog.core.spec.mlp import Mlp
from spurdog.core.spec.norm import Norm


@dataclass(frozen=True)
class ImageInputs:
    """How a language model treats an image's tokens."""

    deepstack_layers: int = 0
    """After each of this many layers, a further part of the embedding is added to the residual stream."""
    mrope_section: tuple[int, int, int] | None = None
    """How many of RoPE's frequencies follow time, height and width. The three take turns."""
    bidirectional: Literal["all", "sliding"] | None = None
    """The layers in which they see the whole image."""
    pad_token: int = 0
    """Stands for them in a per-layer embedding."""

    def __post_init__(self) -> None:
        if min(self.deepstack_layers, self.pad_token, *(self.mrope_section or ())) < 0:
            raise ValueError("a count for images is negative")

    def rope_axes(self, pairs: int) -> tuple[int, ...]:
        section = self.mrope_section
        return tuple(n % 3 if n < 3 * section[n % 3] else 0 for n in range(pairs)) if section else ()


@dataclass(frozen=True)
class Projector:
    """A vision tower's two ends."""

    patch_size: int
    position_table: Literal["grid", "axes"]
    """A square that is interpolated to the image's size, or a row for each x and then for each y."""
    position_side: int
    merge: int
    output_size: int
    inputs: ImageInputs = ImageInputs()
    patch_bias: bool = True
    norms_patches: bool = True
    """Whether the spec's final norm comes before the merge."""
    pooling: Literal["concat", "mean"] = "concat"
    scale: float = 1.0
    standardizes: bool = False
    """Whether a learned bias is then subtracted, and the result multiplied by a learned scale."""
    norm: Norm | None = None
    """Of a merged vector."""
    mlp: bool = False
    """Whether a hidden layer with GELU comes before the projection. Then both have biases."""
    deepstack: tuple[int, ...] = ()
    """Layers whose results are projected too. Their LayerNorm comes after the merge."""
    clipped: bool = False
    """Whether each linear layer in the blocks clamps its input and its output to learned ranges."""
    norms_pixels: bool = False
    """Whether a norm like the final one comes before and after the patch embedding. Positions follow that."""
    kind: Literal["projector"] = "projector"

    def __post_init__(self) -> None:
        check_positive(self, "patch_size", "position_side", "merge", "output_size", "scale")
        if len(self.deepstack) != self.inputs.deepstack_layers:
            raise ValueError("the tower and the language model differ in their DeepStack layers")

    @property
    def patch_values(self) -> int:
        return 3 * self.patch_size**2

    def merged_size(self, hidden_size: int) -> int:
        return hidden_size * (self.merge**2 if self.pooling == "concat" else 1)

    def exports(self, num_layers: int) -> tuple[int, ...]:
        """In the order of an embedding's parts."""
        return num_layers - 1, *self.deepstack

    def export_stages(self, num_layers: int) -> tuple[int, ...]:
        return tuple(max(0, 2 * layer + 1) for layer in self.exports(num_layers))

    def patch_matrix(self, hidden_size: int) -> Matrix:
        segments = (("patch", Axis(hidden_size)),)
        return Matrix("patch", None, segments, Axis(self.patch_values), self.patch_bias, precise=True)

    def hidden_layer(self, hidden_size: int) -> Mlp:
        return Mlp(self.merged_size(hidden_size), "gelu", gated=False, bias=True)

    def matrices(self, part: int, hidden_size: int) -> list[Matrix]:
        """Those that give one part of an embedding."""
        merged = Axis(self.merged_size(hidden_size))
        outputs = [("projector_up", merged)] * self.mlp + [("projector", Axis(self.output_size))]
        return [Matrix(role, part, ((role, axis),), merged, self.mlp) for role, axis in outputs]

    def host_parameters(self, hidden_size: int, final_norm: Norm) -> list[Parameter]:
        merged, side = self.merged_size(hidden_size), self.position_side
        rows = side * side if self.position_table == "grid" else 2 * side
        found: list[Parameter] = [FloatParameter.of("positions", None, (rows, hidden_size))]
        if self.norms_patches:
            found += final_norm.parameters("final_norm", None, hidden_size)
        if self.norms_pixels:
            found += final_norm.parameters("pixel_norm", None, self.patch_values)
            found += final_norm.parameters("patch_norm", None, hidden_size)
        if self.standardizes:
            found += [FloatParameter.of(role, None, (merged,)) for role in ("std_bias", "std_scale")]
        if self.norm:
            found += self.norm.parameters("merged_norm", 0, merged)
        for part in range(1, 1 + len(self.deepstack)):
            found += final_norm.parameters("merged_norm", part, merged)
        return found

    def parameters(self, hidden_size: int, final_norm: Norm) -> list[Parameter]:
        parts = range(1 + len(self.deepstack))
        return [
            *self.host_parameters(hidden_size, final_norm),
            self.patch_matrix(hidden_size),
            *(matrix for part in parts for matrix in self.matrices(part, hidden_size)),
        ]
