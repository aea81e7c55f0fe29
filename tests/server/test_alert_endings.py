"""Alerts follow their rules, end with their runs, are closed, and keep who did what."""

import getpass
import itertools
import json
import secrets

import pytest

import layerwatch
from layerwatch import QueryError
from layerwatch_server._alerting.rule import Rule
from layerwatch_server._store.folder import open_folder
from tests.server.test_outages import Scene
from tests.support.servers import Server, command, wait_for
from tests.support.wire import part

LAYERS = [("train", layer, "output", "0") for layer in "ab"]
LOUD = {"layer": "a", "above": 5, "advice": "Clip it."}


class Job:
    """A run whose layers `a` and `b` are at 9 and 20, with a rule that fires on it."""

    def __init__(self, raw, client, **rule):
        self.raw, self.client, self.steps = raw, client, itertools.count()
        self.project = secrets.token_hex(4)
        raw.open(LAYERS, project=self.project)
        self.edit(**rule)
        self.go()

    def edit(self, **change):
        self.client.put_rule("loud", project=self.project, **LOUD | change)

    def go(self, values=(9, 20)):
        steps = itertools.islice(self.steps, 3)
        self.raw.store(*(part(s, value, n) for s in steps for n, value in enumerate(values)))

    @property
    def alert(self):
        (only,) = self.client.alerts(self.raw.run)
        return only


@pytest.fixture
def job(connect, client):
    return Job(connect(), client)


@pytest.mark.parametrize(
    ("change", "fields", "words"),
    [
        ({"above": 7}, {"expected": 7}, "above 7. Clip it."),
        ({"layer": "b"}, {"layer": "b", "observed": 20}, "of `b` was 20"),
        ({"field": "max"}, {"measure": "max"}, "The max of"),
        ({"above": None, "below": 10}, {"expected": 10}, "below 10"),
        ({"advice": "Wait."}, {"advice": "Wait."}, "above 5. Wait."),
        ({"severity": "critical"}, {"severity": "critical"}, "above 5"),
        ({"severity": "info"}, {"severity": "info"}, "above 5"),
        ({"for_steps": 2}, {"since": 0}, "above 5"),
    ],
)
def test_an_alert_follows_an_edit_and_stays_acknowledged(job, client, change, fields, words):
    before, after = client.acknowledge(job.alert["id"], "on it"), client._last_event()
    job.edit(**change)
    job.go()
    kept = {name: before[name] for name in ("id", "state", "acknowledged", "acknowledgements")}
    assert job.alert.items() >= (kept | fields).items()
    assert words in job.alert["message"]
    client.acknowledge(before["id"])
    events = (each["type"] for each in client.follow_alerts(job.raw.run, after=after))
    assert set(itertools.takewhile("acknowledged".__ne__, events)) <= {"updated"}


@pytest.mark.parametrize(
    ("change", "resolution"),
    [
        ({"above": 10}, "rule_changed"),
        ({"layer": "c"}, "rule_changed"),
        ({"for_steps": 1000}, "rule_changed"),
        ({"above": None, "absent": True, "for_steps": 5}, "rule_changed"),
        ({"enabled": False}, "rule_removed"),
        ({"run": "another"}, "rule_removed"),
    ],
)
def test_an_edit_ends_an_alert_that_it_no_longer_raises(job, change, resolution):
    job.edit(**change)
    job.go()
    assert (job.alert["state"], job.alert["resolution"]) == ("resolved", resolution)


def test_after_an_edit_it_fires_again_with_the_new_rule(job):
    job.edit(above=10, severity="critical", advice="Stop.")
    job.go()
    job.go((11, 20))
    assert job.alert["message"].startswith(
        "The mean of the output `0` of `a` was 11 at step 6, above 10."
    )
    assert (job.alert["severity"], job.alert["advice"]) == ("critical", "Stop.")


def test_an_edit_leaves_nothing_of_the_old_limit_in_an_alert_of_several_layers(connect, client):
    job = Job(connect(), client, layer="*", above=10)
    job.go((11, 20))
    assert len(job.alert["effects"]) == 1
    job.edit(layer="*", above=8)
    job.go()
    assert (job.alert["effects"], "above 10" in job.alert["message"]) == ([], False)


def test_an_edit_reaches_the_alert_of_several_ranks_and_one_made_while_the_server_was_down(
    own_server, connect
):
    rule = '[[rules]]\nname = "loud"\nabove = {}\nseverity = "{}"'
    client = own_server.configure(rule.format(5, "critical")).start().client
    ranks = [connect(own_server), connect(own_server)]

    def step(number):
        for rank, raw in enumerate(ranks):
            raw.open(run=ranks[0].run, rank=rank, world_size=2)
            raw.store(part(number, 9))
        (alert,) = client.alerts()
        return alert["expected"], alert["severity"], alert["state"], alert["acknowledged"]

    step(0)
    acknowledged = client.acknowledge(1)["acknowledged"]
    own_server.reconfigure(rule.format(6, "warning"))
    assert step(1) == (6, "warning", "firing", acknowledged)
    own_server.stop()
    own_server.configure(rule.format(7, "critical")).start()
    assert step(2) == (7, "critical", "firing", acknowledged)


def test_a_detectors_alert_follows_its_severity_setting(connect, client):
    (raw := connect()).open(project=(project := secrets.token_hex(4)))
    raw.store(part(0, 0.0, nans=1))
    for step, (tuning, severity) in enumerate(
        [({"severity": "info"}, "info"), ({}, "critical")], 1
    ):
        client.tune("non_finite", project=project, **tuning)
        raw.store(part(step, 0.0, nans=1))
        assert [alert["severity"] for alert in client.alerts(raw.run)] == [severity]


