"""A graver or newer event is neither muted nor worded by an older one."""

import itertools
import json
import math
import secrets
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

from benchmarks.detection.data import digits
from benchmarks.detection.other_tasks import drawn
from layerwatch._run.alerts import Inbox
from layerwatch_proto.messages import AlertNote
from tests.support.receivers import Receiver
from tests.support.servers import Server, command, wait_for
from tests.support.training import mlp, sgd, train
from tests.support.wire import columns, falling_loss, part

DESTINATIONS = {
    "hook": {"type": "webhook", "secret": "A" * 44},
    "pager": {"type": "webhook", "secret": "A" * 44, "severity": "critical"},
    "manager": {"type": "alertmanager"},
    "slack": {"type": "slack", "projects": ["chat"]},
    "stuck": {
        "type": "webhook",
        "secret": "A" * 44,
        "projects": ["backlog"],
        "timeout_seconds": 300,
    },
}
LAYERS = [("train", layer, "output", "0") for layer in "ab"]


def nan(step, series=0):
    return part(step, 0.0, series, nans=1)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """A server with a receiver for each of the destinations."""
    with ExitStack() as stack:
        lines, receivers = [], {name: Receiver() for name in DESTINATIONS}
        for name, receiver in receivers.items():
            stack.callback(receiver.close)
            fields = DESTINATIONS[name] | {"name": name, "url": receiver.url, "wait_seconds": 0}
            lines += ["[[destinations]]", *(f"{k} = {json.dumps(v)}" for k, v in fields.items())]
        server = Server(tmp_path_factory.mktemp("news") / "data").configure("\n".join(lines))
        server.constants["_delivery.worker._POLL_SECONDS"] = 0.02
        stack.callback(server.stop)
        yield SimpleNamespace(server=server.start(), client=server.client, **receivers)
        assert server.client.health()["rule_errors"] == {}
        assert "Traceback" not in server.log.read_text()


@pytest.fixture
def start(lab, connect):
    def opened(*series, **hello):
        raw = connect(lab.server)
        raw.project = hello.setdefault("project", secrets.token_hex(4))
        raw.open(*series, **hello)
        return raw

    return opened


def heard(receiver, run, count):
    """The first so many notifications of that run."""

    def found():
        bodies = [each.json for each in receiver.requests]
        own = [b["data"] | {"type": b["type"]} for b in bodies if b["data"]["run_id"] == run]
        return len(own) >= count and own

    return wait_for(found)


def gists(notifications):
    return [(each["type"], each["rule"], each["severity"]) for each in notifications]


def spike(raw):
    raw.store(*falling_loss(range(105), spike_at=100))


def blow_up(raw):
    """The NaN is grouped under the spike. Returns the notes that go back to the job."""
    raw.seq += 1
    parts = columns(*falling_loss(range(105, 110)), nan(110), nan(111))
    return raw.ask("batch", seq=raw.seq, parts=parts)["alerts"]


def test_a_graver_effect_is_announced_in_its_own_words_everywhere(lab, start):
    spike(raw := start())
    heard(lab.hook, raw.run, 1)
    (note,) = blow_up(raw)
    (alert,) = lab.client.alerts(raw.run)
    assert (alert["rule"], alert["trigger"]["rule"]) == ("loss_spike", "non_finite")
    assert (note["id"], note["rule"], note["step"]) == (alert["id"], "non_finite", 110)

    first, second = heard(lab.hook, raw.run, 2)
    (paged,) = heard(lab.pager, raw.run, 1)
    assert gists([first, second, paged]) == [
        ("alert.fired", "loss_spike", "warning"),
        ("alert.updated", "non_finite", "critical"),
        ("alert.fired", "non_finite", "critical"),
    ]
    for each in (alert, note, second, paged):
        assert each["message"].startswith("At step 110, `loss` was NaN")
        assert alert["cause"]["message"] in each["message"]
    line = command("layerwatch", "alerts", raw.run, "--url", lab.server.url).stdout
    assert "critical firing non_finite after loss_spike in " in line


def test_slack_heads_each_message_by_its_event(lab, start):
    spike(raw := start(project="chat"))
    wait_for(lambda: lab.slack.requests)
    blow_up(raw)
    raw.finish()
    wait_for(lambda: len(lab.slack.requests) == 3)
    assert [each.json["text"].partition(" in ")[0] for each in lab.slack.requests] == [
        "[warning] loss_spike",
        "[critical] non_finite",
        "[run ended] non_finite",
    ]


