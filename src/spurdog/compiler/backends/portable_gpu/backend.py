"""The portable GPU backend. It fuses less than the CPU's, so that a matmul spreads over many workgroups."""

from collections.abc import Sequence
from typing import Never

from spurdog.compiler.backend import NextInput, ResidualAdd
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
from spurdog.compiler.backends.portable_gpu import (
    embedding,
    experts,
    logits,
    lora,
    matmul,
    norms,
    pooling,
    qkv,
)
from spurdog.compiler.backends.portable_gpu.attention import paged_attention
from spurdog.compiler.backends.portable_gpu.group_kernel import GROUPS_PER_WORKGROUP, ThreadKernel, rotate
from spurdog.compiler.backends.portable_gpu.mlp import activation
from spurdog.compiler.backends.portable_gpu.workspace import TILE_ROWS, Workspace, head_page_words
from spurdog.compiler.mlir.gpu import THREADS
from spurdog.compiler.mlir.kernel import Kernel
from spurdog.compiler.mlir.values import Operand, Value
from spurdog.compiler.source import ModuleSource
from spurdog.core.bundle import ProgramInterface
from spurdog.core.layouts import PackedModel
from spurdog.core.parameters import GROUP, Matrix
from spurdog.core.spec import Attention, Experts, LmHead, Mlp, Router

_PRODUCTS_PER_SECOND = 2e12


