"""Users' own rules and the detectors' settings, over HTTP and from the configuration file."""

import secrets

import httpx
import pytest

from layerwatch import QueryError
from tests.support.servers import Server, refusal_to_start, wait_for
from tests.support.wire import part

SERIES = [
    ("train", "", "metric", "accuracy"),
    ("train", "blocks.0", "output", "0"),
    ("train", "blocks.1", "output", "0"),
    ("train", "head", "output", "0"),
]
TOO_HIGH = {"kind": "output", "layer": "blocks.*", "field": "max", "above": 5}


@pytest.fixture
def project():
    return secrets.token_hex(4)


@pytest.fixture
def raw(connect, project):
    (opened := connect()).open(SERIES, project=project, tags=["big"])
    return opened


def course(series, values, first=0):
    return [part(step, value, series, time=1e9 + step) for step, value in enumerate(values, first)]


def own(alerts):
    return [(a["step"], a["layer"], a["resolved_step"]) for a in alerts if a["rule"] == "mine"]


@pytest.mark.parametrize(
    ("rule", "values", "expected"),
    [
        ({"above": 5}, [1, 5, 6, 7, 1, 1], [(2, "blocks.1", 4)]),
        ({"below": 0, "above": 5}, [1, -1, 6, 1, 1], [(1, "blocks.1", 3)]),
        ({"above": 5, "for_steps": 2}, [6, 6, 1, 6, 6, 6, 6], [(5, "blocks.1", None)]),
        ({"above": 5, "for_seconds": 2.5}, [6] * 6, [(3, "blocks.1", None)]),
        ({"ratio_above": 3, "baseline_records": 4},
         [1, 9, 2, 4, 11, 99, 99], [(5, "blocks.1", None)]),
        ({"ratio_below": 0.5, "baseline_records": 2}, [4, 4, *[1] * 50], [(2, "blocks.1", None)]),
        ({"field": "l2", "above": 5}, [-6, 1, 1], [(0, "blocks.1", 1)]),
        ({"field": "std", "below": 1}, [1, 1], []),
        ({"above": 5, "layer": "head"}, [6, 6], []),
        ({"above": 5, "phase": "eval"}, [6, 6], []),
    ],
)  # fmt: skip
def test_a_rule_and_its_backtest_agree(client, raw, project, rule, values, expected):
    rule = {"project": project, "layer": "blocks.*"} | rule
    client.put_rule("mine", **rule)
    for each in course(2, values):
        raw.store(each)
    raw.store(end={"outcome": "finished"})
    assert own(client.alerts(raw.run)) == expected
    assert own(client.backtest(raw.run, rules=[{"name": "mine"} | rule])) == expected


def test_the_alert_of_a_rule(client, raw, project):
    client.put_rule("mine", project=project, severity="critical", advice="Clip.", **TOO_HIGH)
    raw.store(*course(1, [7, 7]), *course(2, [8, 8]), *course(3, [9, 9]))
    (alert,) = client.alerts(raw.run)
    assert (alert["severity"], alert["observed"], alert["expected"]) == ("critical", 7, 5)
    assert alert["message"] == (
        "The max of the output `0` of `blocks.0` and 1 other record was 7 at step 0, above 5. Clip."
    )
    client.remove_rule("mine", project=project)
    wait_for(lambda: client.alerts(raw.run, state="resolved"))
    assert client.rules(project=project) == []


def test_a_metric_is_judged_without_waiting_for_the_next_step(client, raw, project):
    client.put_rule("mine", project=project, tensor="accuracy", below=0.5)
    raw.store(*course(0, [0.1]))
    assert own(client.alerts(raw.run)) == [(0, None, None)]


@pytest.mark.parametrize(
    ("selection", "fires"),
    [({"run": "r*", "tags": ["big"]}, True), ({"run": "x*"}, False),
     ({"tags": ["big", "b"]}, False)],
)  # fmt: skip
def test_a_rule_selects_runs(client, raw, project, selection, fires):
    client.put_rule("mine", project=project, **TOO_HIGH, **selection)
    raw.store(*course(1, [7, 7]))
    assert bool(client.alerts(raw.run)) == fires


@pytest.mark.parametrize(("present", "step"), [([1.0] * 3, 8), ([], 6)])
def test_records_that_stop_or_never_come(client, raw, project, present, step):
    client.put_rule("mine", project=project, tensor="accuracy", absent=True, for_steps=5)
    raw.store(*course(0, present), *course(1, [1.0] * 20))
    raw.store(*course(0, [1.0] * 2, first=20))
    assert own(client.alerts(raw.run)) == [(step, None, 20)]


def test_absence_for_some_seconds(client, raw, project):
    client.put_rule("mine", project=project, tensor="accuracy", absent=True, for_seconds=0.5)
    raw.store(*course(0, [1.0] * 2))
    (alert,) = wait_for(lambda: client.alerts(raw.run))
    assert alert["message"] == "There has been no record of `accuracy` since step 1."


