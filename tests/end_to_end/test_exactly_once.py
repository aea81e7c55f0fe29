"""Every acknowledged record is stored once, whatever is killed, cut or repeated."""

import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import layerwatch
from layerwatch._transport.connection import Connection
from tests.support.counting import METRICS, SEEDS, impatient, log_step, stored_steps
from tests.support.marks import full
from tests.support.ports import free_port
from tests.support.proxy import Proxy
from tests.support.servers import Server, command
from tests.support.training import finish, mlp, script

pytestmark = pytest.mark.usefixtures(impatient.__name__)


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


@pytest.mark.parametrize("access", ["private", *full("--no-auth", "--auth")])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_proxy_cuts_stalls_and_repeats(watch, tmp_path, seed, access):
    auth = access == "--auth"
    server = Server(tmp_path / "data", flags=["--auth"] * auth, is_private=access == "private")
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
