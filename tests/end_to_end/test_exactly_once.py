"""Every acknowledged record is stored once, whatever is killed, cut or repeated."""

import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np
import pytest

import layerwatch
from layerwatch._transport import link
from layerwatch._transport.connection import Connection
from layerwatch_proto import limits
from tests.support.proxy import Proxy
from tests.support.servers import Server, command, free_port
from tests.support.training import finish, mlp, script
from tests.support.wire import RawClient, columns, part

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 5))]
METRICS = 40


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr(link, "_FIRST_PATIENCE", 0.5)
    monkeypatch.setattr(link, "_LONGEST_PATIENCE", 1.0)
    monkeypatch.setattr(limits, "HEARTBEAT_SECONDS", 0.5)
    monkeypatch.setattr(limits, "LOST_AFTER_SECONDS", 4.0)


def log_step(run, step):
    run.set_step(step)
    run.log({f"m{number}": step + number / 64 for number in range(METRICS)})


def stored_steps(client, run_id):
    """A record that was stored twice would merge, and have two elements."""
    records = client.frames.records(run_id)
    assert (records.numel == 1).all()
    assert (records["mean"] == records.step + records.tensor.str[1:].astype(int) / 64).all()
    assert client.run(run_id)["attempt"] == 0
    return records.groupby("step").size().to_dict()


def keep_compacting(client, stop):
    while not stop.wait(0.05):
        with suppress(layerwatch.QueryError):
            client.compact()


@pytest.mark.parametrize("seed", SEEDS)
def test_the_server_is_killed_at_random_points_of_ingest_and_compaction(watch, own_server, seed):
    chance, stop, step = random.Random(seed), threading.Event(), 0
    runs = [watch(mlp(), server=own_server.address) for _ in range(2)]
    compactor = threading.Thread(
        target=keep_compacting, args=(layerwatch.Client(own_server.url), stop)
    )
    compactor.start()
    try:
        for _ in range(4 if seed == 0 else 12):
            own_server.start()
            assert all(run.flush(60) for run in runs)
            killer = threading.Timer(chance.uniform(0.05, 1), own_server.stop, [signal.SIGKILL])
            killer.start()
            while killer.is_alive():
                for run in runs:
                    log_step(run, step)
                    run.flush(0.002)
                step += 1
    finally:
        stop.set()
        compactor.join()
    own_server.start()
    for run in runs:
        assert run.flush(60)
        assert stored_steps(own_server.client, run.id) == dict.fromkeys(range(step), METRICS)
        assert own_server.client.run(run.id)["dropped"] == {}


JOB = """
    import itertools, sys, torch, layerwatch
    run = layerwatch.watch(torch.nn.ReLU(), id=sys.argv[1], server=sys.argv[2])
    for step in itertools.count():
        run.set_step(step)
        run.log({f"m{number}": step + number / 64 for number in range(40)})
        print(step, run.flush(0.01 if step % 8 else 0.3), flush=True)
"""


@pytest.mark.parametrize("seed", SEEDS)
def test_clients_are_killed_at_random_points(own_server, spool, seed):
    chance = random.Random(seed)
    own_server.start()
    jobs = {name: script(JOB, name, own_server.address) for name in "ab"}
    for job in jobs.values():
        while "True" not in job.stdout.readline():
            assert job.poll() is None
    # One dies while it is being acknowledged, and the other while its spool grows.
    time.sleep(chance.uniform(0.1, 1))
    jobs["a"].kill()
    own_server.process.send_signal(signal.SIGSTOP)
    time.sleep(chance.uniform(2, 3))
    jobs["b"].kill()
    own_server.process.send_signal(signal.SIGCONT)
    assert list(spool.glob("*.spool"))

    # The upload is killed too, and then runs twice at once.
    upload = [sys.executable, "-m", "layerwatch", "sync"]
    with subprocess.Popen(upload) as first:
        time.sleep(chance.uniform(0.3, 0.8))
        first.kill()
    with ThreadPoolExecutor() as pool:
        list(pool.map(command, ["layerwatch"] * 2, ["sync"] * 2))
    for name, job in jobs.items():
        lines = [line.split() for line in finish(job, -signal.SIGKILL)[0].splitlines()]
        # A flush that had time, whether it succeeded or not, left its records somewhere safe.
        safe = [int(line[0]) for line in lines if line[-1] == "True" or int(line[0]) % 8 == 0]
        counts = stored_steps(own_server.client, name)
        assert list(counts) == list(range(len(counts)))
        assert all(counts[step] == METRICS for step in range(max(safe, default=0) + 1))
    assert not list(spool.glob("*.spool"))


def test_zeromqs_own_heartbeats_stay_off():
    """With them, the longer runs of the next test die of an assertion inside libzmq."""
    with closing(Connection(f"tcp://127.0.0.1:{free_port()}", None)) as connection:
        assert connection.socket.heartbeat_ivl == 0


@pytest.mark.parametrize("auth", [False, True])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_proxy_cuts_stalls_and_repeats(watch, tmp_path, seed, auth):
    server = Server(tmp_path / "data", flags=["--auth"] * auth)
    token = server.token("write", "*") if auth else None
    try:
        with Proxy(server.start().ingest_port, seed, odds=0.1) as proxy:
            run, step = watch(mlp(), server=proxy.address, token=token), 0
            kinds = ("cut", "stalled", "repeated", "replayed")
            while min(proxy.faults[kind] for kind in kinds) < (3 if seed == 0 else 12):
                log_step(run, step)
                run.flush(0.05)
                step += 1
            proxy.odds = 0
            assert run.flush(90)
            run.close()
        client = layerwatch.Client(server.url, token)
        assert stored_steps(client, run.id) == dict.fromkeys(range(step), METRICS)
        assert client.run(run.id)["dropped"] == {}
    finally:
        server.stop()


@pytest.mark.parametrize("seed", SEEDS)
def test_large_commits_survive_kills_too(own_server, seed):
    """DuckDB writes these straight to its file, and not to its log."""
    chance, size = random.Random(seed), 20_000
    template, series = (
        columns(*(part(0, 1.0, n % 2000) for n in range(size))),
        [("eval", str(n), "statistic", "x") for n in range(2000)],
    )
    first, acknowledged = RawClient(own_server.address), 0
    first.socket.close()
    for is_last in (False, False, False, True):
        raw = RawClient(own_server.start().address)
        raw.stream = first.stream
        stored = raw.open(series, run=first.run)["seq"]
        assert stored >= acknowledged
        if not is_last:
            for seq in range(stored + 1, stored + 9):
                steps = (10 * seq + np.arange(size) // 2000).astype("<i8").tobytes()
                raw.send("batch", seq=seq, parts=template | {"step": steps})
            acknowledged = raw.receive()["seq"]
            time.sleep(chance.uniform(0, 0.3))
            own_server.stop(signal.SIGKILL)
        raw.socket.close()
    records = own_server.client.frames.records(first.run)
    assert (len(records), set(records.numel), set(records["mean"])) == (stored * size, {1}, {1})
