"""The detectors' processes may die or hang, and no finding is lost or told twice."""

import os
import secrets
import signal

import httpx
import psutil
import pytest

from tests.support.servers import Server, wait_for
from tests.support.wire import columns, falling_loss, part

CHECK = {"check": "mine", "state": "firing", "severity": "warning", "message": "No."}


@pytest.fixture
def server(tmp_path):
    own = Server(tmp_path / "data", flags=["--workers", "2"])
    own.constants["_ingest.held_replies._LONGEST_SECONDS"] = 1.0
    yield own
    own.stop()
    assert "Traceback" not in own.log.read_text()


def workers_of(server):
    """In the order in which they were started."""
    starters = psutil.Process(server.process.pid).children()
    found = [each for starter in starters for each in starter.children()]
    return sorted(found, key=lambda each: (each.create_time(), each.pid))


def begun(connect, server):
    (raw := connect(server)).open()
    raw.store(*falling_loss(range(100)))
    return raw


def rules_of(server, raw):
    return sorted((each["rule"], each["since"]) for each in server.client.alerts(raw.run))


def go_on(raw):
    """A spike that passes, a check that fails, and a failure."""
    raw.store(*falling_loss(range(100, 140), spike_at=105))
    raw.store(*falling_loss(range(140, 600)), checks=[CHECK | {"step": 590}])
    raw.store(*falling_loss(range(600, 1000)), end={"outcome": "failed", "detail": "Oops"})


@pytest.mark.parametrize("victim", ["worker", "starter too", "server too"])
def test_what_a_dead_worker_had_not_judged_is_judged_once(server, connect, victim):
    harmed, spared = begun(connect, server.start()), begun(connect, server)
    first, _ = workers_of(server)
    first.suspend()
    go_on(harmed)
    go_on(spared)
    expected = rules_of(server, spared)
    assert ("loss_spike", 105) in expected
    assert ("check_failed", 590) in expected
    assert rules_of(server, harmed) == []
    assert len(server.client.records(harmed.run)) == 1000
    if victim == "starter too":
        first.parent().kill()
    if victim == "server too":
        server.stop(signal.SIGKILL)
    first.kill()
    if victim == "server too":
        server.start()
    wait_for(lambda: rules_of(server, harmed) == expected)
    told = [server.client.alerts(each.run) for each in (harmed, spared)]
    assert [x["message"] for x in told[0]] == [x["message"] for x in told[1]]


def test_a_worker_that_hangs_is_replaced_and_its_detectors_remember(server, connect):
    server.constants["_alerting.workers.pool._HUNG_SECONDS"] = 2.0
    raw = begun(connect, server.start())
    (worker,) = workers_of(server)
    worker.suspend()
    raw.store(*falling_loss(range(100, 110), spike_at=101))
    wait_for(lambda: rules_of(server, raw) == [("loss_spike", 101)])
    assert not worker.is_running()
    assert "layerwatch_workers_died_total 1.0" in httpx.get(f"{server.url}/metrics").text


def test_a_batch_that_kills_each_worker_is_passed_over(server, connect):
    server.constants["_alerting.steps.Reading"] = die
    (raw := connect(server.start())).open(
        [("train", "", "signal", "loss"), ("train", "", "metric", "x")]
    )
    raw.store(part(0), part(1, series=1))
    wait_for(lambda: "learnt anew" in str(server.client.health()["rule_errors"]))
    raw.store(part(2, 0.0, 1, nans=1), part(3, series=1))
    wait_for(lambda: rules_of(server, raw) == [("non_finite", 2)])


def die(*arguments):
    os.kill(os.getpid(), signal.SIGKILL)


def test_ranks_catch_up_together_and_are_compared_across_workers(server, connect):
    run, ranks = secrets.token_hex(8), [connect(server.start()), connect(server)]
    for rank, raw in enumerate(ranks):
        raw.open([("train", "a", "param", "weight")], run=run, rank=rank, world_size=2, launch=run)
    for step in range(0, 80, 10):
        for worker in workers_of(server) if step == 10 else ():
            worker.kill()
        for rank, raw in enumerate(ranks):
            raw.store(part(step, 1 + rank * (step >= 20) / 100))
    wait_for(lambda: rules_of(server, raw) == [("rank_difference", 20)])
    assert len(workers_of(server)) == 2


def test_the_workers_end_with_a_server_that_is_killed(server, connect):
    (raw := connect(server.start())).open()
    raw.send("batch", seq=1, parts=columns(part(0)))
    raw.receive()
    family = psutil.Process(server.process.pid).children(recursive=True)
    server.stop(signal.SIGKILL)
    wait_for(lambda: all(not x.is_running() or x.status() == psutil.STATUS_ZOMBIE for x in family))
    assert len(family) == 2
