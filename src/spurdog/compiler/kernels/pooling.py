"""An encoder's last kernel, in place of the logits."""

from spurdog.compiler.kernels.memory import Geometry, Step
from spurdog.compiler.kernels.numerics import capped
from spurdog.compiler.layouts import GROUP
from spurdog.compiler.mlir.kernel import Kernel, Variable
from spurdog.compiler.mlir.values import fma


def pooling(geometry: Geometry) -> Kernel:
    """Output `x`, the last row of a text: the mean of its rows, its first row, and any score."""
    shape, size = geometry.shape, geometry.width_groups * GROUP
    k = Kernel("pooling", ["work", "plan", "logits", *["scorer"] * shape.scorer], ["rows", "outputs"])
    step, result = Step(k, geometry), k.view("logits", "f32") + k.x * geometry.logits_words
    with k.when(k.x < k.size("outputs")):
        last = step.output_row(k.x)
        first = last - step.position(last)
        with k.loop(0, geometry.width_groups) as group:
            total = Variable(k.zeros("f32", GROUP))
            with k.loop(first, last + 1) as row:
                total.value += step.residual(row, group).load(GROUP)
            (result + group * GROUP).store(total.value / (last - first + 1).to("i32").to("f32"))
            (result + size + group * GROUP).store(step.residual(first, group).load(GROUP))
        if shape.scorer:
            weights = k.view("scorer", "f32")
            biases, classifier = weights + shape.width * size, weights + (shape.width + 1) * size
            score = Variable((classifier + size).load())
            with k.loop(0, shape.width) as unit:
                total = Variable(k.zeros("f32", GROUP))
                with k.loop(0, size, GROUP) as at:
                    total.value = fma(
                        (weights + unit * size + at).load(GROUP),
                        (result + size + at).load(GROUP),
                        total.value,
                    )
                pooled = capped((total.value.sum() + (biases + unit).load()).splat(4), 1).lane(0)
                score.value += pooled * (classifier + unit).load()
            (result + 2 * size).store(score.value)
    return k
