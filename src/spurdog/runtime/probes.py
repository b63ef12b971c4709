"""Times programs: the one that finds a machine's limits, and a bundle's kernels one by one."""

import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import iree.runtime as rt
import numpy as np

from spurdog.core.bundle import PARAMETER_SCOPE, Bundle
from spurdog.core.errors import ModelError
from spurdog.runtime.devices.cpu import Cpu, worker_flags
from spurdog.runtime.plan import PlanCounts

_REPEATS = 9
_KERNEL_TIME = re.compile(r"^ *host_execute (\w+) +count=\d+ total=([\d.]+) (\w+)", re.MULTILINE)
_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0}


def probe_seconds(program: bytes, device: Cpu, words: int, rounds: int) -> float:
    instance, memory = rt.VmInstance(), device.allocate(4 * max(words, 4096) * device.threads)
    memory.array[:] = 1  # Untouched pages would all be the same one.
    module = rt.VmModule.copy_buffer(instance, program)
    context = rt.VmContext(instance, [rt.create_hal_module(instance, device.hal), module])
    times = []
    for _ in range(_REPEATS):
        arguments = rt.VmVariantList(4)
        arguments.push_ref(
            rt.HalBufferView(memory.buffer, [len(memory.array) // 4], rt.HalElementType.INT_32)
        )
        for count in (words, rounds, device.threads):
            arguments.push_int(count)
        start = time.perf_counter()
        context.invoke(module.lookup_function("probe"), arguments, rt.VmVariantList(1))
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def kernel_seconds(
    bundle: Bundle, plan: Sequence[int], counts: PlanCounts, pages: int, threads: int
) -> dict[str, float]:
    """IREE's Python bindings can't profile, so its own tool runs the step."""
    program, found = bundle.program.interface, defaultdict(list)
    sizes = (
        program.work_size(counts.rows),
        *(pages * size // 4 for size in program.page_bytes),
        *[counts.spans * program.state_bytes // 4] * bool(program.state_bytes),
        *[counts.rows * program.hidden_words] * bool(program.hidden_words),
        *[bundle.model.spec.embedding_width] * bool(bundle.model.spec.images),
        counts.outputs * program.logits_words,
    )
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "plan.npy"), np.array(plan, np.int32))
        inputs = [
            f"@{Path(folder, 'plan.npy')}",
            *(f"{size}xi32=0" for size in sizes),
            *counts,
            threads,
            bundle.model.spec.max_context,
        ]
        command = [
            *(
                sys.executable,
                "-m",
                "iree._runtime.scripts.iree_run_module",
                "--device=local-task",
                *worker_flags(threads),
            ),
            *(
                f"--module={bundle.vmfb}",
                f"--parameters={PARAMETER_SCOPE}={bundle.weights}",
                "--function=step",
            ),
            *(f"--input={text}" for text in inputs),
            *["--output="] * (1 + len(sizes)),
            "--print_device_statistics=true",
        ]
        for _ in range(3):
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            if not (rows := _KERNEL_TIME.findall(done.stderr)):
                raise ModelError(f"IREE gave no profile: {done.stderr.strip()[:300]}")
            for name, number, unit in rows:
                found[name].append(float(number) * _SECONDS[unit])
    return {name: statistics.median(times) for name, times in found.items()}