def test_a_backtest_stores_nothing(client, raw):
    raw.store(*course(1, [7, 7]))
    assert own(client.backtest(raw.run, rules=[{"name": "mine"} | TOO_HIGH])) == [
        (0, "blocks.0", None)
    ]
    assert client.alerts(raw.run) == []


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"field": "median"}, "field"),
        ({"above": "five"}, "above"),
        ({"abvoe": 5}, "abvoe"),
        ({"kind": "outputs"}, "kind"),
        ({"for_steps": -1}, "for_steps"),
        ({"severity": "fatal"}, "severity"),
        ({"below": 6}, "`above` is under `below`"),
        ({"absent": True}, "one condition"),
        ({"above": None, "absent": True}, "`absent` needs"),
        ({"layer": "x" * 600}, "layer"),
    ],
)
def test_a_wrong_rule_is_refused_and_the_one_in_force_stays(client, project, change, words):
    in_force = client.put_rule("mine", project=project, **TOO_HIGH)
    with pytest.raises(QueryError, match=words) as refusal:
        client.put_rule("mine", project=project, **TOO_HIGH | change)
    assert refusal.value.status == 422
    assert client.rules(project=project) == [in_force]


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ('{"name": "a", "above": NaN}', 422),
        ('{"name": "a", "above": 1, "advice": "\\ud800"}', 422),
        ('{"name": "non_finite", "above": 1}', 422),
        ("{", 422),
        ("[" * 100_000, 400),
        (" " * (2 << 20), 413),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_body_that_is_no_rule(server, body, status):
    headers = {"content-type": "application/json"}
    answer = httpx.post(f"{server.url}/api/v1/rules", content=body, headers=headers)
    assert (answer.status_code, answer.json()["status"]) == (status, status)
    assert server.client.rules(project="nobody's") == []


def test_detectors_are_tuned_for_each_project(client, connect, project):
    def severities(project):
        (raw := connect()).open(project=project)
        raw.store(part(0, 0.0, nans=1))
        return [alert["severity"] for alert in client.alerts(raw.run)]

    client.tune("non_finite", project=project, severity="warning")
    assert (severities(project), severities("untuned")) == (["warning"], ["critical"])
    client.tune("non_finite", project=project, enabled=False)
    assert severities(project) == []
    with pytest.raises(QueryError, match=r"loss_spike\.sigma"):
        client.tune("loss_spike", project=project, sigma=3)
    with pytest.raises(QueryError, match="`spike` is not one of the detectors"):
        client.tune("spike", project=project)


FILE = """
[detectors.loss_spike]
sigmas = 10

[projects.gpt.detectors.loss_spike]
setback = 0.9

[[rules]]
name = "über"
tensor = "loss"
above = 5
"""


@pytest.fixture
def configured(tmp_path):
    server = Server(tmp_path / "data").configure("")
    server.config.write_bytes(FILE.replace("\n", "\r\n").encode("utf-8-sig"))
    yield server.start()
    server.stop()


def test_the_file_is_followed_and_rules_outlive_a_restart(configured):
    client = configured.client
    (spike,) = (each for each in client.detectors(project="gpt") if each["name"] == "loss_spike")
    assert spike["settings"].items() >= {"sigmas": 10, "setback": 0.9}.items()
    with pytest.raises(QueryError, match="in the configuration file"):
        client.remove_rule("über")

    configured.configure(FILE.replace("above", "abvoe"))
    assert "`rules.0.abvoe`" in wait_for(lambda: client.health()["config_error"])
    assert [rule["above"] for rule in client.rules()] == [5]
    configured.configure(FILE.replace("= 5", "= 6"))
    wait_for(lambda: client.rules()[0]["above"] == 6 and not client.health()["config_error"])

    client.put_rule("by-hand", below=0)
    configured.stop()
    configured.start()
    assert [(r["name"], r["source"]) for r in client.rules()] == [
        ("by-hand", "api"),
        ("über", "file"),
    ]


DESTINATION = '[[destinations]]\nname = "a"\n'


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (FILE.encode("utf-16"), "not UTF-8"),
        (b"[[rules]\n", "line 1"),
        (FILE.replace("sigmas", "sigma").encode(), "`loss_spike.sigma`"),
        (f'{DESTINATION}type = "webhook"\nurl = "http://127.0.0.1/s3cret"'.encode(), "`secret`"),
        (f'{DESTINATION}type = "slack"\nurl = "env:LAYERWATCH_UNSET"'.encode(), "is not set"),
    ],
    ids=range(5),
)
def test_a_wrong_file_stops_the_server_with_one_line(tmp_path, content, words):
    (tmp_path / "wrong.toml").write_bytes(content)
    line = refusal_to_start(tmp_path / "data", "--config", tmp_path / "wrong.toml")
    assert words in line
    assert "s3cret" not in line
