"""What the server has not acknowledged waits on disk, and `layerwatch sync` uploads it."""

import os
import shutil
import signal
import socket
import subprocess
import time

import pytest
import torch

from layerwatch._cli import sync as sync_module
from layerwatch._transport import link, spool_format
from layerwatch._transport import spool as spool_module
from tests.support.marks import full
from tests.support.ports import free_port
from tests.support.proxy import Proxy
from tests.support.servers import command, wait_for
from tests.support.training import (
    assert_training_unchanged,
    mlp,
    sgd,
    steps_of,
    train,
    without_signals,
)


@pytest.fixture(autouse=True)
def _small_files(monkeypatch):
    monkeypatch.setattr(spool_module, "_FILE_BYTES", 0)


def sync(server, *flags, **options):
    return command("layerwatch", "sync", "--server", server.address, *flags, **options)


def log(run, steps, value=None, metrics=1):
    """Each step is a batch of its own."""
    for step in steps:
        run.set_step(step)
        run.log({f"m{number}": step if value is None else value for number in range(metrics)})
        run.flush(5 if run._sender.destination.address is None else 0.01)


def values(client, run):
    return [(r["step"], r["numel"], r["mean"]) for r in client.records(run.id, tensor="m0")]


def once_each(steps):
    return [(step, 1, step) for step in steps]


def test_an_offline_run_arrives_as_a_live_one_would(watch, server, spool, notices, tmp_path):
    runs = []
    for address in (server.address, "offline"):
        torch.manual_seed(0)
        model = mlp()
        with watch(model, optimizer := sgd(model), server=address, config={"lr": 1}) as run:
            train(model, optimizer, 25, run)
            assert run.flush() == (address != "offline")
        runs.append(run.id)
    (warning,) = notices.warnings
    assert "offline" in warning
    assert f"wait in {spool}: `layerwatch sync` uploads them" in warning
    shutil.copytree(spool, tmp_path / "copy")

    assert f"({runs[1]})" in sync(server).stdout
    assert not list(spool.iterdir())
    assert "Nothing to upload" in sync(server).stdout
    sync(server, "--spool", tmp_path / "copy")

    def without_times(run):
        return [record | {"time": 0} for record in without_signals(server.client.records(run))]

    assert without_times(runs[1]) == without_times(runs[0]) != []
    assert server.client.layers(runs[1]) == server.client.layers(runs[0])
    shown = server.client.run(runs[1])
    assert (shown["state"], shown["config"], shown["attempt"]) == ("finished", {"lr": 1}, 0)


def test_a_healthy_run_leaves_nothing(watch, spool):
    with watch(mlp()) as run:
        log(run, range(20))
    assert not list(spool.glob("*"))


def test_a_job_that_ended_in_an_outage_goes_to_its_own_server(watch, own_server, spool):
    run = watch(mlp(), server=own_server.address)
    log(run, range(30))
    run.close(timeout=0)
    own_server.start()
    command("layerwatch", "sync")
    assert values(own_server.client, run) == once_each(range(30))
    assert own_server.client.run(run.id)["state"] == "finished"


def test_a_server_that_does_not_answer_is_one_line_and_loses_nothing(
    watch, spool, monkeypatch, capsys
):
    monkeypatch.setattr(sync_module, "_NO_ANSWER_SECONDS", 0.2)
    with watch(mlp(), server="offline") as run:
        log(run, range(3))
    before = sorted(spool.iterdir())
    assert not sync_module.sync_all(f"tcp://127.0.0.1:{free_port()}", None, None)
    (line,) = capsys.readouterr().err.splitlines()
    assert "stays in the spool" in line
    assert "does not answer" in line
    assert sorted(spool.iterdir()) == before
    assert "ingest address" in command("layerwatch", "sync", "--server", "http://x", code=2).stderr


