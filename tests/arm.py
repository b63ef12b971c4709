"""Runs a bundle's Arm program under emulation."""

import os
import subprocess

import numpy as np
import pytest
from stepping import TOKENS, all_logits, row_errors, running

from spurdog.compiler.targets import NEON
from spurdog.core.step import ScoringSpec, Span, StepBatch
from spurdog.runtime.plan import write_plan
from spurdog.store.prepare import prepare

needs_arm = pytest.mark.skipif(
    "ARM_RUN_MODULE" not in os.environ, reason="needs ARM_RUN_MODULE: see docs/hardware.md"
)
_PAGES, _THREADS = 10, 2


def arm_errors(source, weights, folder, rows=43):
    """The `row_errors` against this machine's logits."""
    found = _logits(prepare(source, weights, NEON), folder, rows)
    with running(prepare(source, weights)) as executor:
        expected = all_logits(executor, TOKENS[:rows])
    return row_errors(found[:, : expected.shape[1]], expected)


def _logits(bundle, folder, rows):
    program = bundle.program.interface
    tables, states = [range(_PAGES)] * len(program.page_bytes), [0] * (rows + 1)
    span = Span(TOKENS[:rows].tolist(), 0, tables, [ScoringSpec(0)] * rows, states)
    plan, counts = write_plan(StepBatch([span]), program)
    np.save(folder / "plan.npy", np.array(plan, np.int32))
    pools = [_PAGES * size // 4 for size in (*program.page_bytes, program.state_bytes) if size]
    sizes = [program.work_size(rows), *pools, rows * program.logits_words]
    buffers = [f"@{folder / 'plan.npy'}", *(f"{size}xi32=0" for size in sizes)]
    command = [
        *os.environ["ARM_RUN_MODULE"].split(),
        "--device=local-sync",
        f"--module={bundle.vmfb}",
        f"--parameters=model={bundle.weights}",
        "--function=step",
        *(f"--input={text}" for text in (*buffers, *counts, _THREADS, bundle.model.spec.max_context)),
        *["--output="] * (len(buffers) - 1),
        f"--output=@{folder / 'logits.npy'}",
    ]
    subprocess.run(command, check=True)
    return np.load(folder / "logits.npy").view(np.float32).reshape(rows, -1)