def test_a_failed_runs_alert_still_follows_its_rule(job, client):
    job.raw.store(end={"outcome": "failed", "detail": "KeyboardInterrupt"})
    job.edit(advice="Wait.", severity="critical")
    wait_for(lambda: (job.alert["advice"], job.alert["severity"]) == ("Wait.", "critical"))
    client.remove_rule("loud", project=job.project)
    assert wait_for(lambda: job.alert["resolution"]) == "rule_removed"


@pytest.mark.parametrize("outcome", ["finished", "preempted"])
def test_alerts_end_with_their_runs_last_rank_and_stay_counted(server, connect, client, outcome):
    ranks = [connect(), connect()]
    for rank, raw in enumerate(ranks):
        raw.open(run=ranks[0].run, rank=rank, world_size=2)
    ranks[0].store(part(0, 0.0, nans=1), part(1), part(500, 0.0, nans=1))
    counts = []
    for raw in ranks:
        raw.store(end={"outcome": outcome})
        found = client.run(raw.run)
        counts.append(
            [found[name].get("critical") for name in ("firing", "firing_at_end", "raised")]
        )
    assert counts == [[1, None, 2], [None, 1, 2]]
    assert [alert["resolution"] for alert in client.alerts(raw.run)] == ["recovered", "run_ended"]
    assert [alert["step"] for alert in client.alerts(raw.run, resolution="run_ended")] == [500]
    if outcome == "finished":
        gate = ("alerts", raw.run, "--state", "firing", "--fail-on", "critical")
        (line,) = command("layerwatch", *gate, "--url", server.url, code=1).stdout.splitlines()
        assert "critical run_ended non_finite" in line


def test_a_lost_runs_alerts_fire_for_a_day_and_again_if_it_comes_back(tmp_path, pool):
    def resolutions():
        rows = stores.control.alerts.matching(None, None)
        return [json.loads(row.shown)["resolution"] for row in rows]

    with open_folder(tmp_path) as stores:
        scene = Scene(stores, pool)
        scene.services.rule_registry.put_rule(Rule(name="low", below=5))
        scene.greet()
        scene.step()
        scene.wait(400)
        scene.now += 86_400 - 500
        scene.wait(40)
        assert resolutions() == [None, None]
        scene.wait(100)
        assert resolutions() == ["run_ended", "run_ended"]
        scene.greet()
        scene.step()
        assert resolutions() == [None, "run_ended"]


def test_a_closed_alert_stays_so_until_its_fault_returns(own_server, connect):
    job = Job(connect(own_server.start()), client := own_server.client)
    closed = client.close_alert(job.alert["id"], "expected", user="ana")
    assert (closed["state"], closed["resolution"]) == ("resolved", "closed")
    assert (closed["closed"]["user"], closed["closed"]["note"]) == ("ana", "expected")
    job.go()
    own_server.stop()
    own_server.start()
    job.raw.open(LAYERS, project=job.project)
    job.go()
    assert job.alert == closed
    with pytest.raises(QueryError, match="over already") as refusal:
        client.close_alert(closed["id"])
    assert refusal.value.status == 409
    job.go((1, 1))
    job.go()
    assert [alert["resolution"] for alert in client.alerts()] == ["closed", None]


def test_a_closed_alert_does_not_swallow_a_graver_turn(connect, client):
    (raw := connect()).open([("train", "", "metric", "loss"), LAYERS[0]])
    raw.store(part(0, series=1), part(1, 0.0, 1, infs=1, numel=2))
    client.close_alert(client.alerts(raw.run)[0]["id"])
    raw.store(part(2, 0.0, nans=1))
    found = [(alert["severity"], alert["resolution"]) for alert in client.alerts(raw.run)]
    assert found == [("warning", "closed"), ("critical", None)]


def test_the_commands_acknowledge_and_close(job, server, client):
    def run(*words, **options):
        return command("layerwatch", *words, "--url", server.url, **options)

    number = job.alert["id"]
    client.acknowledge(number, "first\x1b[2J", user="ana")
    run("acknowledge", f"#{number}", "-m", "second")
    job.raw.finish()
    line = run("close", number, "--user", "bo").stdout
    remarks = f"ana: first\\x1b[2J] [Acknowledged by {getpass.getuser()}: second] [Closed by bo]\n"
    assert line.endswith(remarks)
    assert client.run(job.raw.run)["firing_at_end"] == {}
    assert "--note" in run("close", number, "done", code=2).stderr


def test_every_acknowledgement_is_kept_under_its_tokens_name(tmp_path, connect):
    server = Server(tmp_path / "data", flags=["--auth"])
    tokens = [server.token("write", "default", user=name) for name in ("ana", "bo", None)]
    try:
        (raw := connect(server.start(), tokens[0])).open()
        raw.store(part(0, 0.0, nans=1))
        for token, note in zip(tokens, ("mine", "me too", ""), strict=True):
            client = layerwatch.Client(server.url, token)
            alert = client.acknowledge(1, note, user="someone else")
        assert [(each["user"], each["note"]) for each in alert["acknowledgements"]] == [
            ("ana", "mine"),
            ("bo", "me too"),
            (f"token {client.me()['token']}", ""),
        ]
        assert alert["note"] == "me too"
    finally:
        server.stop()
