"""Seeded property tests of profiles, their questions and their merging."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from msgspec.structs import replace

from layerwatch._signals.column_ranges import ColumnRanges
from layerwatch._signals.profiler import Profiler
from layerwatch._steps.moment import Moment
from layerwatch_proto import profiles
from layerwatch_proto.errors import ProtocolError
from layerwatch_proto.profiles import ROWS, Distribution
from layerwatch_server._alerting.inputs import change_test
from layerwatch_server._alerting.inputs.table_tracker import TableTracker
from layerwatch_server._alerting.inputs.table_words import finding_of
from layerwatch_server._reading.tables import _TableHistory
from layerwatch_server._store.rows import SeriesName

NAME = SeriesName("eval", "", "input", "x")
COLUMNS = arrays(np.float32, ROWS, elements=st.floats(width=32))


def profiles_of(rows):
    profiler = Profiler(0, "columns", rows.shape[1], None)
    return profiler.add(rows.astype(np.float32), [Moment(0, 0, "eval", 0.0)] * len(rows))


def beside_a_counter(column):
    return np.column_stack([column, np.arange(len(column)) % ROWS])


@given(COLUMNS)
def test_any_values_make_a_valid_profile(column):
    (profile,) = profiles_of(beside_a_counter(column))
    profiles.check(profile)
    own = Distribution.of(profile)
    assert own.missing[0] == 1 - np.isfinite(column).mean()
    assert abs(np.isnan(own.points[0]).mean() - own.missing[0]) <= 1 / profiles.POINTS


@given(COLUMNS, COLUMNS)
def test_any_change_can_be_judged_and_worded(before, after):
    rows = beside_a_counter(np.concatenate([np.tile(before, 5), np.tile(after, 7)]))
    tracker = TableTracker([], "first")
    assert not np.isnan(ColumnRanges(2).add(rows.astype(np.float32))[0]).any()
    with np.errstate(all="ignore"):
        for profile in profiles_of(rows):
            if (scored := tracker.read(NAME, "", profile)) and scored.changes:
                assert [each.index for each in finding_of(scored, scored.changes).features] == [0]


@given(arrays(np.float32, (1, 2, 32), elements=st.sampled_from([0, 1, 2.5, -np.inf, np.nan])))
def test_answers_are_plain_shares(points):
    values = np.array([[0, 2.5]], np.float32)
    tests = [test(points[0], x) for test in (np.less, np.greater, np.equal) for x in values[0]]
    expected = np.array([*tests, np.isnan(points[0])]).mean(axis=-1)
    assert np.array_equal(change_test.answer(points, values)[0], expected)


@pytest.mark.parametrize("count", [1, 2, 7, 37])
def test_merged_profiles_keep_the_mean_and_the_quantiles(count):
    rows = (
        np.random.default_rng(count).normal(size=(count * ROWS, 1))
        + np.arange(count * ROWS)[:, None] / 999
    )
    first, *others = profiles_of(rows)
    history = _TableHistory(first, 1, 6)
    for each in (first, *others):
        history.add(each)
    shown = history.shown([NAME], [], 1)["features"][0]["history"]
    assert shown["mean"] == [pytest.approx(rows.mean(), abs=1e-5)]
    shares = [(rows < shown[name][0]).mean() for name in ("low", "median", "high")]
    assert shares == pytest.approx([0.1, 0.5, 0.9], abs=0.06)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"width": 3}, "floats for each column"),
        ({"values": np.full(68, np.inf, "<f4").tobytes()}, "within 1e30"),
        ({"names": ["a"]}, "one for each column"),
    ],
)
def test_a_malformed_profile_is_refused(changes, words):
    (profile,) = profiles_of(beside_a_counter(np.ones(ROWS)))
    with pytest.raises(ProtocolError, match=words):
        profiles.check(replace(profile, **changes))


def test_a_table_keeps_to_its_budget():
    rows = np.random.default_rng(0).normal(size=(100 * ROWS, 1024))
    assert len(profiles_of(rows)) == 65
