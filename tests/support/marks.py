import pytest


def full(*cases):
    """Cases of one parameter that only `make test-full` runs."""
    return [pytest.param(case, marks=pytest.mark.full) for case in cases]


def full_rows(*rows):
    """The same, for cases of several parameters."""
    return [pytest.param(*row, marks=pytest.mark.full) for row in rows]


def full_except(quick, cases):
    return [*quick, *full(*(case for case in cases if case not in quick))]
