"""A full disk, quotas, retention, compaction, backups, metrics and logs."""

import itertools
import json
import math
import random
import re
import shutil
import signal
import threading
from contextlib import suppress

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

import layerwatch
from layerwatch_server._config import _ConfigError, _parse
from tests.support.counting import impatient
from tests.support.servers import Server, command, wait_for
from tests.support.training import ROOT, mlp
from tests.support.wire import columns, part

pytestmark = pytest.mark.usefixtures(impatient.__name__)


def log(run, steps):
    for step in steps:
        run.set_step(step)
        run.log(value=step)


def values(client, run_id):
    return [(r["step"], r["numel"]) for r in client.records(run_id, tensor="value")]


def once_each(steps):
    return [(step, 1) for step in steps]


def fill_up(path, leaving=0):
    with path.open("wb", buffering=0) as file, suppress(OSError):
        while shutil.disk_usage(path).free > leaving:
            file.write(bytes(1 << 16))


@pytest.mark.parametrize("left", [4 << 20, 0])
def test_a_full_disk_stops_the_acknowledgements_until_there_is_room(
    small_disk, tmp_path, watch, left
):
    server = Server(small_disk / "data")
    server.log = tmp_path / "log"
    try:
        client, run = server.start().client, watch(mlp(), server=server.address)
        log(run, range(10))
        assert run.flush()
        fill_up(small_disk / "filler", left)
        log(run, range(10, 20))
        wait_for(lambda: client.health()["store_error"])
        assert not run.flush(0.5)
        health = client.health()
        assert (health["status"], "disk is full" in health["store_error"]) == ("degraded", True)
        assert values(client, run.id) == once_each(range(10))
        with suppress(layerwatch.QueryError):
            client.compact()
        (small_disk / "filler").unlink()
        assert run.flush()
        run.close()
        assert client.health()["status"] == "ok"
        client.compact()
        assert (values(client, run.id), client.alerts()) == (once_each(range(20)), [])
    finally:
        assert server.stop() == 0


def many(raw, steps, series):
    chance = random.Random(0)
    for first in range(0, steps, 50):
        own = range(first, first + 50)
        raw.store(*(part(s, chance.gauss(0, 1), n) for s in own for n in range(series)))


def outputs(count):
    return [("eval", f"layer.{n}", "statistic", "x") for n in range(count)]


def test_a_project_over_its_quota_waits_and_the_others_do_not(own_server, connect, watch, notices):
    own_server.configure("[storage]\nquota_gb = 0.0001\n[projects.free.storage]\nquota_gb = inf")
    client, big = own_server.start().client, connect(own_server)
    run = watch(mlp(), server=own_server.address)
    assert run.flush()
    big.open(outputs(100))
    big.store(
        *(part(s, 1.0, n) for s in range(50) for n in range(100)), end={"outcome": "finished"}
    )
    # Usage is counted anew only now and then.
    code = wait_for(lambda: connect(own_server).ask("hello", run="new", name="").get("code"))
    assert code == "over_quota"
    log(run, range(5))
    wait_for(lambda: not run.flush(0.1) and notices.warnings)
    assert not run.flush(0.5)
    (warning,) = notices.warnings
    assert "has used its quota of 0.0001 GB" in warning
    free = connect(own_server)
    free.open(outputs(100), project="free")
    many(free, 100, 100)
    assert [(p["name"], p["parts"], p["quota_bytes"]) for p in client.projects()] == [
        ("default", 5000, 100_000),
        ("free", 10_000, None),
    ]
    client.delete(big.run)
    assert run.flush()
    assert (values(client, run.id), client.run(run.id)["dropped"]) == (once_each(range(5)), {})
    run.close()


def folder_bytes(folder, pattern):
    with suppress(FileNotFoundError):
        return sum(path.stat().st_size for path in folder.glob(pattern))
    return math.inf


def test_compaction_and_deletion_return_disk_space(own_server, connect):
    client, raw = own_server.start().client, connect(own_server)
    raw.open(outputs(1000))
    many(raw, 150, 1000)
    recent = folder_bytes(own_server.data, "records.duckdb*")
    before = client.frames.records(raw.finish())
    # It needs no asking.
    wait_for(lambda: folder_bytes(own_server.data, "records.duckdb*") < recent / 3)
    assert client.frames.records(raw.run).equals(before)
    assert len(list(own_server.data.glob("segments/*/*"))) == 1
    client.delete(raw.run)
    wait_for(lambda: not list(own_server.data.glob("segments/*")))


def test_retention_is_off_by_default_and_keeps_extremes_and_alerts(own_server, connect):
    client, chance = own_server.configure("").start().client, random.Random(0)
    odd = {
        777: {"mean": 90.0},
        3333: {"min": -90.0},
        5555: {"zeros": 1},
        6001: {"histogram": {5: 1}},
    }
    parts = [
        part(s, chance.uniform(1, 2), n) | odd.get(s, {}) for s in range(8000) for n in range(2)
    ]
    parts[2 * 4444] = part(4444, 0.0, nans=1)
    old, live, other = runs = [connect(own_server) for _ in range(3)]
    for raw in runs:
        names = [("train", "", "metric", "value"), *outputs(1)]
        raw.open(names, project="other" if raw is other else "default")
        raw.store(*parts, end=None if raw is live else {"outcome": "finished"})
    before, alerts = client.frames.records(old.run), client.alerts(old.run)
    assert (len(before), [alert["step"] for alert in alerts]) == (16_000, [4444])
    assert client.projects()[0]["thin_after_days"] is None

    own_server.configure("[projects.default.storage]\nthin_after_days = 0")
    wait_for(lambda: client.run(old.run)["thinned"])
    after = client.frames.records(old.run)
    assert 2 * 128 < len(after) < 2 * 500
    assert len(after.merge(before)) == len(after)
    for extreme in ("min", "max"):
        fields = ["step", "mean", "min", "max", "l2", "zeros", "nans"]
        assert (
            after.groupby("kind")[fields]
            .agg(extreme)
            .equals(before.groupby("kind")[fields].agg(extreme))
        )
    assert {*odd, *range(4394, 4495)} <= set(after.step)
    assert client.alerts(old.run) == alerts
    assert [len(client.frames.records(raw.run)) for raw in (live, other)] == [16_000] * 2


