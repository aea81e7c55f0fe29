"""Ranking, changing and comparing many runs, over HTTP and on the command line."""

import json
import secrets
from functools import partial

import pytest
import torch
from torch import nn

import layerwatch
from tests.support.servers import command
from tests.support.sweeps import STEPS, loss_at, sweep
from tests.support.training import mlp, sgd, train
from tests.support.wire import falling_loss, part


def names(client, project, **filters):
    return [run["name"].removeprefix("trial-") for run in client.runs(project=project, **filters)]


def test_runs_are_ranked_and_filtered_by_their_metrics(client, connect):
    project, ids = sweep(connect)
    assert names(client, project, sort="name") == [str(each) for each in range(2, 11)]
    assert names(client, project, sort="best.val_loss")[:4] == ["8", "9", "10", "5"]
    assert names(client, project, sort="-best.accuracy")[0] == "8"
    assert names(client, project, where=["loss<0.14", "seed=1"]) == ["9", "6"]
    assert names(client, project, where="max.loss>1.5") == ["4"]
    assert names(client, project, config="loss<0.14") == []
    metrics = client.run(ids["trial-2"], details=True)["metrics"]
    expected = {"last": 0.31, "step": 30, "min": 0.3, "max": 0.32, "best": 0.3}
    assert metrics["val_loss"] == pytest.approx(expected)
    assert metrics["accuracy"]["best"] == pytest.approx(0.7)
    with pytest.raises(layerwatch.QueryError, match="needs a number"):
        client.runs(where="loss<low")


def test_a_summary_follows_new_records_and_a_resume(client, connect):
    (raw := connect()).open()
    summary = lambda: client.run(raw.run, details=True)["metrics"]["loss"]  # noqa: E731
    raw.store(part(0, 3.0), part(1, 2.0))
    assert summary()["best"] == 2
    raw.store(part(2, 1.0), part(3, 0.0, nans=1))
    assert summary() == {"last": None, "step": 3, "min": 1, "max": 3, "best": 1}
    (resumed := connect()).open(run=raw.finish(), start_step=2)
    resumed.store(part(2, 1.5))
    assert (summary()["last"], summary()["best"]) == (1.5, 1.5)


def test_health_has_the_worst_past_alert_and_the_coverage(client, connect, watch):
    project = secrets.token_hex(4)
    with watch(model := mlp(), optimizer := sgd(model), project=project, name="whole") as run:
        train(model, optimizer, 3, run)
    (raw := connect()).open(project=project, name="blind")
    raw.store(part(0))
    (raw := connect()).open(project=project, name="spiked")
    raw.store(*falling_loss(range(300), spike_at=100))
    assert client.run(raw.run)["firing"] == {}
    found = client.runs(project=project, sort="-health", details=True)
    assert [(run["name"], run["health"]["status"]) for run in found] == [
        ("spiked", "warning"),
        ("blind", "partial"),
        ("whole", "healthy"),
    ]
    assert "gradients" in found[1]["health"]["lacking"]
    client.tune("non_finite", project=project, enabled=False)
    assert names(client, project, health="partial") == ["blind", "whole"]


def test_the_commands_list_change_and_delete_runs(server, client, connect):
    project, ids = sweep(connect)

    def ask(*words, code=0):
        return command("layerwatch", *words, "--project", project, "--url", server.url, code=code)

    words = ("--sort", "best.val_loss", "--column", "config.lr", "--where", "seed=0")
    heading, *rows = (line.split() for line in ask("runs", *words).stdout.splitlines())
    assert heading[-2:] == ["config.lr", "best.val_loss"]
    assert [row[-2:] for row in rows] == [["0.03", "0.03"], ["0.1", "0.1"], ["0.3", "0.3"]]
    assert "the nearest are 'val_loss'" in ask("runs", "--sort", "best.valloss").stderr
    ask("rename", "trial-8", "best")
    ask("tag", "best", "trial-9", "--add", "a b")
    ask("note", "best", "trial-9", "-m", "keep")
    found = json.loads(ask("runs", "--tag", "a b", "--json").stdout)
    assert [(run["name"], run["note"]) for run in found] == [("trial-9", "keep"), ("best", "keep")]
    assert "--yes" in ask("delete", "trial-2", code=2).stderr
    ask("delete", "trial-2", "misspelt", "--yes", code=2)
    assert len(names(client, project)) == len(ids)
    ask("delete", "trial-2", "trial-3", "--yes")
    assert len(names(client, project)) == len(ids) - 2


def test_smoothing_gives_means_over_the_same_steps_of_every_run(client, connect):
    _, ids = sweep(connect, rates=[0.1], seeds=1)
    (line,) = client.series(ids.values(), tensor="loss", smooth=13)
    assert (line["steps"], line["last_steps"]) == ([0, 16, 32], [15, 31, STEPS - 1])
    losses = torch.tensor([loss_at(step, 0.1, 0) for step in range(STEPS)])
    assert line["values"] == pytest.approx([each.mean().item() for each in losses.split(16)])


def test_a_matrix_keeps_to_the_steps_of_another_run(client, connect):
    runs = []
    for steps in (range(0, 2000, 2), range(0, 1500, 3)):
        (raw := connect()).open([("train", "a", "output", "0")])
        raw.store(*(part(step, 1.0 + step % 7) for step in steps))
        runs.append(raw.finish())
    a, b = (client.matrix(x, "max", columns=50, steps_of=y) for x, y in (runs, runs[::-1]))
    assert a == b
    assert all(step % 6 == 0 for step in a["steps"])


def test_a_matrix_shows_the_replica_that_has_jumped(client, connect):
    run = secrets.token_hex(8)
    for rank in range(3):
        place = {"run": run, "rank": rank, "world_size": 3, "launch": run}
        (raw := connect()).open([("train", "a", "param", "weight")], **place)
        raw.store(part(0), part(1, 10.0 if rank == 1 else 1.0))
    assert client.matrix(run, "max", kind="param")["values"] == [[1, 10]]


@pytest.mark.parametrize("jolt_at", [None, 120])
def test_runs_with_different_seeds_part_where_their_levels_do(client, watch, jolt_at):
    runs = []
    for seed in range(2):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 32), nn.Linear(32, 4))
        with watch(model, optimizer := torch.optim.SGD(model.parameters(), 0.01)) as run:
            for step in range(200):
                if seed and step == jolt_at:
                    model[2].weight.data *= 6
                x = torch.randn(16, 8)
                (model(x) - x[:, :4]).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        runs.append(run.id)
    diff = client.diff(*runs)
    found = diff["first_departure"] and [diff["first_departure"][x] for x in ("step", "layer")]
    assert (diff["first_difference"]["step"], found) == (0, jolt_at and [jolt_at, "2"])


def test_the_same_silence_twice_is_one(client, raw):
    raw.store(part(0, 0.0, nans=1), part(1))
    first, second = (client.silence(seconds, run=raw.run) for seconds in (60, 600))
    assert (second["id"], second["until"] > first["until"]) == (first["id"], True)
    assert client.alerts(raw.run)[0]["silences"] == [second]


def test_diff_and_top_have_a_deadline(own_server, connect):
    own_server.configure("[limits]\nquery_seconds = 1e-9").start()
    _, ids = sweep(connect, own_server, rates=[0.1], seeds=2)
    a, b = ids.values()
    for ask in (
        partial(own_server.client.diff, a, b),
        partial(own_server.client.top, a, kind="metric"),
    ):
        with pytest.raises(layerwatch.QueryError, match="took over"):
            ask()
