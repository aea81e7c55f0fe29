"""Keeps a data folder in the midst of alerting, with the API's answers about it.

With the release's own client, server and proto on PYTHONPATH:

python -m tests.releases.record_alerts tests/releases/VERSION
"""

import getpass
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch

import layerwatch
from tests.releases.record import pack
from tests.support.receivers import Receiver
from tests.support.servers import Server, wait_for
from tests.support.training import batch, mlp, sgd, train
from tests.support.wire import RawClient, falling_loss, part

SERIES = [("train", "", "metric", "loss"), ("train", "", "metric", "size")]
DESTINATION = """[[destinations]]
name = "team"
type = "webhook"
url = "{url}"
secret = "AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA"
wait_seconds = 0
"""
# A batch that reports on a check has the detectors' state saved.
SAVING = {"checks": [{"check": "any", "state": "resolved", "step": 0}]}


def greeted(raw, name):
    raw.stream = name.ljust(8, "-")
    raw.open(SERIES, run=name, name=name)
    return raw


def leave_real_runs_open(address):
    """A training and a service, which are in the middle of their work when the process dies."""
    check = layerwatch.checks.in_range(high=1e3, kinds="input", action="warn")
    options = {"server": address, "checks": check}
    trained = layerwatch.watch(model := mlp(), optimizer := sgd(model), id="trained", **options)
    train(model, optimizer, 150, trained)
    model(batch() * 1e4)
    served = layerwatch.watch(model := mlp(), id="served", mode="serve", **options)
    with torch.inference_mode():
        for number in range(300):
            model(batch(number))
        model(batch() * 1e4)
    os._exit(not (trained.flush() and served.flush()))


def wait_until_told(client, hook):
    loud = {alert["id"] for alert in client.alerts() if alert["severity"] != "info"}
    wait_for(lambda: {each.json["data"]["id"] for each in hook.requests} >= loud)


def fill(server, hook):
    client = server.client
    client.put_rule("big", tensor="size", above=5, advice="Shrink it.")
    client.tune("loss_spike", sigmas=9)
    client.tune("run_lost", enabled=False)
    client.silence(366 * 86_400, project="other", comment="moving")
    for name in ("live", "finished", "failed"):
        raw = greeted(RawClient(server.address), name)
        raw.store(*falling_loss(range(105), spike_at=100), part(104, 9, 1))
        raw.store(part(110, 0.0, nans=1), part(111, 0.0, nans=1), **SAVING)
        if name != "live":
            raw.store(end={"outcome": name})
    wait_until_told(client, hook)
    for note in ("first", "second"):
        client.acknowledge(next(a["id"] for a in client.alerts("live") if a["rule"] == "big"), note)
    subprocess.run([sys.executable, "-m", __spec__.name, "--job", server.address], check=True)
    wait_until_told(client, hook)
    return {"alerts": client.alerts(), "rules": client.rules(), "detectors": client.detectors()}


def main(target):
    with tempfile.TemporaryDirectory() as name:
        work, hook = Path(name), Receiver()
        os.environ["LAYERWATCH_DIR"] = str(work / "job")
        server = Server(work / "data").configure(DESTINATION.format(url=hook.url))
        try:
            answers = fill(server.start(), hook)
        finally:
            assert server.stop() == 0
        (work / "answers.json").write_text(json.dumps(answers))
        pack(work, ["data", "answers.json"], target / "alerts.tar.xz")


if __name__ == "__main__":
    if sys.argv[1] == "--job":
        with (
            mock.patch.object(socket, "gethostname", return_value="node"),
            mock.patch.object(getpass, "getuser", return_value="trainer"),
        ):
            leave_real_runs_open(sys.argv[2])
    main(Path(sys.argv[1]))
