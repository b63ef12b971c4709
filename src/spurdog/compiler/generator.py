"""Strings the kernels into a model's `step` function, and compiles it with IREE."""

from functools import partial
from pathlib import Path

from spurdog.compiler import layouts
from spurdog.compiler.gpu_kernels import attention as gpu_attention
from spurdog.compiler.gpu_kernels import matmul as gpu_matmul
from spurdog.compiler.gpu_kernels import rows as gpu_rows
from spurdog.compiler.gpu_kernels.memory import GpuGeometry
from spurdog.compiler.kernels import ends, layers, norms
from spurdog.compiler.kernels.attention import attention
from spurdog.compiler.kernels.matmul import ROW_BLOCK
from spurdog.compiler.kernels.memory import Geometry
from spurdog.compiler.kernels.pooling import pooling
from spurdog.compiler.layouts import Layout
from spurdog.compiler.mlir.gpu import THREADS
from spurdog.compiler.mlir.kernel import Kernel
from spurdog.compiler.mlir.module import Module
from spurdog.compiler.mlir.values import Operand, Value
from spurdog.compiler.targets import Target
from spurdog.core.bundle import PARAMETER_SCOPE
from spurdog.core.errors import ModelError
from spurdog.core.shape import Shape

_STACK_BYTES = 512 * 1024  # Half of what the runtime gives a worker.


def _step_module() -> Module:
    counts = ["rows", "outputs", "tiles", "workers", "context"]
    return Module("step", ["plan", "work", "pool", "logits"], counts, PARAMETER_SCOPE)


def _load(module: Module, sizes: dict[str, int], kernel: Kernel, **names: str) -> dict[str, tuple[str, str]]:
    """Those of the named parameters, and of their biases, that the kernel takes."""
    names |= {"bias": f"{names.get('weights')}.bias", "gain_bias": f"{names.get('gain')}.bias"}
    return {
        role: module.parameter(name, sizes[name]) for role, name in names.items() if role in kernel.bindings
    }


