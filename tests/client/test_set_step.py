"""Steps that the program gives: sampling among them, and going back."""

import pytest
import torch

import layerwatch
from tests.support.servers import command, wait_for
from tests.support.training import batch, mlp, sgd, steps_of, train


def train_at(run, model, optimizer, steps, value=0):
    for step in steps:
        run.set_step(step)
        train(model, optimizer, 1)
        run.log(value=value)


@pytest.mark.parametrize(
    ("steps", "sampled"),
    [
        ([32000 * n for n in range(25)], [0, 320_000, 640_000]),
        ([32000 * n + 1 for n in range(25)], [288_001, 608_001]),
        (range(7, 32), [10, 20, 30]),
        ([1000 * epoch + n for epoch in range(2) for n in range(13)], [0, 10, 1000, 1010]),
    ],
)
def test_one_step_in_every_is_sampled(watch, read, steps, sampled):
    run = watch(model := mlp(), optimizer := sgd(model), dense_steps=0)
    train_at(run, model, optimizer, steps)
    for kind in ("output", "grad_output", "update"):
        assert steps_of(read(run, kind=kind)) == sampled
    assert steps_of(read(run, kind="input")) == list(steps)
    assert len(steps_of(r for r in read(run) if r["histogram"])) <= 2


def test_an_earlier_step_opens_a_new_attempt(watch, read, client):
    heard = []
    run = watch(model := mlp(), optimizer := sgd(model), every=1, listeners=heard.append)
    train_at(run, model, optimizer, range(8), value=1)
    train_at(run, model, optimizer, range(5, 7), value=2)
    train_at(run, model, optimizer, range(3, 5), value=3)
    history = [(r["step"], r["attempt"], r["mean"], r["numel"]) for r in read(run, kind="metric")]
    assert history == [(0, 0, 1, 1), (1, 0, 1, 1), (2, 0, 1, 1), (3, 2, 3, 1), (4, 2, 3, 1)]
    assert steps_of(read(run, kind="update", attempt=0)) == list(range(8))
    assert steps_of(read(run, kind="update", attempt=1, min_step=5)) == [5, 6]
    stored = client.run(run.id)
    assert (stored["state"], stored["attempt"], stored["last_step"]) == ("running", 2, 4)
    assert [layer["name"] for layer in client.layers(run.id)] == ["", "0", "1", "2"]
    assert run.dataframe(kind="metric")["mean"].tolist() == [1, 1, 1, 3, 3]
    assert [records[0]["step"] for records in heard] == [*range(8), 5, 6, 3, 4]
    run.close()
    assert client.run(run.id)["state"] == "finished"


def test_after_a_rollback_the_alert_is_over_and_the_detectors_are_awake(watch, client):
    run = watch(model := mlp(), optimizer := sgd(model), every=1)
    train_at(run, model, optimizer, range(6))
    sound = {name: value.clone() for name, value in model.state_dict().items()}

    def break_at(step):
        run.set_step(step)
        train(model, optimizer, 1, inputs=lambda _: batch() * torch.nan)
        train_at(run, model, optimizer, [step + 1])
        assert run.flush()
        wait_for(lambda: run.should_stop)

    break_at(6)
    model.load_state_dict(sound)
    train_at(run, model, optimizer, [2, 3])
    assert run.flush()
    assert not run.should_stop
    break_at(4)
    firing = [(a["rule"], a["step"]) for a in client.alerts(run.id) if a["state"] == "firing"]
    assert firing == [("non_finite", 4)]


def test_attempts_keep_their_order_through_the_spool(server, client):
    with layerwatch.watch(model := mlp(), optimizer := sgd(model), server="offline") as run:
        train_at(run, model, optimizer, range(4), value=1)
        train_at(run, model, optimizer, range(2, 5), value=2)
    command("layerwatch", "sync", "--server", server.address)
    assert [r["mean"] for r in client.records(run.id, kind="metric")] == [1, 1, 2, 2, 2]
    assert client.run(run.id)["state"] == "finished"
