"""Strings the kernels into a model's `step` function, and compiles it with IREE."""

from pathlib import Path

from spurdog.compiler import layouts
from spurdog.compiler.kernels import ends, layers
from spurdog.compiler.kernels.attention import attention
from spurdog.compiler.kernels.matmul import ROW_BLOCK
from spurdog.compiler.kernels.memory import Geometry
from spurdog.compiler.mlir.kernel import Kernel
from spurdog.compiler.mlir.module import Module
from spurdog.compiler.mlir.values import Operand, Value
from spurdog.compiler.targets import Target
from spurdog.core.bundle import PARAMETER_SCOPE, Shape
from spurdog.core.errors import ModelError

_STACK_BYTES = 512 * 1024  # Half of what the runtime gives a worker.


def generate(shape: Shape, target: Target) -> str:
    """The model as MLIR."""
    geometry, matrices = Geometry(shape, target.ops), layouts.matrices(shape)
    sizes = dict(layouts.parameters(shape))
    module = Module(
        "step", ["plan", "work", "pool", "logits"], ["rows", "outputs", "tiles", "workers"], PARAMETER_SCOPE
    )
    rows, outputs, tiles, workers = module.sizes.values()
    some_outputs = outputs.max(1)

    def load(**names: str) -> dict[str, tuple[str, str]]:
        return {role: module.parameter(name, sizes[name]) for role, name in names.items() if name in sizes}

    def grid(count: Value) -> tuple[Value, Value, Value]:
        blocks = count.ceil_div(ROW_BLOCK)
        return workers, blocks, count.ceil_div(blocks)

    by_row, by_output = grid(rows), grid(some_outputs)

    def linear(kernel: Kernel, weights: str, gain: str = "", layer: Operand = 0) -> None:
        splits, blocks, block = by_output if "outputs" in kernel.sizes else by_row
        parameters = load(weights=weights, bias=f"{weights}.bias", gain=gain)
        module.dispatch(kernel, (splits, blocks), parameters, block=block, splits=splits, layer=layer)

    qkv, attend = layers.qkv(geometry, matrices["qkv"]), attention(geometry)
    gate_up = layers.gate_up(geometry, matrices["gate_up"])
    output, down = (layers.residual(name, geometry, matrices[name]) for name in ("output", "down"))
    norms = [f"{n}.attention_norm" for n in range(shape.layers)] + ["final_norm"]

    module.dispatch(
        ends.embed(geometry, matrices["embedding"]), (rows, 1), load(weights="embedding", gain=norms[0])
    )
    for n in range(shape.layers):
        linear(qkv, f"{n}.qkv", layer=n)
        module.dispatch(attend, (shape.kv_heads, tiles), {}, layer=n)
        linear(output, f"{n}.output", gain=f"{n}.mlp_norm")
        linear(gate_up, f"{n}.gate_up")
        linear(down, f"{n}.down", gain=norms[n + 1])
    module.dispatch(ends.pick(geometry), (1, 1), {})
    linear(ends.head(geometry, matrices["head"]), "embedding" if shape.tied_embedding else "head")
    module.dispatch(ends.summarize(geometry, matrices["head"]), (some_outputs, 1), {})
    return module.text()


def compile_program(shape: Shape, target: Target, path: Path) -> None:
    from iree.compiler import tools  # Only a build needs it.

    flags = [
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        f"--iree-llvmcpu-stack-allocation-limit={_STACK_BYTES}",
        *target.compiler_flags,
    ]
    try:
        path.write_bytes(tools.compile_str(generate(shape, target), extra_args=flags))
    except tools.CompilerToolError as error:
        cause = str(error).split("Diagnostics:")[-1].strip().partition("\n")[0][:300]
        raise ModelError(f"IREE could not compile this model for {target.name}: {cause}") from error
