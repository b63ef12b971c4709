"""A backend whose program is one `step` function, which dispatches kernels written in MLIR."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Concatenate, ParamSpec, TypeVar

from spurdog.compiler.backend import ALL_FEATURES, Backend, NextInput, NormWeights, ResidualAdd
from spurdog.compiler.backends.common import recurrent, row_ops
from spurdog.compiler.backends.common.group_kernel import GroupKernel, NewKernel
from spurdog.compiler.backends.common.plan import PAGE, CacheLayout, rope_tables
from spurdog.compiler.backends.common.workspace import Activations, BaseWorkspace, Floats
from spurdog.compiler.mlir.module import Module
from spurdog.compiler.mlir.values import Operand, Value
from spurdog.core.bundle import PARAMETER_SCOPE, ProgramInterface, stage_name
from spurdog.core.layouts import LAYOUTS, Layout, PackedModel
from spurdog.core.parameters import GROUP, Matrix, groups, qualified
from spurdog.core.spec import Attention, GatedDeltaNet, LatentAttention, PerLayerInput, Recurrent, ShortConv

P = ParamSpec("P")
T = TypeVar("T")
Pending = TypeVar("Pending")
"""A matmul that a backend has put off."""


class StepProgram(Backend[Activations, Pending | Floats]):
    """It has the ops that are written as group kernels. A backend adds those that are worth tuning."""

    features = ALL_FEATURES
    layouts = frozenset(LAYOUTS.values())
    _workspace: BaseWorkspace
    _hidden_words = _stage = 0

    def __init__(self, model: PackedModel, head_words: Callable[[Attention], int]) -> None:
        """`head_words` gives what one key-value head of a layer takes in a page of the cache."""
        super().__init__(model)
        self._spec, self._cache = model.spec, CacheLayout.of(model.spec, head_words)
        self._rope_tables = rope_tables(model.spec)
        self._kernels: dict[Hashable, object] = {}

    @abstractmethod
    def _stored(self, y: Pending | Floats) -> Floats:
        """Runs a matmul that was put off, with nothing fused into it."""

    @abstractmethod
    def _group_kernel(self, name: str) -> GroupKernel: ...

    @abstractmethod
    def _dispatch_groups(
        self, kernel: GroupKernel, bindings: dict[str, str], sizes: dict[str, Operand]
    ) -> None: ...

    def embeddings(self, start: int, size: int) -> Floats:
        target = self._workspace.floats("embeddings", size)
        self._dispatch_groups(self._groups(row_ops.embeddings, target), {}, {"start": start})
        return target

    def clipped_linear(self, x: Activations, matrix: Matrix) -> Floats:
        workspace, parts = self._workspace, matrix.unfused()
        whole = workspace.floats(f"clipped {matrix.role}", matrix.output_size)
        for number, part in enumerate(parts):
            own = workspace.activations("clipped input", part.input_size, self.model.packed(part).activations)
            bindings, count = {"bounds": part.bounds.name}, groups(part.input_size)
            self._dispatch_groups(self._groups(row_ops.clip_input, x, count, own), bindings, {})
            y = self._stored(self.linear(own, part))
            start, stride = (
                (number * GROUP, len(parts)) if matrix.interleaved else (matrix.start_of(part.role), 1)
            )
            kernel = self._groups(row_ops.clip_output, y, whole.part(start, y.size), stride)
            self._dispatch_groups(kernel, bindings, {})
        return whole

    def next_stage(self) -> None:
        self._stage += 1
        self._module.next_function(stage_name(self._stage))

    def export(self, y: Pending | Floats | None) -> None:
        source = None if y is None else self._stored(y)
        count = groups(source.size if source else self._spec.hidden_size)
        self._dispatch_groups(self._groups(row_ops.export, source, count), {}, {})

    def split(self, y: Pending | Floats, matrix: Matrix) -> dict[str, Pending | Floats]:
        whole = self._stored(y)
        return {role: whole.part(matrix.start_of(role), outputs.padded) for role, outputs in matrix.segments}

    def as_input(self, y: Pending | Floats, then: Matrix, norm: NormWeights | None = None) -> Activations:
        target, own = self._input_of(then), norm.norm if norm else None
        kernel = self._groups(row_ops.as_input, self._stored(y), own, then.inputs.length, target)
        self._dispatch_groups(kernel, norm_bindings(norm), {})
        return target

    def add(self, terms: Sequence[tuple[Pending | Floats, NormWeights | None]]) -> Floats:
        stored = tuple((self._stored(y), norm.norm if norm else None) for y, norm in terms)
        total, size = self._workspace.floats(f"sum of {stored}", stored[0][0].size), self._spec.hidden_size
        bindings = {f"norm{n}": norm.name for n, (_, norm) in enumerate(terms) if norm}
        self._dispatch_groups(self._groups(row_ops.add, stored, size, total), bindings, {})
        return total

    def latent_heads(
        self,
        queries: tuple[Pending | Floats, ...],
        key: tuple[Pending | Floats, ...],
        branch: LatentAttention,
        layer: int,
    ) -> Floats:
        qkv = self._workspace.floats("latent heads", (branch.num_heads + 1) * branch.absorbed.head_dim)
        stored = [tuple(map(self._stored, parts)) for parts in (queries, key)]
        kernel = self._groups(row_ops.latent_heads, branch, stored[0], stored[1], qkv)
        self._dispatch_groups(kernel, {"norm": qualified("kv_latent_norm", layer)}, {})
        return qkv

    def recurrent(self, y: Pending | Floats, mixer: Recurrent, layer: int, then: Matrix) -> Activations:
        projected, target = self._stored(y), self._input_of(then)
        if isinstance(mixer, ShortConv):
            kernels = [self._groups(recurrent.short_conv, mixer, projected, target)]
        else:
            mixed = self._workspace.floats("convolved", mixer.channels.padded)
            result = self._workspace.floats("scanned", mixer.values.padded)
            kernels = [
                self._groups(recurrent.convolution, mixer, projected, mixed),
                self._groups(recurrent.delta_rule, mixer, projected, mixed, result)
                if isinstance(mixer, GatedDeltaNet)
                else self._groups(recurrent.selective_scan, mixer, projected, mixed, result),
                self._groups(recurrent.gated_norm, mixer, projected, result, target),
            ]
        bindings = layer_bindings(layer, "conv", "decay_rate", "time_step_bias", "skip_weight", "gated_norm")
        start, words = self._cache.state_starts[layer], self._cache.state_words
        for kernel in kernels:
            self._dispatch_groups(kernel, bindings, {"layer_start": start, "state_words": words})
        return target

    def per_layer_input(
        self,
        gate: Pending | Floats,
        inputs: tuple[Pending | Floats, ...],
        branch: PerLayerInput,
        layer: int,
        then: Matrix,
    ) -> Activations:
        sources, target = tuple(map(self._stored, (gate, *inputs))), self._input_of(then)
        kernel = self._groups(row_ops.per_layer_input, self._spec, branch, sources, target)
        self._dispatch_groups(kernel, {"norm": "per_layer_input_norm"}, {"layer": layer})
        return target

    @cached_property
    def _module(self) -> Module:
        pools = [f"pool{n}" for n in range(len(self._cache.page_words))]
        buffers = ["plan", "work", *pools, *["states"] * bool(self._cache.state_words)]
        spec = self._spec
        optional = {"hidden": self._hidden_words, "adapters": spec.lora, "embeddings": spec.embedding_width}
        buffers += [*(name for name, has in optional.items() if has), "logits"]
        sizes = ["rows", "outputs", "tiles", "spans", "workers", "context"]
        first = stage_name(0) if spec.projector else "step"
        return Module(first, buffers, sizes, PARAMETER_SCOPE, self.model.parameter_sizes)

    @cached_property
    def _some_outputs(self) -> Value:
        """A step may have no outputs, but a grid can't be empty."""
        return self._module.sizes["outputs"].max(1)

    def _interface(self, tile_rows: int, products_per_second: float, samples: bool) -> ProgramInterface:
        return ProgramInterface(
            page_tokens=PAGE,
            page_bytes=tuple(4 * words for words in self._cache.page_words),
            tile_rows=tile_rows,
            work_words=self._workspace.words,
            fixed_words=self._workspace.fixed_words,
            logits_words=self._workspace.logits_words,
            products_per_second=products_per_second,
            samples=samples,
            state_bytes=4 * self._cache.state_words,
            hidden_words=self._hidden_words,
        )

    def _kernel(self, write: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T:
        """Layers that are alike share a kernel, which is written once."""
        key = (write, arguments, tuple(options.items()))
        if key not in self._kernels:
            self._kernels[key] = write(*arguments, **options)
        return self._kernels[key]  # type: ignore[return-value]

    def _groups(
        self, write: Callable[Concatenate[NewKernel, P], GroupKernel], *arguments: P.args, **options: P.kwargs
    ) -> GroupKernel:
        return self._kernel(write, self._group_kernel, *arguments, **options)

    def _input_of(self, matrix: Matrix) -> Activations:
        encoding = self.model.input_encoding(matrix)
        return self._workspace.activations(f"input of {matrix.role}", matrix.input_size, encoding)

    def _embedding_table(self) -> tuple[Layout | None, dict[str, str]]:
        """Its layout and its bindings. A vision tower has none."""
        matrix = self._spec.embedding_matrix
        return self.model.layouts.get(matrix.name), matrix_bindings(matrix)

    def _normed(self, then: Sequence[NextInput]) -> tuple[tuple[Activations, ...], dict[str, str]]:
        """Where the next block's inputs go, and the bindings of their norms: "norm0", "norm1" and so on."""
        inputs, bindings = [], dict[str, str]()
        for n, each in enumerate(then):
            norm = each.norm.norm if each.norm else None
            inputs.append(
                self._workspace.activations(f"normed{n}", self._spec.hidden_size, each.encoding, norm)
            )
            bindings |= norm_bindings(each.norm, f"norm{n}")
        return tuple(inputs), bindings

    def _attention_operands(self, attention: Attention, layer: int) -> tuple[dict[str, str], dict[str, int]]:
        """The bindings and sizes that tell attention's kernels which layer they run for."""
        group, start = self._cache.places[layer]
        bindings = {"pool": f"pool{group}", "qk_norm": qualified("head_norms", layer)}
        sizes = {
            "group": group,
            "page_words": self._cache.page_words[group],
            "layer_start": start,
            "window": attention.sliding_window or self._spec.max_context,
        }
        if attention.rope:
            sizes["rope_start"] = self._rope_tables[attention.rope, attention.padded_head_dim]
        return bindings | layer_bindings(layer, "sinks"), sizes


def layer_bindings(layer: int, *roles: str) -> dict[str, str]:
    return {role: qualified(role, layer) for role in roles}


def matrix_bindings(matrix: Matrix) -> dict[str, str]:
    return {"weights": matrix.name, "bias": matrix.bias_name}


def norm_bindings(weights: NormWeights | None, binding: str = "norm") -> dict[str, str]:
    return {binding: weights.name, f"{binding}_bias": f"{weights.name}.bias"} if weights else {}


def residual_bindings(add: ResidualAdd) -> dict[str, str]:
    return norm_bindings(add.norm, "post_norm") | {"residual_scale": add.residual_scale or ""}
