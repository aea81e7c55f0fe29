"""The kinds of store that a test can run on."""

import os

import pytest

from tests.support.marks import full_except

# A real server or cluster, in which the tests make and drop databases of their own.
REAL = os.environ.get("LAYERWATCH_TEST_CLICKHOUSE")
NEEDS_REAL = pytest.mark.skipif(not REAL, reason="LAYERWATCH_TEST_CLICKHOUSE names no server")
ON_REAL = pytest.param("real", marks=NEEDS_REAL)


def every_kind(*quick):
    """Only `make test-full` runs those that are not named."""
    return [*full_except(quick, ["duckdb", "chdb", "one-shard cluster"]), ON_REAL]
