"""Has Triton compile kernels, on every core. That needs no GPU, CUDA toolkit or C compiler."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from spurdog.compiler.backends.triton_gpu.launch import Kernel
from spurdog.core.errors import ModelError

_MAX_PROCESSES = 16


class Binary(NamedTuple):
    image: bytes
    threads: int
    shared_bytes: int


def compile_kernels(kernels: Sequence[Kernel], architecture: str) -> dict[Kernel, Binary]:
    count = min(os.cpu_count() or 1, _MAX_PROCESSES, len(kernels))
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(count) as pool:
        # The program is cached, so Triton's own cache is kept only if the user has asked for one.
        environment = {"TRITON_CACHE_DIR": folder, **os.environ, "TRITON_INTERPRET": "0"}

        def compile_share(number: int) -> dict[Kernel, Binary]:
            share, result = kernels[number::count], Path(folder, f"{number}.pickle")
            done = subprocess.run(
                [sys.executable, "-P", "-m", f"{__package__}.triton_compiler", result],
                input=pickle.dumps((architecture, share)),
                env=environment,
                capture_output=True,
            )
            if done.returncode:
                cause = done.stderr.decode(errors="replace").strip()
                raise ModelError(
                    f"Triton could not compile this model for {architecture} "
                    f"({cause.rpartition(chr(10))[2]:.300}). Use the target 'portable', which is slower."
                ) from RuntimeError(cause)
            return dict(zip(share, pickle.loads(result.read_bytes()), strict=True))

        return {
            kernel: binary
            for share in pool.map(compile_share, range(count))
            for kernel, binary in share.items()
        }
