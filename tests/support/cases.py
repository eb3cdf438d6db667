"""Splits a grid of cases between `make test` and `make test-all`."""

from itertools import product

import pytest


def grid(*axes, quick):
    """Every combination of the axes. Those that are not in `quick` are marked slow."""
    cases = list(product(*axes))
    assert set(quick) <= set(cases)
    return [pytest.param(*case, marks=() if case in quick else pytest.mark.slow) for case in cases]
