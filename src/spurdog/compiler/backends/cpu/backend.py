"""The CPU backend. Every matmul waits for the op that takes its result, and is fused with it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from spurdog.compiler.backend import ALL_FEATURES, NextInput, NormWeights, ResidualAdd
from spurdog.compiler.backends.common.group_kernel import GroupKernel
from spurdog.compiler.backends.common.lora import low_rank
from spurdog.compiler.backends.common.routing import Routing
from spurdog.compiler.backends.common.step_program import (
    StepProgram,
    layer_bindings,
    matrix_bindings,
    residual_bindings,
)
from spurdog.compiler.backends.common.workspace import Activations, Floats
from spurdog.compiler.backends.cpu import embedding, experts, logits, lora, matmul, mtp, norms, pooling, qkv
from spurdog.compiler.backends.cpu.attention import paged_attention
from spurdog.compiler.backends.cpu.group_kernel import VectorKernel
from spurdog.compiler.backends.cpu.kernel_sets import KernelSet
from spurdog.compiler.backends.cpu.matmul import Linear, Source, Stored, even_block
from spurdog.compiler.backends.cpu.mlp import gate_up
from spurdog.compiler.backends.cpu.workspace import Heads, Workspace, is_fusable
from spurdog.compiler.mlir.kernel import Kernel
from spurdog.compiler.mlir.values import Operand, Value
from spurdog.compiler.source import ModuleSource
from spurdog.core.bundle import ProgramInterface
from spurdog.core.layouts import PackedModel
from spurdog.core.parameters import Matrix
from spurdog.core.spec import Attention, Experts, LmHead, Mlp


@dataclass(frozen=True)
class PendingMatmul:
    source: Source
    bindings: dict[str, str]
    sizes: dict[str, int] = field(default_factory=dict)


Output = PendingMatmul | Floats


class CpuBackend(StepProgram[PendingMatmul]):
    name = "CPU"
    features = ALL_FEATURES | {"mtp"}
    _workspace: Workspace

    def __init__(self, ops: KernelSet, model: PackedModel, cache_bits: int = 16) -> None:
        super().__init__(model, lambda attention: Heads(attention, cache_bits).page_words)
        self._workspace = Workspace(model, ops, cache_bits)
        if model.spec.has_mtp or model.spec.is_mtp:
            self._hidden_words = self._workspace.residual.words
        self._row_blocks: dict[Value, Value] = {}

    def embed(self, then: Sequence[NextInput]) -> list[Activations]:
        (layout, table), (inputs, bindings) = self._embedding_table(), self._normed(then)
        self._on_workers(embedding.embed(self._workspace, layout, inputs), table | bindings)
        return list(inputs)

    def lookup(self, table: Matrix) -> Floats:
        rows = self._workspace.floats(table.role, table.input_size)
        kernel = embedding.lookup(self._workspace, self.model.layouts[table.name], rows)
        self._module.dispatch(kernel, (self._module.sizes["rows"], 1), matrix_bindings(table))
        return rows

    def linear(self, x: Activations, matrix: Matrix) -> PendingMatmul:
        linear, bindings = self._linear(x, matrix), matrix_bindings(matrix)
        if (entry := self._spec.lora_matrices.get(matrix)) is None:
            return PendingMatmul(linear, bindings)
        target = low_rank(self._workspace, matrix.role, linear.matrix)
        self._on_workers(self._kernel(lora.shrink, self._workspace, x, linear.matrix, target), {}, lora=entry)
        return PendingMatmul(replace(linear, low_rank=target), bindings, {"lora": entry})

    def as_input(self, y: Output, then: Matrix, norm: NormWeights | None = None) -> Activations:
        if norm or isinstance(y, Floats):
            return super().as_input(y, then, norm)
        target = self._input_of(then)
        self._matmul(
            self._kernel(matmul.store_input, self._workspace, y.source, target), y.bindings, **y.sizes
        )
        return target

    def attention(self, y: Output, attention: Attention, layer: int, then: Matrix, /) -> Activations:
        workspace, y, target = self._workspace, _pending(y), self._input_of(then)
        bindings, sizes = self._attention_operands(attention, layer)
        self._matmul(
            self._kernel(qkv.qkv, workspace, y.source, attention), y.bindings | bindings, **sizes | y.sizes
        )
        if attention.qk_norm and not attention.qk_norm.per_head:
            kernel = self._kernel(qkv.finish_qk_norm, workspace, attention, attention.qk_norm.eps)
            self._on_workers(kernel, bindings, **sizes)
        if self._spec.projector:
            self.next_stage()
        self._on_workers(self._kernel(paged_attention, workspace, attention, target), bindings, **sizes)
        return target

    def activation(self, y: Output, mlp: Mlp, then: Matrix, /) -> Activations:
        y, target = _pending(y), self._input_of(then)
        self._matmul(self._kernel(gate_up, self._workspace, y.source, mlp, target), y.bindings, **y.sizes)
        return target

    def experts(
        self, x: Activations, logits: Output, shared: Output | None, branch: Experts, layer: int, /
    ) -> PendingMatmul:
        assert isinstance(logits, PendingMatmul) and isinstance(logits.source, Linear)
        workspace, (first, last) = self._workspace, branch.expert_matrices(layer, self._spec.hidden_size)
        routing = Routing.of(workspace, branch.router, workspace.floats("router", logits.source.size))
        bindings = logits.bindings | layer_bindings(layer, "selection_bias", "expert_scales")
        self._matmul(self._kernel(experts.route, workspace, logits.source, routing), bindings)

        size, encoding = branch.router.top_k * last.input_size, self.model.packed(last).activations
        inner = workspace.activations("slots", size, encoding)
        kernel = self._kernel(
            experts.gate_up, workspace, self._linear(x, first), branch.expert, routing, inner
        )
        self._matmul(kernel, matrix_bindings(first))
        total = self._stored(shared) if shared else workspace.floats("expert sum", last.output_size)
        source = experts.ExpertSum(
            self._linear(inner, last), routing, total, bool(shared), branch.shared_gate
        )
        return PendingMatmul(source, matrix_bindings(last))

    def add_norm(self, y: Output, add: ResidualAdd, then: Sequence[NextInput], /) -> list[Activations]:
        workspace, (inputs, bindings) = self._workspace, self._normed(then)
        needs_whole_rows = add.norm or add.residual_scale or not all(is_fusable(x.norm) for x in inputs)
        if isinstance(y, PendingMatmul) and not needs_whole_rows:
            kernel = self._kernel(norms.linear_add_norm, workspace, y.source, add.scale, inputs)
            self._matmul(kernel, y.bindings | bindings, **y.sizes)
        else:
            own, rescales = add.norm.norm if add.norm else None, bool(add.residual_scale)
            kernel = self._kernel(
                norms.add_norm, workspace, self._stored(y), own, add.scale, rescales, inputs
            )
            self._on_workers(kernel, residual_bindings(add) | bindings)
        return list(inputs)

    def logits(self, x: Activations, matrix: Matrix, head: LmHead) -> None:
        kernel = logits.lm_head(self._workspace, self._linear(x, matrix), head)
        self._on_workers(kernel, matrix_bindings(matrix), block=self._row_block(self._some_outputs))
        self._on_workers(logits.sample(self._workspace), {})

    def pool(self) -> None:
        self._module.dispatch(pooling.pool(self._workspace), (self._some_outputs, 1))

    def mtp_input(self, norms: tuple[NormWeights, NormWeights], then: Matrix) -> Activations:
        target, bindings = self._input_of(then), {f"norm{n}": each.name for n, each in enumerate(norms)}
        self._on_workers(mtp.mtp_input(self._workspace, target), bindings)
        return target

    def hidden_states(self, norm: NormWeights) -> None:
        self._on_workers(mtp.hidden_states(self._workspace), {"norm": norm.name})

    def finish(self) -> tuple[ModuleSource, ProgramInterface]:
        workspace = self._workspace
        slowdown = 1 if self.model.weight_format.startswith("int") else 3
        speed = workspace.ops.tuning.products_per_second / slowdown
        return self._module.source(), self._interface(
            workspace.tile_rows, speed, isinstance(self._spec.head, LmHead)
        )

    def _linear(self, x: Activations, matrix: Matrix) -> Linear:
        return Linear(matrix.role, x, self.model.packed(matrix))

    def _stored(self, y: Output) -> Floats:
        if isinstance(y, Floats):
            return y
        target = self._workspace.floats(y.source.name, y.source.size)
        self._matmul(
            self._kernel(matmul.store_floats, self._workspace, y.source, target), y.bindings, **y.sizes
        )
        return target

    def _group_kernel(self, name: str) -> GroupKernel:
        return VectorKernel(self._workspace, name)

    def _dispatch_groups(
        self, kernel: GroupKernel, bindings: dict[str, str], sizes: dict[str, Operand]
    ) -> None:
        self._on_workers(kernel.k, bindings, **sizes)

    def _matmul(self, kernel: Kernel, bindings: dict[str, str], **sizes: Operand) -> None:
        self._on_workers(kernel, bindings, block=self._row_block(self._module.sizes["rows"]), **sizes)

    def _on_workers(self, kernel: Kernel, bindings: dict[str, str], **sizes: Operand) -> None:
        self._module.dispatch(kernel, (self._module.sizes["workers"], 1), bindings, **sizes)

    def _row_block(self, rows: Value) -> Value:
        if rows not in self._row_blocks:
            self._row_blocks[rows] = even_block(rows)
        return self._row_blocks[rows]


def _pending(y: Output) -> PendingMatmul:
    return PendingMatmul(Stored(y), {}) if isinstance(y, Floats) else y