def test_syncing_beside_a_running_offline_job(watch, own_server, spool):
    own_server.configure("[detectors.run_lost]\nseconds = 1").start()
    run = watch(mlp(), server="offline")
    log(run, range(50))
    assert len(list(spool.glob("*.spool"))) > 2
    assert "still be running" in sync(own_server).stdout
    assert len(list(spool.glob("*.spool"))) == 1
    assert values(own_server.client, run) == once_each(range(50))
    log(run, range(50, 60))
    wait_for(lambda: time.time() - own_server.client.run(run.id)["last_seen"] > 2.5)
    assert own_server.client.alerts() == []
    run.close()
    sync(own_server)
    assert values(own_server.client, run) == once_each(range(60))
    assert (own_server.client.run(run.id)["dropped"], list(spool.iterdir())) == ({}, [])


def test_a_job_goes_on_after_its_backlog_was_uploaded_for_it(watch, server):
    with Proxy(free_port()) as proxy:
        run = watch(mlp(), server=proxy.address)
        log(run, range(50))
        sync(server)
        log(run, range(50, 60))
        proxy._port = server.ingest_port
        assert run.flush()
        run.close()
    assert values(server.client, run) == once_each(range(60))
    assert server.client.run(run.id)["dropped"] == {}


def test_an_earlier_attempt_that_arrives_later_does_not_hide_the_resumed_run(watch, server):
    with watch(mlp(), server="offline", config={"try": 1}) as first:
        log(first, range(6), value=1)
    second = watch(mlp(), id=first.id, start_step=4, config={"try": 2})
    log(second, range(4, 8), value=2)
    assert second.flush()
    sync(server)
    second.set_step(8)
    second.log(m0=float("nan"))
    second.close()
    records = server.client.records(first.id, tensor="m0", max_step=7)
    assert [(r["attempt"], r["mean"]) for r in records] == [(0, 1)] * 4 + [(1, 2)] * 4
    assert server.client.run(first.id)["config"] == {"try": 2}
    assert [alert["attempt"] for alert in server.client.alerts(first.id)] == [1]


def positions(data):
    """Where each batch's entry begins, by its step."""
    entries = [each for each in spool_format.unpack(data) if each.records]
    return {each.first_step: data.index(spool_format.pack(each)) for each in entries}


@pytest.mark.parametrize("damage", ["torn tail", "garbage", "flipped batch", "flipped head"])
def test_damage_costs_only_what_it_touches(watch, server, spool, monkeypatch, damage):
    monkeypatch.setattr(spool_module, "_FILE_BYTES", 1 << 20)
    with watch(mlp(), server="offline") as run:
        log(run, range(10))
    (path,) = spool.glob("*.spool")
    data = bytearray(path.read_bytes())
    starts, lost = positions(data), {"torn tail": [9], "flipped batch": [4]}.get(damage, [])
    if damage == "torn tail":
        del data[starts[9] + 100 :]
    elif damage == "garbage":
        data += bytes(range(256)) + bytes(4096)
    else:
        data[starts[4] + 100 if lost else 150] ^= 1
    path.write_bytes(data)
    sync(server)
    assert values(server.client, run) == once_each(s for s in range(10) if s not in lost)
    gaps = [(g["reason"], g["first_step"], g["records"]) for g in server.client.run(run.id)["gaps"]]
    assert gaps == [("damaged in the spool", step, 1) for step in lost]


def test_a_missing_file_becomes_a_gap(watch, server, spool):
    with watch(mlp(), server="offline") as run:
        log(run, range(60))
    path = sorted(spool.glob("*.spool"))[1]
    lost = positions(path.read_bytes())
    path.unlink()
    sync(server)
    assert values(server.client, run) == once_each(s for s in range(60) if s not in lost)
    (gap,) = server.client.run(run.id)["gaps"]
    assert gap["first_step"] <= min(lost) <= max(lost) <= gap["last_step"]