class PortableGpuBackend(StepProgram[Never]):
    name = "portable GPU"
    _workspace: Workspace

    def __init__(self, model: PackedModel) -> None:
        super().__init__(model, head_page_words)
        self._workspace = Workspace(model.spec)

    def embed(self, then: Sequence[NextInput]) -> list[Activations]:
        (layout, table), (inputs, bindings) = self._embedding_table(), self._normed(then)
        self._on_rows(embedding.embed(self._workspace, layout, inputs), 1, table | bindings)
        return list(inputs)

    def lookup(self, table: Matrix) -> Floats:
        rows = self._workspace.floats(table.role, table.input_size)
        kernel = embedding.lookup(self._workspace, self.model.layouts[table.name], rows)
        self._on_rows(kernel, 1, matrix_bindings(table))
        return rows

    def linear(self, x: Activations, matrix: Matrix) -> Floats:
        workspace, packed, entry = (
            self._workspace,
            self.model.packed(matrix),
            self._spec.lora_matrices.get(matrix),
        )
        y, shrunk = workspace.floats(matrix.role, matrix.output_size), None
        if entry is not None:
            shrunk = low_rank(workspace, matrix.role, packed)
            kernel = self._kernel(lora.shrink, workspace, x, packed, shrunk)
            self._on_rows(kernel, len(packed.segments), {}, lora=entry)
        kernel = self._kernel(matmul.linear, workspace, matrix.role, packed, x, y, shrunk)
        self._matmul(kernel, matrix, self._module.sizes["rows"], lora=entry or 0)
        return y

    def attention(self, y: Floats, attention: Attention, layer: int, then: Matrix, /) -> Activations:
        workspace, (bindings, sizes) = self._workspace, self._attention_operands(attention, layer)
        if attention.qk_norm and not attention.qk_norm.per_head:
            self._on_rows(
                self._kernel(qkv.wide_qk_norm, workspace, attention, y, attention.qk_norm.eps), 2, bindings
            )
        heads, target = attention.num_heads + attention.num_keys + attention.num_values, self._input_of(then)
        self._on_rows(self._kernel(qkv.rope_and_cache, workspace, attention, y), heads, bindings, **sizes)
        if self._spec.projector:
            self.next_stage()
        kernel = self._kernel(paged_attention, workspace, attention, y, target)
        self._module.dispatch(kernel, (attention.num_heads, self._module.sizes["tiles"]), bindings, **sizes)
        return target

    def activation(self, y: Floats, mlp: Mlp, then: Matrix, /) -> Activations:
        return self._activation(y, mlp, self._input_of(then))

    def experts(
        self, x: Activations, logits: Floats, shared: Floats | None, branch: Experts, layer: int, /
    ) -> Floats:
        workspace, router, rows = self._workspace, branch.router, self._module.sizes["rows"]
        routing, bindings = (
            Routing.of(workspace, router, logits),
            layer_bindings(layer, "selection_bias", "expert_scales"),
        )
        self._module.dispatch(
            self._kernel(experts.route, workspace, routing), (rows.ceil_div(THREADS), 1), bindings
        )
        self._module.dispatch(
            self._kernel(experts.list_slots, workspace, routing), (-(-router.num_experts // THREADS), 1)
        )

        first, last = branch.expert_matrices(layer, self._spec.hidden_size)
        inner = workspace.activations(
            "slots", router.top_k * last.input_size, self.model.packed(last).activations
        )
        self._activation(self._expert_linear(x, first, router, by_slot=False), branch.expert, inner)
        results = self._expert_linear(inner, last, router, by_slot=True)
        total = workspace.floats("expert sum", last.output_size)
        self._dispatch_groups(
            self._groups(experts.combine, routing, results, shared, branch.shared_gate, total), {}, {}
        )
        return total

    def add_norm(self, y: Floats, add: ResidualAdd, then: Sequence[NextInput], /) -> list[Activations]:
        own, (inputs, bindings) = add.norm.norm if add.norm else None, self._normed(then)
        kernel = self._kernel(
            norms.add_norm, self._workspace, y, own, add.scale, bool(add.residual_scale), inputs
        )
        self._on_rows(kernel, 1, residual_bindings(add) | bindings)
        return list(inputs)

    def logits(self, x: Activations, matrix: Matrix, head: LmHead) -> None:
        self._matmul(
            logits.lm_head(self._workspace, self.model.packed(matrix), x, head), matrix, self._some_outputs
        )
        self._module.dispatch(logits.argmax(self._workspace), (self._some_outputs, 1))

    def pool(self) -> None:
        self._module.dispatch(pooling.pool(self._workspace), (self._some_outputs, 1))

    def finish(self) -> tuple[ModuleSource, ProgramInterface]:
        return self._module.source(), self._interface(TILE_ROWS, _PRODUCTS_PER_SECOND, samples=False)

    def _activation(self, y: Floats, mlp: Mlp, target: Activations) -> Activations:
        self._on_rows(
            self._kernel(activation, self._workspace, mlp, y, target), target.section.words // THREADS, {}
        )
        return target

    def _expert_linear(self, x: Activations, matrix: Matrix, router: Router, by_slot: bool) -> Floats:
        y, packed = (
            self._workspace.floats(matrix.role, router.top_k * matrix.output_size),
            self.model.packed(matrix),
        )
        kernel = self._kernel(experts.linear, self._workspace, matrix.role, packed, router, x, by_slot, y)
        self._matmul(kernel, matrix, self._module.sizes["rows"], router.num_experts)
        return y

    def _stored(self, y: Floats) -> Floats:
        return y

    def _group_kernel(self, name: str) -> GroupKernel:
        return ThreadKernel(self._workspace, name)

    def _dispatch_groups(
        self, kernel: GroupKernel, bindings: dict[str, str], sizes: dict[str, Operand]
    ) -> None:
        over, parts = kernel.grid
        self._module.dispatch(
            kernel.k, (self._module.sizes[over], -(-parts // GROUPS_PER_WORKGROUP)), bindings, **sizes
        )
        if (x := kernel.writes) and x.encoding.rotated:
            self._on_rows(self._kernel(rotate, self._workspace, x), x.section.words // THREADS, {})

    def _matmul(self, kernel: Kernel, matrix: Matrix, rows: Value, count: int = 1, **sizes: Operand) -> None:
        grid = matrix.output_size // GROUP, rows.ceil_div(matmul.ROW_TILE) * count
        self._module.dispatch(kernel, grid, matrix_bindings(matrix), **sizes)

    def _on_rows(self, kernel: Kernel, parts: int, bindings: dict[str, str], **sizes: Operand) -> None:
        self._module.dispatch(kernel, (self._module.sizes["rows"], parts), bindings, **sizes)
