"""Each example, at a small size."""

import io
import os
import re
import subprocess
import sys

import httpx
import pytest
from PIL import Image
from sklearn.datasets import load_sample_image

from tests.support.marks import full
from tests.support.ports import free_port
from tests.support.servers import wait_for
from tests.support.training import ROOT, finish, sites_of, steps_of

TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]


@pytest.fixture
def start(server, tmp_path):
    def example(*arguments):
        return subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env=os.environ | {"LAYERWATCH_SERVER": server.address},
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    return example


def run_id(process):
    output, errors = finish(process)
    assert "layerwatch:" not in errors
    return re.search(r"^run (\w+)$", output, re.MULTILINE)[1]


@pytest.mark.parametrize(
    "name", ["plain_loop", "with_accelerate", *full("with_lightning", "with_torchrun")]
)
def test_digits(start, client, name):
    launcher = [*TORCHRUN, f"--master-port={free_port()}"] if name == "with_torchrun" else []
    run = client.run(run_id(start(*launcher, f"examples/{name}.py", "--epochs=1")))
    assert (run["state"], run["last_step"], run["skipped"]) == ("finished", 23, {})
    inputs = client.records(run["id"], kind="input", phase="train")
    assert [record["numel"] for record in inputs if record["max"] <= 1] == [64 * 64] * 24
    assert steps_of(client.records(run["id"], kind="metric", tensor="loss")) == list(range(24))
    assert steps_of(client.records(run["id"], layer="*2", kind="update")) == [0, 10, 20]


def test_a_served_table(start, client):
    run = finish(start("examples/served_table.py"))[0].split()[-1]
    warnings = [each for each in client.alerts(run) if each["severity"] != "info"]
    assert [[x["name"] for x in each["features"]] for each in warnings] == [["mean texture"]]


@pytest.mark.timeout(900)
def test_fine_tuning_distilgpt2(start, client):
    run = run_id(start("examples/with_transformers.py", "LICENSE", "--steps=2"))
    records = client.records(run, phase="train")
    assert sites_of(records) >= {
        ("transformer.h.5", "output"),
        ("transformer.h.5.attn.c_attn", "grad_output"),
        ("transformer.wte", "update"),
        ("lm_head", "output"),
    }
    assert sum(record["numel"] for record in records if record["kind"] == "param") == 81_912_576
    root = {
        (r["kind"], r["tensor"]): r["mean"] for r in records if not r["layer"] and not r["step"]
    }
    assert root["output", "loss"] == pytest.approx(root["metric", "loss"], rel=1e-3)
    assert steps_of(client.records(run, phase="eval")) == [1]
    assert client.records(run, tensor="eval_loss")
    assert (client.alerts(run), client.run(run)["skipped"]) == ([], {})


@pytest.mark.timeout(900)
def test_serving_resnet_50(start, client):
    port = free_port()
    service = start(
        "-m", "uvicorn", "--app-dir=examples", "inference_service:app", f"--port={port}"
    )

    def classify(pixels, label):
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, "JPEG")
        headers = {"X-Request-Id": label, "Content-Type": "image/jpeg"}
        return httpx.post(
            f"http://127.0.0.1:{port}", content=file.getvalue(), headers=headers, timeout=60
        ).json()

    try:
        assert any("Uvicorn running" in line for line in service.stderr)
        flower = load_sample_image("flower.jpg")
        answers = [classify(flower[shift:], f"photo {shift}") for shift in range(6)]
        classify(flower * 0, "blank")
    finally:
        service.terminate()
        service.communicate(timeout=60)
    run = answers[0]["run"]
    wait_for(lambda: client.run(run)["state"] != "running")
    records = client.records(run)
    assert {(r["layer"], r["tensor"]) for r in records} == {("", "pixel_values"), ("", "logits")}
    assert sum(r["numel"] for r in records if r["kind"] == "input") == 7 * 3 * 224 * 224
    (blank,) = client.calls(run, label="blank")
    assert blank["tensors"][0]["max"] < -1.8
