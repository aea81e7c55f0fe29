"""Every acknowledged record is stored once, wherever `kill -9` strikes the server."""

import random
import signal
import threading
import time
from contextlib import suppress

import numpy as np
import pytest

import layerwatch
from tests.support.counting import METRICS, SEEDS, impatient, log_step, stored_steps
from tests.support.training import mlp
from tests.support.wire import RawClient, columns, part

pytestmark = pytest.mark.usefixtures(impatient.__name__)


def keep_compacting(client, stop):
    while not stop.wait(0.05):
        with suppress(layerwatch.QueryError):
            client.compact()


@pytest.mark.parametrize("seed", SEEDS[:3])
def test_the_server_is_killed_at_random_points_of_ingest_and_compaction(watch, store_server, seed):
    chance, stop, step = random.Random(seed), threading.Event(), 0
    runs = [watch(mlp(), server=store_server.address) for _ in range(2)]
    compactor = threading.Thread(
        target=keep_compacting, args=(layerwatch.Client(store_server.url), stop)
    )
    compactor.start()
    try:
        for _ in range(2 if seed == 0 else 12):
            store_server.start()
            assert all(run.flush(60) for run in runs)
            killer = threading.Timer(chance.uniform(0.05, 1), store_server.stop, [signal.SIGKILL])
            killer.start()
            while killer.is_alive():
                for run in runs:
                    log_step(run, step)
                    run.flush(0.002)
                step += 1
    finally:
        stop.set()
        compactor.join()
    store_server.start()
    for run in runs:
        assert run.flush(60)
        assert stored_steps(store_server.client, run.id) == dict.fromkeys(range(step), METRICS)
        assert store_server.client.run(run.id)["dropped"] == {}
        run.close()


@pytest.mark.parametrize("seed", SEEDS[:3])
@pytest.mark.full
def test_large_commits_survive_kills_too(store_server, seed):
    """DuckDB writes these straight to its file, and not to its log."""
    chance, size = random.Random(seed), 20_000
    template, series = (
        columns(*(part(0, 1.0, n % 2000) for n in range(size))),
        [("eval", str(n), "statistic", "x") for n in range(2000)],
    )
    first, acknowledged = RawClient(store_server.address), 0
    first.socket.close()
    for is_last in (False, False, False, True):
        raw = RawClient(store_server.start().address)
        raw.stream = first.stream
        stored = raw.open(series, run=first.run)["seq"]
        assert stored >= acknowledged
        if not is_last:
            for seq in range(stored + 1, stored + 9):
                steps = (10 * seq + np.arange(size) // 2000).astype("<i8").tobytes()
                raw.send("batch", seq=seq, parts=template | {"step": steps})
            acknowledged = raw.receive()["seq"]
            time.sleep(chance.uniform(0, 0.3))
            store_server.stop(signal.SIGKILL)
        raw.socket.close()
    records = store_server.client.frames.records(first.run)
    assert (len(records), set(records.numel), set(records["mean"])) == (stored * size, {1}, {1})
