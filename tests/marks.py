"""Choosing which cases of a parametrized test `make test` runs."""

import itertools

import pytest


def slow(*values):
    """One case that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def grid(*axes, quick):
    """Every combination of the axes' values. All but those in `quick` are slow."""
    cases = list(itertools.product(*axes))
    assert set(quick) <= set(cases)
    return [case if case in quick else slow(*case) for case in cases]