@pytest.mark.parametrize(
    "line", ["quota_gb = -1", "quota_gb = nan", 'quota_gb = "5GB"', "quota = 1"]
)
def test_a_wrong_storage_setting_is_named(line):
    with pytest.raises(_ConfigError, match=r"`storage\.quota"):
        _parse(f"[storage]\n{line}".encode())


def test_a_backup_under_load_restores_and_the_job_goes_on(tmp_path, watch, connect, notices):
    server, stop = Server(tmp_path / "data", flags=["--auth"]), threading.Event()
    token, backup = server.token("admin", "*"), tmp_path / "back'up"
    client = layerwatch.Client(server.url, token)

    def keep_logging():
        for step in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            log(run, [step])
            run.flush(0.02)

    try:
        done, run = connect(server.start(), token), watch(mlp(), server=server.address, token=token)
        done.open()
        done.store(part(0, 0.0, nans=1), part(1))
        client.put_rule("own", above=1e9)
        client.compact()
        before = client.records(done.finish()), client.alerts(), client.rules()
        (job := threading.Thread(target=keep_logging)).start()
        try:
            wait_for(lambda: len(client.runs()) == 2 and values(client, run.id))
            command("layerwatch_server", "backup", backup, "--data", server.data)
        finally:
            stop.set()
            job.join()
        assert run.flush()
        server.stop(signal.SIGKILL)
        restoring = ("layerwatch_server", "restore", backup, "--data", server.data)
        assert "is not empty" in command(*restoring, code=1).stderr
        shutil.rmtree(server.data)
        command(*restoring)
        server.start()
        assert (client.records(done.run), client.alerts(), client.rules()) == before
        log(run, [10**6])
        run.close()
        *saved, last = values(client, run.id)
        assert (saved, last) == (once_each(range(len(saved))), (10**6, 1))
        assert (saved != [], client.run(run.id)["state"]) == (True, "finished")
        assert (
            httpx.post(
                f"{server.url}/operator/backup", json={"folder": str(tmp_path / "x")}
            ).status_code
            == 403
        )
    finally:
        server.stop()


def test_a_backup_of_a_stopped_server_and_a_damaged_one(own_server, connect, tmp_path):
    raw = connect(own_server.start())
    raw.open()
    raw.store(part(0))
    own_server.stop(signal.SIGKILL)

    def run(verb, folder, data, code=0):
        return command("layerwatch_server", verb, folder, "--data", data, code=code).stderr

    assert "inside the data folder" in run("backup", own_server.data / "b", own_server.data, 1)
    assert "not a data folder" in run("backup", tmp_path / "b", tmp_path / "typo", 1)
    run("backup", tmp_path / "b", own_server.data)
    own_server.data = tmp_path / "restored"
    run("restore", tmp_path / "b", own_server.data)
    assert len(own_server.start().client.records(raw.run)) == 1
    with (tmp_path / "b/control.sqlite").open("ab") as file:
        file.write(b"x")
    assert "control.sqlite is damaged" in run("restore", tmp_path / "b", tmp_path / "new", 1)
    assert list((tmp_path / "new").iterdir()) == []


def test_metrics_and_json_logs(tmp_path, connect):
    server, project = Server(tmp_path / "data", flags=["--log-format", "json"]), 'a"b\nc\x1b'
    try:
        raw = connect(server.start())
        raw.open(project=project)
        raw.store(part(0), part(1))
        assert raw.ask("batch", seq=2, parts=columns(part(-1)))["code"] == "malformed"
        server.client.rename(raw.run, "new")
        families = text_string_to_metric_families(httpx.get(f"{server.url}/metrics").text)
        found = {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}
    finally:
        server.stop()
    assert (
        found.items()
        >= {
            ("layerwatch_parts_stored_total",): 2,
            ("layerwatch_storing",): 1,
            ("layerwatch_refused_total", "malformed"): 1,
            ("layerwatch_project_parts", project): 2,
            ("layerwatch_http_requests_total", "change_run", "200"): 1,
        }.items()
    )
    manual = (ROOT / "docs/server.md").read_text()
    names = {re.sub("_(bucket|count|sum|created)$", "", key[0]) for key in found}
    names = {name.removesuffix("_total") for name in names if name.startswith("layerwatch_")}
    assert [name for name in names if f"`{name.removeprefix('layerwatch_')}" not in manual] == []
    events = list(map(json.loads, server.log.read_text().splitlines()))
    assert [each["level"] for each in events] == ["info", "warning", "info", "info"]
    assert (events[1]["code"], events[2]["method"], events[3]["event"]) == (
        "malformed",
        "PATCH",
        "stopped",
    )
