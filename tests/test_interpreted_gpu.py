"""Runs the tests in gpu/ over the stand-in driver and Triton's interpreter, which need their own process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from fake_cuda import build_driver
from marks import MATRIX

from spurdog.core.recording import triton_version


@pytest.mark.timeout(900)
@pytest.mark.skipif(not triton_version(), reason="it needs the extra gpu")
@pytest.mark.parametrize(
    "marks",
    [
        pytest.param("not matrix", marks=pytest.mark.exhaustive),
        pytest.param("matrix", marks=MATRIX),
    ],
)
def test_requests_run_from_llm_down_to_the_kernels(tmp_path, marks):
    build_driver(tmp_path)  # It skips where that can't be done.
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-n",
            "2",
            "-m",
            marks,
            f"--basetemp={tmp_path / 'gpu'}",
            "tests/gpu",
        ],
        cwd=Path(__file__).parents[1],
        env={name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        | {"SPURDOG_TEST_GPU": "interpreter"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout + done.stderr
