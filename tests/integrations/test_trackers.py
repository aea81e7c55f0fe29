"""A run beside W&B, in its offline mode, and beside a real MLflow server."""

import json
import os
import socket
import struct
import subprocess
import sys
import textwrap
from contextlib import suppress

import httpx
import psutil
import pytest
from wandb.proto.wandb_internal_pb2 import Record

import layerwatch
from tests.support.faults import STEP
from tests.support.launchers import execute, quiet_trackers
from tests.support.ports import free_port
from tests.support.servers import wait_for
from tests.support.training import mlp

TRAINING = """
    import random, sys, time, torch, layerwatch
    from tests.support import faults
    def train(each_step=lambda step: None, **options):
        torch.manual_seed(0)
        random.seed(0)
        model = faults.Model()
        optimizer = faults.adam(model)
        with layerwatch.watch(model, optimizer, server=sys.argv[1], **options) as run:
            for step in range(faults.STEP + 1):
                where = "forward" if step == faults.STEP else None
                faults.loss_of(model, step, where, faults.factors(1e4)).backward()
                optimizer.step()
                optimizer.zero_grad()
                if step == 20:
                    run.flush()
                    outputs = run.dataframe(kind="output").query("step == 20")
                    rms = outputs.l2 / outputs.numel**0.5
                each_step(step)
        facts = run.id, rms.max(), outputs.layer[rms.idxmax()], random.random()
        print(__import__("json").dumps(facts))
"""


@pytest.fixture
def program(server, tmp_path):
    """Each training's id, its largest output and that layer, and a random number from after it."""

    def run(source, **environment):
        text = textwrap.dedent(TRAINING) + textwrap.dedent(source)
        environment |= quiet_trackers(tmp_path)
        done = execute(sys.executable, "-c", text, server.address, **environment)
        lines = [each for each in done.output.splitlines() if each.startswith("[")]
        return list(map(json.loads, lines)), [x for x in done.said if " alert " not in x]

    return run


def wandb_records(folder):
    """Its file is a LevelDB log, after a header of 7 bytes."""
    (path,) = folder.glob("wandb/offline-run-*/*.wandb")
    data, at, pieces = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) in range(1, 7):
            at += left
            continue
        size, kind = struct.unpack_from("<HB", data, at + 4)
        pieces, at = pieces + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def as_dict(items):
    return {each.key or "/".join(each.nested_key): json.loads(each.value_json) for each in items}


def test_wandb_gets_the_link_the_alert_and_a_summary(program, server, tmp_path):
    (unasked, told), said = program("""
        import wandb
        wandb.init(id="theirs")
        train()
        train(lambda step: wandb.log({"own": step}), tracker="wandb")
        wandb.finish()
    """)
    run, largest, layer, chance = told
    assert (said, chance) == ([], unasked[3])
    records = list(wandb_records(tmp_path))
    summary = as_dict(item for each in records for item in each.summary.update)
    assert summary["layerwatch/url"] == f"{server.url}/#/runs/{run}"
    assert summary["layerwatch/output_rms/max_layer"] == layer
    (alert,) = [each.alert for each in records if each.HasField("alert")]
    assert (alert.title, alert.level) == (f"layerwatch: explosion at step {STEP}", "WARN")
    assert "blocks.1" in alert.text

    rows = [as_dict(each.history.item) for each in records if each.HasField("history")]
    assert [(row["_step"], row["own"]) for row in rows if "own" in row] == [
        (step, step) for step in range(STEP + 1)
    ]
    (ours,) = [row for row in rows if row.get("layerwatch/step") == 20]
    assert ours["layerwatch/output_rms/max"] == pytest.approx(largest)
    assert server.client.run(run)["links"] == {"wandb": "theirs"}
    assert server.client.run(unasked[0])["links"] == {}
    assert unasked[0] not in str(summary)


@pytest.fixture
def mlflow_url(tmp_path):
    port = free_port()
    command = [sys.executable, "-m", "mlflow", "server", "--port", str(port), "--workers", "1"]
    environment = os.environ | quiet_trackers(tmp_path)
    environment["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"
    with (tmp_path / "mlflow.log").open("w") as log:
        process = subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=log, stderr=log)

    def is_up():
        assert process.poll() is None, (tmp_path / "mlflow.log").read_text()
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/health").is_success

    try:
        wait_for(is_up, 200)
        yield f"http://127.0.0.1:{port}"
    finally:
        for each in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.kill()
        process.wait()


def test_mlflow_gets_the_link_the_alert_and_a_summary(program, server, mlflow_url):
    """Its run begins only after `watch`, and its address holds a password."""
    ((run, largest, layer, _),), _ = program(
        """
        import mlflow
        train(lambda step: step or mlflow.start_run(), tracker="mlflow")
        mlflow.end_run()
        run = layerwatch.watch(faults.Model(), server=sys.argv[1], id="brief", tracker="mlflow")
        run.flush()
        mlflow.start_run()
        run.close()
        """,
        MLFLOW_TRACKING_URI=mlflow_url.replace("//", "//user:hunter2@"),
    )
    assert "mlflow" in server.client.run("brief")["links"]
    place, _, theirs = server.client.run(run)["links"]["mlflow"].rpartition("/")
    assert place == f"{mlflow_url}/#/experiments/0/runs"

    def stored(route, **query):
        url = f"{mlflow_url}/api/2.0/mlflow/{route}"
        return httpx.get(url, params={"run_id": theirs, **query}).json()

    def tags():
        found = {x["key"]: x["value"] for x in stored("runs/get")["run"]["data"]["tags"]}
        return found if any("layerwatch.alert" in key for key in found) else None

    found = wait_for(tags, 90)
    (alert,) = [each for each in server.client.alerts(run) if each["rule"] == "explosion"]
    assert found[f"layerwatch.alert.{alert['id']}"].startswith("warning explosion: At step 23")
    assert found["layerwatch.url"] == f"{server.url}/#/runs/{run}"
    assert found["layerwatch.output_rms/max_layer"] == layer
    history = stored("metrics/get-history", metric_key="layerwatch/output_rms/max", max_results=9)
    values = {each["step"]: each["value"] for each in history["metrics"]}
    assert values[20] == pytest.approx(largest)


def test_a_tracker_that_is_absent_dead_or_stuck_leaves_the_training_alone(program, server):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        trainings, said = program(f"""
            train()
            train(tracker=["wandb", "mlflow"])
            class MLFlowLogger:
                run_id, experiment_id, experiment = "a", "0", property(lambda self: self)
            for port in {free_port()}, {deaf.getsockname()[1]}:
                MLFlowLogger.tracking_uri = f"http://127.0.0.1:{{port}}"
                train(tracker=MLFlowLogger())
            import wandb
            stuck = wandb.init()
            stuck.define_metric = lambda *args, **kwargs: time.sleep(1000)
            train(tracker=stuck)
        """)
    assert [each[1:] for each in trainings] == [trainings[0][1:]] * 5
    assert {server.client.run(each[0])["state"] for each in trainings} == {"finished"}
    assert [each.split()[1] for each in said] == ["wandb", "mlflow", "mlflow", "mlflow", "wandb"]
    assert all("no active run" in each for each in said[:2])


@pytest.mark.parametrize(("tracker", "error"), [("comet", ValueError), (True, TypeError)])
def test_another_tracker_is_refused(tracker, error):
    with pytest.raises(error, match="`tracker`"):
        layerwatch.watch(mlp(), server=False, tracker=tracker)