def test_alertmanager_gets_each_finding_and_keeps_those_of_a_run_that_stops(lab, start):
    def latest():
        own = [r.json for r in lab.manager.requests if r.json[0]["labels"]["run_id"] == raw.run]
        return {each["labels"]["alertname"]: each for each in (own[-1] if own else ())}

    spike(raw := start())
    blow_up(raw)
    posted = wait_for(lambda: len(latest()) == 2 and latest())
    severities = {name: each["labels"]["severity"] for name, each in posted.items()}
    assert severities == {"loss_spike": "warning", "non_finite": "critical"}
    assert not any("endsAt" in each for each in posted.values())
    raw.finish()
    ends = wait_for(lambda: latest()["non_finite"].get("endsAt"))
    assert ends[:16] > posted["non_finite"]["startsAt"][:16]


@pytest.mark.parametrize("silence", [{"rule": "loss_spike"}, {"severity": "warning"}])
def test_a_silence_for_the_cause_does_not_mute_a_graver_effect(lab, start, silence):
    raw = start()
    made = lab.client.silence(600, project=raw.project, **silence)
    spike(raw)
    assert [alert["silenced"] for alert in lab.client.alerts(raw.run)] == [True]
    blow_up(raw)
    assert [alert["silenced"] for alert in lab.client.alerts(raw.run)] == [False]
    assert gists(heard(lab.hook, raw.run, 1)) == [("alert.fired", "non_finite", "critical")]
    lab.client.end_silence(made["id"])
    assert gists(heard(lab.hook, raw.run, 2))[1] == ("alert.updated", "loss_spike", "warning")
    ids = [each.headers["webhook-id"] for each in lab.hook.requests]
    assert len(set(ids)) == len(ids)


def test_a_silence_for_an_effect_mutes_only_that(lab, start):
    raw = start()
    lab.client.silence(600, project=raw.project, rule="non_finite")
    spike(raw)
    blow_up(raw)
    raw.finish()
    assert gists(heard(lab.hook, raw.run, 2)) == [
        ("alert.fired", "loss_spike", "warning"),
        ("alert.resolved", "loss_spike", "warning"),
    ]


@pytest.mark.parametrize("how", ["acknowledged", "silenced"])
def test_a_layer_that_goes_wrong_later_is_news(lab, start, how):
    raw = start(LAYERS)
    lab.client.put_rule("loud", project=raw.project, above=5)
    if how == "silenced":
        lab.client.silence(600, project=raw.project, layer="a")
    raw.store(*(part(step, value, n) for step in (0, 1) for n, value in enumerate((9, 1))))
    (alert,) = lab.client.alerts(raw.run)
    if how == "acknowledged":
        heard(lab.hook, raw.run, 1)
        lab.client.acknowledge(alert["id"], "a is known")
    raw.store(*(part(step, 9, n) for step in (50, 51) for n in (0, 1)))
    latest = heard(lab.hook, raw.run, 1 + (how == "acknowledged"))[-1]
    assert (latest["id"], latest["layer"], latest["step"]) == (alert["id"], "b", 50)
    assert latest["acknowledged"] is None


def test_what_comes_in_a_runs_last_batch_is_announced_before_its_end(lab, start):
    spike(raw := start())
    heard(lab.hook, raw.run, 1)
    raw.store(nan(110), end={"outcome": "finished"})
    assert gists(heard(lab.hook, raw.run, 3))[1:] == [
        ("alert.updated", "non_finite", "critical"),
        ("alert.resolved", "non_finite", "critical"),
    ]


def test_a_fault_that_returns_has_its_own_words(lab, start):
    raw = start()
    for step in (5, 50):
        raw.store(nan(step))
        raw.store(part(step + 1))
    fired = [each for each in heard(lab.hook, raw.run, 4) if each["type"] == "alert.fired"]
    assert [(each["step"], each["message"][:10]) for each in fired] == [
        (5, "At step 5,"),
        (50, "At step 50"),
    ]
    (alert,) = lab.client.alerts(raw.run)
    assert (alert["since"], [each["step"] for each in alert["earlier"]]) == (5, [5])


def test_a_fault_that_keeps_returning_keeps_a_bounded_history(lab, start):
    (raw := start()).store(*(part(step) if step % 2 else nan(step) for step in range(100)))
    (alert,) = lab.client.alerts(raw.run)
    assert [each["step"] for each in alert["earlier"]] == [0, *range(80, 98, 2)]