def test_a_later_versions_spool_is_left_alone(watch, server, spool, monkeypatch):
    monkeypatch.setattr(spool_format, "VERSION", 2)
    with watch(mlp(), server="offline") as run:
        log(run, range(2))
    assert "upgrade layerwatch" in sync(server, code=1).stderr
    assert list(spool.glob("*.spool"))


def stored_and_dropped(client, run):
    return len(client.records(run.id)), client.run(run.id)["dropped"]


def test_past_its_cap_records_are_dropped_and_counted(watch, server, spool, notices):
    with watch(mlp(), server="offline", spool_bytes=100_000) as run:
        log(run, range(100), metrics=30)
    assert 90_000 < sum(path.stat().st_size for path in spool.iterdir()) < 120_000
    sync(server)
    stored, dropped = stored_and_dropped(server.client, run)
    assert dropped == {"spool full": 3000 - stored} != {"spool full": 0}
    assert sum("dropping records" in warning for warning in notices.warnings) == 1


@pytest.mark.parametrize("fault", ["full", *full("read-only", "not a folder")])
def test_a_disk_that_fails_costs_counted_drops(
    watch, own_server, small_disk, monkeypatch, notices, fault
):
    monkeypatch.setenv("LAYERWATCH_DIR", str(small_disk))
    if fault == "read-only":
        subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    else:
        (small_disk / ("filler" if fault == "full" else "spool")).write_bytes(bytes(62 << 20))
    options = {"server": own_server.address, "queue_bytes": 50_000}
    assert_training_unchanged(watch, mlp, lambda m, o: train(m, o, 5), **options).close(0.1)
    assert "records are lost, since" in notices.warnings[-1]
    run = watch(mlp(), **options)
    log(run, range(40), metrics=30)
    own_server.start()
    assert run.flush()
    stored, dropped = stored_and_dropped(own_server.client, run)
    assert dropped == {"queue full": 1200 - stored} != {"queue full": 0}
    assert any("dropping" in w and "spool cannot be used" in w for w in notices.warnings)


def test_live_records_overtake_a_backlog_and_the_alerts_keep_their_order(
    watch, own_server, monkeypatch
):
    monkeypatch.setattr(link, "_IN_FLIGHT_BYTES", 20_000)
    client = own_server.client
    with Proxy(own_server.ingest_port, bytes_per_second=30_000) as proxy:
        run = watch(mlp(), server=proxy.address, queue_bytes=50_000)
        log(run, range(200), metrics=100)
        log(run, [200], value=float("nan"))
        own_server.start()
        wait_for(lambda: run._sender._streams[0].has_been_welcomed)
        log(run, [201, 202], value=float("nan"))
        wait_for(lambda: client.records(run.id, min_step=202))
        assert client.records(run.id, min_step=150, max_step=200) == []
        assert client.run(run.id)["last_step"] == 202

        # The server remembers which batches came early.
        own_server.stop(signal.SIGKILL)
        own_server.start()
        proxy.bytes_per_second = None
        assert run.flush(60)
        run.close()
    records = client.records(run.id, tensor="m0")
    assert (steps_of(records), {r["numel"] for r in records}) == (list(range(203)), {1})
    assert [(a["rule"], a["step"]) for a in client.alerts(run.id)] == [("non_finite", 200)]
    assert client.run(run.id)["dropped"] == {}


def test_another_machines_lock_proves_nothing(watch, server, spool, monkeypatch):
    monkeypatch.setattr(spool_module, "_FILE_BYTES", 1 << 20)
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(socket, "gethostname", lambda: "another-node")
        run = watch(mlp(), server="offline")
    log(run, range(3))
    (lock,), (path,) = spool.glob("*.lock"), spool.glob("*.spool")
    lock.unlink()
    sync(server)
    assert path.exists()
    os.utime(path, (0, 0))
    sync(server)
    log(run, [3])
    run.close()
    sync(server)
    assert (values(server.client, run), list(spool.iterdir())) == (once_each(range(4)), [])
