"""Which findings form one alert does not depend on the order in which ranks are heard."""

import pytest

from layerwatch_server._alerting.finding import Change, Finding
from layerwatch_server._alerting.incidents import Incidents


def change(rule, step, key="", **fields):
    return Change(step, rule, key, Finding(step=step, since=step, summary="", advice="", **fields))


def grouped(earlier, *ranks):
    incidents = Incidents([])
    incidents.apply(earlier, 0, 0)
    for rank, changes in ranks:
        for each in changes:
            incidents.apply(each, rank, rank)
    return [(each.lead.rule, each.severity, len(each.findings)) for each in incidents.all]


SKIP = change("skipped_step", 23, severity="critical")
SPREAD = [change("non_finite", 23, severity="critical")]
BEGAN = [change("non_finite", 23, severity="critical", layer="blocks.1")]


@pytest.mark.parametrize("ranks", [[(0, SPREAD), (1, BEGAN)], [(1, BEGAN), (0, SPREAD)]])
def test_a_proven_origin_is_an_alert_of_its_own_whichever_rank_is_first(ranks):
    found = grouped(change("vanishing_gradients", 3), *ranks)
    assert found == [("vanishing_gradients", "warning", 1), ("non_finite", "critical", 1)]


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("same data", [("rank_difference", "warning", 1), ("non_finite", "critical", 2)]),
        ("weights", [("rank_difference", "critical", 3)]),
    ],
)
def test_equal_batches_explain_no_fault(key, expected):
    assert grouped(change("rank_difference", 3, key), (0, [*SPREAD, SKIP])) == expected
