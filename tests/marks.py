"""Chooses which cases CI runs. Each costs a compile, and the whole matrix takes longer than CI may."""

import pytest

MATRIX = (pytest.mark.exhaustive, pytest.mark.matrix)


def matrix(values, in_ci):
    """Parameters, of which CI runs only `in_ci`."""
    assert set(in_ci) <= set(values)
    return [pytest.param(value, marks=() if value in in_ci else MATRIX) for value in values]
