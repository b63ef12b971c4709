"""Builds the stand-in for NVIDIA's driver."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest


def build_driver(folder):
    """Under both its names, as a driver's package installs it."""
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("the stand-in for CUDA's driver needs Linux and a C compiler")
    sources = {
        "libcuda.so.1": [Path(__file__).with_suffix(".c")],
        "libcuda.so": ["-Wl,--no-as-needed", folder / "libcuda.so.1"],
    }
    for name, inputs in sources.items():
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-w", f"-Wl,-soname,{name}", *inputs, "-o", folder / name], check=True
        )
    return folder
