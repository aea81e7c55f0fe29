"""A release's alerts, acknowledgements, rules, deliveries and detector state carry on."""

import itertools
import json
import sqlite3
import tarfile
from contextlib import closing

import msgpack
import pytest

from layerwatch_server._alerting import state_codec
from layerwatch_server._alerting.detectors import DETECTORS
from layerwatch_server._alerting.monitor import _State
from layerwatch_server._alerting.user_rule import UserRule
from tests.releases.record_alerts import DESTINATION, greeted
from tests.releases.test_releases import RELEASES, as_then, with_ended_alerts
from tests.support.receivers import Receiver
from tests.support.servers import Server, wait_for
from tests.support.wire import part


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def folder(request, tmp_path):
    with tarfile.open(request.param / "alerts.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def test_every_field_of_the_detectors_state_is_read(folder):
    def assert_whole(saved, kind):
        then, now = (
            msgpack.unpackb(each, strict_map_key=False)
            for each in (saved, state_codec.encode(state_codec.decode(saved, kind)))
        )
        # Each batch says anew how its series are split.
        then.pop("shards", None)
        assert as_then(now, then) == then, kind

    with closing(sqlite3.connect(folder / "data/control.sqlite")) as control:
        states = [state for (state,) in control.execute("SELECT state FROM monitors")]
    names = set()
    for state in states:
        assert_whole(state, _State)
        for name, saved in state_codec.decode(state, _State).detectors.items():
            assert_whole(saved, DETECTORS.get(name, UserRule))
            names.add(name)
    assert names >= {"big", "odd_input", "output_shift", "activation_jump", "non_finite"}


def test_alerts_carry_on(folder, connect):
    then, hook = json.loads((folder / "answers.json").read_text()), Receiver()
    server = Server(folder / "data").configure(DESTINATION.format(url=hook.url))
    try:
        client = server.start().client
        for name in ("rules", "detectors"):
            now = {each["name"]: each.get("settings", each) for each in getattr(client, name)()}
            assert now.items() >= {e["name"]: e.get("settings", e) for e in then[name]}.items()
        # A day after it was recorded, the failed run's alerts end too.
        for run in ("live", "trained", "served", "finished"):
            own = [alert | {"resolved": None} for alert in then["alerts"] if alert["run_id"] == run]
            own = with_ended_alerts(own) if run == "finished" else own
            assert as_then([a | {"resolved": None} for a in client.alerts(run)], own) == own
        grouped, big = sorted(client.alerts("live"), key=lambda each: each["rule"] == "big")
        assert [each["note"] for each in big["acknowledgements"]] == ["first", "second"]
        assert big["acknowledgements"][1]["time"] == big["acknowledged"]
        assert (grouped["cause"]["severity"], grouped["effects"][0]["separate"]) == (
            "warning",
            True,
        )
        logged = itertools.islice(client.follow_alerts(after=0), client._last_event())
        counts = [
            len(e["alert"]["acknowledgements"]) for e in logged if e["alert"]["id"] == big["id"]
        ]
        assert counts == [0, 1, 2]

        # The job goes on under an edited rule, and nothing that was told is told again.
        raw = greeted(connect(server), "live")
        client.put_rule("big", tensor="size", above=7)
        raw.seq = 2
        raw.store(part(112, 0.0, nans=1), part(112, 9, 1))
        edited = client.alert(big["id"])
        assert (edited["expected"], edited["acknowledged"]) == (7, big["acknowledged"])
        assert len(client.alerts("live")) == 2
        raw.store(part(113, 0.0, nans=1), part(113, 1, 1), part(114, 0.0, nans=1))

        def sent():
            bodies = [each.json for each in hook.requests]
            return [(b["type"], b["data"]["id"]) for b in bodies if b["data"]["run_id"] != "failed"]

        assert wait_for(sent) == [("alert.resolved", big["id"])]
        assert client.health()["rule_errors"] == {}
    finally:
        hook.close()
        assert server.stop() == 0