def test_the_gravest_rank_words_the_alert(lab, start):
    series = [("train", "", "metric", "loss"), ("train", "fc", "output", "0")]
    first = start(series, rank=0, world_size=2)
    second = start(series, rank=1, world_size=2, run=first.run, project=first.project)
    first.store(part(0, series=1), part(1, 0.0, 1, infs=1, numel=2))
    second.store(nan(2))
    (alert,) = lab.client.alerts(first.run)
    assert (alert["severity"], alert["rank"]) == ("critical", 1)
    assert "`loss` was NaN" in alert["message"]


def test_a_new_critical_alert_overtakes_a_backlog(lab, start):
    # The first warning hangs and then fails, so the others pile up behind it.
    lab.stuck.answers.append(None)
    lab.client.put_rule("high", project="backlog", above=5)
    runs = [start(project="backlog") for _ in range(4)]
    runs[0].store(part(0, 9))
    wait_for(lambda: lab.stuck.requests)
    for raw in runs[1:3]:
        raw.store(part(0, 9))
    runs[3].store(nan(0))
    lab.stuck.closing.set()
    wait_for(lambda: len(lab.stuck.requests) == 5)
    order = [each.json["data"]["run_id"] for each in lab.stuck.requests]
    assert order == [runs[n].run for n in (0, 3, 0, 1, 2)]


def test_each_odd_request_and_a_shift_are_announced_as_themselves(lab, watch):
    model, numbers = nn.Sequential(nn.Flatten(), nn.Linear(64, 10)), itertools.count()
    lab.client.silence(600, project="service", rule="odd_input")

    def serve(count, change=lambda x: x):
        for number in itertools.islice(numbers, count):
            with run.label(f"r{number}"), torch.inference_mode():
                model(change(*drawn(1, digits()[0])))
        assert run.flush()

    told = []
    options = {"mode": "serve", "project": "service", "on_alert": told.append}
    run = watch(model, server=lab.server.address, **options)
    serve(600)
    # The second comes after the first has resolved, and the third while the second fires.
    for change, usual in (
        (lambda x: x * 255, 299),
        (torch.zeros_like, 49),
        (lambda x: x * 99, 299),
    ):
        serve(1, change)
        serve(usual)
    serve(200, lambda x: x * 255)
    alerts = lab.client.alerts(run.id)
    assert [(alert["rule"], alert["label"]) for alert in alerts] == [
        *(("odd_input", label) for label in ("r600", "r900", "r950")),
        ("input_shift", "r1250"),
    ]
    assert "blank at request `r900`" in alerts[1]["message"]
    assert {each.id for each in told} == {alert["id"] for alert in alerts}
    (sent,) = heard(lab.hook, run.id, 1)
    assert (sent["rule"], sent["label"]) == ("input_shift", "r1250")


def test_an_unused_head_does_not_absorb_a_layer_that_loses_its_gradient(watch, client):
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 2)
            self.spare, self.is_cut = nn.Linear(2, 2), False

        def forward(self, x):
            hidden = self.first(x)
            self.spare(output := self.second(hidden.detach() if self.is_cut else hidden))
            return output

    with watch(model := Network(), optimizer := sgd(model)) as run:
        train(model, optimizer, 90)
        model.is_cut = True
        train(model, optimizer, 80)
    found = [
        (a["severity"], a["layer"])
        for a in client.alerts(run.id)
        if a["rule"] == "missing_gradients"
    ]
    assert found == [("info", "spare"), ("warning", "first")]


def test_a_metric_that_is_always_nan_does_not_word_a_later_fault(watch, client):
    run = watch(mlp(), on_alert=(told := []).append)
    for step, loss in ((0, 1.0), (1, 1.0), (1000, math.nan)):
        run.set_step(step)
        run.log(precision=math.nan, loss=loss)
        assert run.flush()
    assert [(a["severity"], a["since"]) for a in client.alerts(run.id)] == [
        ("warning", 0),
        ("critical", 1000),
    ]
    assert told[1].message.startswith("At step 1000, `loss` was NaN")


def test_the_job_hears_each_finding_once_and_samples_densely_once_a_severity():
    told, dense = [], []
    inbox = Inbox(
        mock.Mock(current="run"), [told.append], "critical", lambda: dense.append(len(dense))
    )
    findings = [
        ("odd_input", "warning", 3),
        ("input_shift", "warning", 9),
        ("non_finite", "critical", 9),
    ]
    for rule, severity, step in findings * 2:
        inbox.receive(AlertNote(1, rule, severity, "firing", step, None, "It happened."))
    inbox.wait_for_callbacks(None)
    assert [(each.rule, each.severity, each.step) for each in told] == findings
    assert (len(dense), inbox.should_stop) == (2, True)
