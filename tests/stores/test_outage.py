"""While ClickHouse is down nothing is acknowledged, and afterwards nothing is missing."""

import random
import signal
import threading

import pytest

import layerwatch
from tests.support.clickhouse_http import PASSWORD, StandIn
from tests.support.counting import METRICS, impatient, log_step, stored_steps
from tests.support.marks import full
from tests.support.ports import free_port
from tests.support.servers import wait_for
from tests.support.training import mlp

pytestmark = pytest.mark.usefixtures(impatient.__name__)


@pytest.fixture
def clickhouse(tmp_path, own_server):
    running = StandIn(tmp_path / "clickhouse", free_port()).start()
    own_server.flags += ["--store", running.url]
    own_server.start()
    yield running
    running.kill()
    assert own_server.stop() == 0
    assert PASSWORD[:6] not in own_server.log.read_text()


def status(server):
    return server.client.health()["status"]


@pytest.mark.parametrize("how", ["killed", *full("hung")])
def test_the_health_says_so_with_no_run_sending(own_server, clickhouse, watch, notices, how):
    client, run = own_server.client, watch(mlp(), server=own_server.address)
    log_step(run, 0)
    assert run.flush()
    clickhouse.kill() if how == "killed" else clickhouse.process.send_signal(signal.SIGSTOP)
    wait_for(lambda: status(own_server) == "degraded")
    assert client.health()["store_error"] == "the server cannot reach ClickHouse"
    log_step(run, 1)
    wait_for(lambda: any("cannot reach ClickHouse" in warning for warning in notices.warnings))
    assert not run.flush(0.5)
    assert client.run(run.id)["state"] == "running"
    with pytest.raises(layerwatch.QueryError, match="cannot be read now"):
        client.records(run.id)
    clickhouse.start() if how == "killed" else clickhouse.process.send_signal(signal.SIGCONT)
    assert run.flush(60)
    assert (status(own_server), stored_steps(client, run.id)) == ("ok", {0: METRICS, 1: METRICS})


@pytest.mark.full
@pytest.mark.parametrize("seed", range(3))
def test_it_is_killed_at_random_points_of_commits(own_server, clickhouse, watch, seed):
    chance, step = random.Random(seed), 0
    client, run = own_server.client, watch(mlp(), server=own_server.address)
    for _ in range(3 if seed == 0 else 8):
        assert run.flush(60)
        killer = threading.Timer(chance.uniform(0.1, 1), clickhouse.kill)
        killer.start()
        while killer.is_alive():
            log_step(run, step)
            run.flush(0.002)
            step += 1
        wait_for(lambda: status(own_server) == "degraded")
        clickhouse.start()
    assert run.flush(60)
    assert stored_steps(client, run.id) == dict.fromkeys(range(step), METRICS)
    assert (client.run(run.id)["dropped"], client.alerts()) == ({}, [])
    assert client.health()["rule_errors"] == {}
