"""Wrong arguments raise at once. Whatever is put in `config` or `log` is stored, or refused."""

import argparse
import dataclasses
import enum
import math
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import layerwatch
from tests.support.training import Residual, batch, finish, mlp, script, sgd, train


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "a model"}, "torch.nn.Module"),
        ({"model": {}}, "empty"),
        ({"model": {1: nn.Tanh()}}, "keys"),
        ({"optimizer": "adam"}, "Optimizer"),
        ({"every": 0}, "`every` must be between 1"),
        ({"every": 2.5}, "`every` must be an integer"),
        ({"inputs_every": True}, "inputs_every"),
        ({"start_step": -1}, "start_step"),
        ({"histograms_every": -1}, "histograms_every"),
        ({"mode": "eval"}, "mode"),
        ({"mode": "serve", "layers": "head"}, "serve"),
        ({"window": 0}, "window"),
        ({"kinds": ["outputs"]}, "'outputs' is not known; the nearest are 'output'"),
        ({"layers": "haed"}, "no layer matches 'haed'; the nearest are 'head'"),
        ({"exclude": ["block.*"]}, "`exclude`: no layer matches"),
        ({"layers": nn.Conv2d}, "matches no module"),
        ({"layers": [3]}, "not int"),
        ({"layers": nn.Tanh()}, "not Tanh"),
        ({"server": "http://127.0.0.1:7766"}, "ingest address"),
        ({"server": "tcp://host"}, "ingest address"),
        ({"server": "tcp://host:99999"}, "ingest address"),
        ({"server": True}, "ingest address"),
        ({"id": "a/b"}, "no slash"),
        ({"id": ".."}, "dots"),
        ({"id": "x" * 129}, "at most 128"),
        ({"name": 3}, "name"),
        ({"project": ""}, "project"),
        ({"tags": [1]}, "tags"),
        ({"scaler": 1024.0}, "GradScaler"),
        ({"config": [1, 2]}, "config"),
        ({"token": 5}, "token"),
    ],
)
def test_a_wrong_argument_raises_and_leaves_no_hook(options, message):
    model = Residual()
    with pytest.raises((TypeError, ValueError), match=message):
        layerwatch.watch(**{"model": model, "server": False} | options)
    assert not any(module._forward_hooks for module in model.modules())


def test_the_server_can_come_from_the_environment(server, client, monkeypatch):
    monkeypatch.setenv("LAYERWATCH_SERVER", server.address)
    with layerwatch.watch(mlp()) as run:
        pass
    assert client.run(run.id)["state"] == "finished"
    monkeypatch.setenv("LAYERWATCH_SERVER", "localhost")
    with pytest.raises(ValueError, match="LAYERWATCH_SERVER"):
        layerwatch.watch(mlp())


def test_without_a_server_steps_are_still_counted(notices):
    model = mlp()
    optimizer = sgd(model)
    with layerwatch.watch(model, optimizer, server=False) as run:
        train(model, optimizer, 12, run)
        assert run.flush(0)
    assert (run.step, notices.warnings) == (11, [])


def test_a_config_of_anything(watch, client, notices):
    @dataclasses.dataclass
    class Schedule:
        warmup: int = 5

    loop = {}
    loop["again"] = loop["and again"] = loop
    config = argparse.Namespace(
        rate=np.float32(0.5),
        sizes=np.arange(2),
        path=Path("/data/é"),
        file="caf\udce9",
        schedule=Schedule(),
        nested=types.SimpleNamespace(by_number={1: (math.nan, -math.inf)}),
        choice=enum.Enum("Choice", "ADAM").ADAM,
        dtype=torch.bfloat16,
        scale=torch.tensor(2.0),
        seed=2**64,
        letters={"b", "a"},
        说明="学习率\x00",
        loop=loop,
        huge="x" * 2**21,
    )
    run = watch(mlp(), config=config, name="名前 <b>", project="p q", tags="solo")
    assert run.flush()
    stored = client.run(run.id)
    assert (stored["name"], stored["project"], stored["tags"]) == ("名前 <b>", "p q", ["solo"])
    assert stored["config"] == {
        "rate": 0.5,
        "sizes": [0, 1],
        "path": "/data/é",
        "file": "caf\\udce9",
        "schedule": {"warmup": 5},
        "nested": {"by_number": {"1": ["NaN", "-Infinity"]}},
        "choice": "ADAM",
        "dtype": "torch.bfloat16",
        "scale": 2.0,
        "seed": str(2**64),
        "letters": ["a", "b"],
        "说明": "学习率\x00",
    }
    assert [("'loop'" in w, "'huge'" in w) for w in notices.warnings] == [
        (True, False),
        (False, True),
    ]


def test_logging_anything(watch, read, client, notices):
    run = watch(mlp())
    run.log(
        {"损失": np.float16(0.5), "val": {"top1": 3}, 7: True, "text": "1.5", "x" * 600: 1},
        tensor=torch.tensor(2.0, requires_grad=True) * 2,
        vector=np.array([1, 3]),
        tensors=[torch.tensor(1.0), torch.tensor(2.0)],
        values=1e300,
        nan=math.nan,
        nothing=None,
        ragged=[[1], [1, 2]],
    )
    run.log(values=3e300, text="again")
    run.log(0.5)
    means = {record["tensor"][:10]: record["mean"] for record in read(run, kind="metric")}
    assert means == {
        "损失": 0.5,
        "val/top1": 3,
        "7": 1,
        "x" * 10: 1,
        "tensor": 4,
        "vector": 2,
        "tensors": 1.5,
        "values": pytest.approx(2e300),
        "nan": None,
    }
    refused = {skip["tensor"]: skip["count"] for skip in client.run(run.id)["skips"]}
    assert refused == {"text": 2, "nothing": 1, "ragged": 1, "": 1}
    assert len(notices.warnings) == 4


def test_a_logged_tensor_is_read_before_it_is_overwritten(watch, read):
    run, total = watch(mlp()), batch()[0, 0].fill_(5)
    run.log(total=total)
    total.zero_()
    assert read(run, kind="metric")[0]["mean"] == 5


def test_importing_and_querying_need_no_torch(server):
    source = """
        import sys, layerwatch
        assert layerwatch.Client(sys.argv[1]).health()["status"] == "ok"
        assert "torch" not in sys.modules
        sys.modules["torch"] = None
        layerwatch.watch
    """
    _, errors = finish(script(source, server.url), code=1)
    assert "layerwatch.watch needs torch: install layerwatch's `torch` extra" in errors
