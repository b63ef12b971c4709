"""Counts each kernel's work items, which shows on two cores whether it could use many."""

import operator
import re

import pytest
from checkpoints import TINY

from spurdog.compiler.backends.cpu import attention, embedding, logits, matmul, work_stealing
from spurdog.compiler.build import generate
from spurdog.compiler.targets import AVX2
from spurdog.core.layouts import PackedModel
from spurdog.models import identify

LLAMA_8B = TINY | {"vocab_size": 128_256, "hidden_size": 4096, "intermediate_size": 14_336}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
OPERATIONS = {
    **{"addi": operator.add, "subi": operator.sub, "muli": operator.mul, "divui": operator.floordiv},
    **{"andi": operator.and_, "cmpi slt": operator.lt, "cmpi sgt": operator.gt},
    "select": lambda condition, a, b: a if condition else b,
}


def evaluate(kernel, name, sizes):
    """An index, by the kernel's own MLIR."""
    if name[1:] in sizes:
        return sizes[name[1:]]
    [line] = [line for line in kernel.prologue + kernel.lines if line.startswith(f"{name} = ")]
    operation, operands = re.fullmatch(r".*? = arith\.(cmpi \w+|\w+),? (.*?) : .*", line).groups()
    if operation == "constant":
        return int(operands)
    return OPERATIONS[operation](*(evaluate(kernel, each, sizes) for each in operands.split(", ")))


@pytest.mark.parametrize("workers", [16, 32, 64])
def test_every_kernel_of_one_streams_step_of_an_8b_model_has_64_work_items(monkeypatch, workers):
    counts, sizes = {}, {"workers": workers, "rows": 1, "outputs": 1, "tiles": 1, "block": 4}

    def counting(kernel, count, **options):
        counts[kernel.name] = evaluate(kernel, count.name, sizes)
        return work_stealing.work_items(kernel, count, **options)

    for module in (attention, embedding, logits, matmul):
        monkeypatch.setattr(module, "work_items", counting)
    source, _ = generate(PackedModel.preset(identify(LLAMA_8B)[1], "int8"), AVX2)
    assert counts.keys() == set(re.findall(r"flow.dispatch @(\w+)::", source.text))
    assert min(counts.values()) >= 64, counts
