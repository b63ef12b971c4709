"""Which GPU the tests in gpu/ run on. With none chosen they are left to test_interpreted_gpu.py."""

import os

import pytest
from marks import MATRIX

from spurdog import LLM

CHOSEN = os.environ.get("SPURDOG_TEST_GPU")
"""A device such as "cuda:1", or "interpreter" for the stand-in driver and Triton's interpreter."""
IS_INTERPRETED = CHOSEN == "interpreter"
DEVICE = "cuda" if IS_INTERPRETED else CHOSEN
needs_a_card = pytest.mark.skipif(IS_INTERPRETED, reason="it is too slow for the interpreter")


def cases(names, quick=(), exhaustive=(), matrix=()):
    """A card runs them all. The interpreter runs these three lists."""
    marks = dict.fromkeys(matrix, MATRIX)
    marks |= dict.fromkeys(exhaustive, pytest.mark.exhaustive) | dict.fromkeys(quick, ())
    return [pytest.param(name, marks=marks.get(name, needs_a_card)) for name in names]


def on_gpu(folder, **options):
    llm = LLM(folder, device=DEVICE, **{"kv_cache_tokens": 4096, "step_timeout": 300} | options)
    assert llm.info.kernels.startswith("triton-")
    return llm
