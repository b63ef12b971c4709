"""Norms that need a whole row at once, and so can't be fused into a matrix product."""

from collections.abc import Callable

from spurdog.compiler.kernels.memory import Geometry, Step, within
from spurdog.compiler.layouts import GROUP
from spurdog.compiler.mlir.kernel import Kernel, Variable
from spurdog.compiler.mlir.values import Value, fma


def norm_bindings(geometry: Geometry) -> list[str]:
    return ["gain", "gain_bias"] if geometry.shape.layer_norm else ["gain"]


def settle(geometry: Geometry) -> Kernel:
    """Part `x` of the rows: adds a projection to the residual stream, and does the norm that follows."""
    shape = geometry.shape
    k = Kernel(
        "settle",
        ["work", *norm_bindings(geometry), *["output_gain"] * shape.output_norms],
        ["rows", "splits"],
    )
    step = Step(k, geometry)
    with k.loop(*((k.x + end) * k.size("rows") // k.size("splits") for end in (0, 1))) as row:
        if shape.output_norms:
            factor = _inverse_spread(k, geometry, lambda group: step.projection(row, group).load(GROUP))
        with k.loop(0, geometry.width_groups) as group:
            values, residual = step.projection(row, group).load(GROUP), step.residual(row, group)
            if shape.output_norms:
                values = values * factor * (k.view("output_gain", "f32") + group * GROUP).load(GROUP)
            residual.store(residual.load(GROUP) + values)
        normalize(k, geometry, row)
    return k


def normalize(k: Kernel, geometry: Geometry, row: Value) -> None:
    """Makes the next product's input from a row of the residual stream."""
    step, width = Step(k, geometry), geometry.shape.width
    if not geometry.shape.layer_norm:
        with k.loop(0, geometry.width_groups) as group:
            step.begin_norm(row, group, step.residual(row, group).load(GROUP))
        return
    mean = _mean(k, geometry, lambda group: step.residual(row, group).load(GROUP))

    def centred(group: Value) -> Value:
        return within(k, group, width, step.residual(row, group).load(GROUP) - mean, 0)

    factor = _inverse_spread(k, geometry, centred)
    with k.loop(0, geometry.width_groups) as group:
        gain, bias = ((k.view(name, "f32") + group * GROUP).load(GROUP) for name in ("gain", "gain_bias"))
        values = fma(centred(group) * factor, gain, bias)
        step.encode(step.record("normed", row, group), values)
        if geometry.shape.encoder:
            step.residual(row, group).store(values)


def _mean(k: Kernel, geometry: Geometry, values: Callable[[Value], Value]) -> Value:
    total = Variable(k.zeros("f32", GROUP))
    with k.loop(0, geometry.width_groups) as group:
        total.value += values(group)
    return total.value.sum() / geometry.shape.width


def _inverse_spread(k: Kernel, geometry: Geometry, values: Callable[[Value], Value]) -> Value:
    squares = _mean(k, geometry, lambda group: values(group) * values(group))
    return 1 / (squares + geometry.shape.norm_eps).math("sqrt")