def _generate_for_gpu(geometry: GpuGeometry) -> str:
    """Less is fused than on a CPU, so that each product can be spread over many workgroups."""
    shape, module = geometry.shape, _step_module()
    load = partial(_load, module, dict(layouts.parameters(shape, geometry.layout)))
    rows, outputs, tiles, _, _ = module.sizes.values()
    some_outputs = outputs.max(1)
    products = {name: gpu_matmul.linear(name, geometry) for name in ("qkv", "output", "gate_up", "down")}
    embed, place, settle = gpu_rows.embed(geometry), gpu_rows.place(geometry), gpu_rows.settle(geometry)
    attend, activation = gpu_attention.attention(geometry), gpu_rows.activation(geometry)
    gains = [f"{n}.attention_norm" for n in range(shape.layers)] + ["final_norm"]

    def linear(kernel: Kernel, weights: str, count: Value = rows) -> None:
        grid = geometry.matrices[kernel.name].panels, count.ceil_div(gpu_matmul.ROW_TILE)
        module.dispatch(kernel, grid, load(kernel, weights=weights))

    def project(name: str, layer: int, output_gain: str, gain: str) -> None:
        linear(products[name], f"{layer}.{name}")
        module.dispatch(settle, (rows, 1), load(settle, gain=gain, output_gain=f"{layer}.{output_gain}"))

    module.dispatch(embed, (rows, 1), load(embed, weights="embedding", positions="positions", gain=gains[0]))
    for n, (rope, window) in enumerate(zip(shape.layer_ropes, shape.windows, strict=True)):
        linear(products["qkv"], f"{n}.qkv")
        heads, table = shape.heads + 2 * shape.kv_heads, rope % (len(shape.ropes) + 1)
        module.dispatch(place, (rows, heads), load(place, gain=f"{n}.head_norms"), layer=n, rope=table)
        module.dispatch(attend, (shape.heads, tiles), {}, layer=n, window=window or shape.max_context)
        project("output", n, "attention_output_norm", f"{n}.mlp_norm")
        linear(products["gate_up"], f"{n}.gate_up")
        module.dispatch(activation, (rows, -(-geometry.hidden // THREADS)), {})
        project("down", n, "mlp_output_norm", gains[n + 1])
    linear(gpu_matmul.head(geometry), "embedding" if shape.tied_embedding else "head", some_outputs)
    module.dispatch(gpu_rows.summarize(geometry), (some_outputs, 1), {})
    return module.text()


def generate(shape: Shape, layout: Layout, target: Target) -> str:
    """The model as MLIR."""
    if target.ops is None:
        return _generate_for_gpu(GpuGeometry(shape, layout))
    geometry, module = Geometry(shape, layout, target.ops), _step_module()
    load = partial(_load, module, dict(layouts.parameters(shape, layout)))
    rows, outputs, _, workers, _ = module.sizes.values()
    some_outputs = outputs.max(1)

    # Blocks of equal size, so that none is left with a few rows to a read of the weights.
    by_row, by_output = (count.ceil_div(count.ceil_div(ROW_BLOCK) * 4) * 4 for count in (rows, some_outputs))

    def linear(kernel: Kernel, weights: str, gain: str = "", **more: Operand) -> None:
        block = by_output if "outputs" in kernel.sizes else by_row
        module.dispatch(kernel, (workers, 1), load(kernel, weights=weights, gain=gain), block=block, **more)

    def project(kernel: Kernel, layer: int, output_gain: str, gain: str) -> None:
        linear(kernel, f"{layer}.{kernel.name}", gain)
        if not geometry.fused_norms:
            parameters = load(settle, gain=gain, output_gain=f"{layer}.{output_gain}")
            module.dispatch(settle, (workers, 1), parameters, splits=workers)

    embed, qkv, attend = ends.embed(geometry), layers.qkv(geometry), attention(geometry)
    gate_up, settle = layers.gate_up(geometry), norms.settle(geometry)
    output, down = (layers.projection(name, geometry) for name in ("output", "down"))
    gains = [f"{n}.attention_norm" for n in range(shape.layers)] + ["final_norm"]

    module.dispatch(
        embed,
        (rows, 1),
        load(embed, weights="embedding", positions="positions", segments="segments", gain=gains[0]),
    )
    for n, (rope, window) in enumerate(zip(shape.layer_ropes, shape.windows, strict=True)):
        linear(qkv, f"{n}.qkv", f"{n}.head_norms", layer=n, rope=rope % (len(shape.ropes) + 1))
        module.dispatch(attend, (workers, 1), {}, layer=n, window=window or shape.max_context)
        project(output, n, "attention_output_norm", f"{n}.mlp_norm")
        linear(gate_up, f"{n}.gate_up")
        project(down, n, "mlp_output_norm", gains[n + 1])
    if shape.encoder:
        pool = pooling(geometry)
        module.dispatch(pool, (some_outputs, 1), load(pool, scorer="scorer"))
        return module.text()
    module.dispatch(ends.pick(geometry), (1, 1), {})
    linear(ends.head(geometry), "embedding" if shape.tied_embedding else "head")
    module.dispatch(ends.summarize(geometry), (some_outputs, 1), {})
    return module.text()


def compile_program(shape: Shape, layout: Layout, target: Target, path: Path) -> None:
    path.write_bytes(compile_text(generate(shape, layout, target), target))


def compile_text(mlir: str, target: Target) -> bytes:
    from iree.compiler import tools  # Only a build needs it.

    flags = [
        f"--iree-llvmcpu-stack-allocation-limit={_STACK_BYTES}",
        "--iree-input-demote-f64-to-f32=false",
        *target.compiler_flags,
    ]
    try:
        return bytes(tools.compile_str(mlir, extra_args=flags))
    except tools.CompilerToolError as error:
        cause = str(error).split("Diagnostics:")[-1].strip().partition("\n")[0][:300]
        raise ModelError(f"IREE could not compile this model for {target.name}: {cause}") from error
