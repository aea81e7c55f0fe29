"""The rows that an alert names, and their labels."""

import numpy as np
import pytest
import torch
from torch import nn

from layerwatch._steps import labels
from tests.support.device import StandInDevice
from tests.support.faults import NAN, ROWS, STEP, Model, adam, factors, pairs, train, warnings_of


def rows_of(alert):
    return [(row["index"], row["label"]) for row in alert["rows"]]


def steps(model, optimizer, loss_at):
    for step in range(STEP + 2):
        optimizer.zero_grad()
        for loss in loss_at(step):
            loss.backward()
        optimizer.step()


def with_nan(x, step, *index):
    if step == STEP:
        x[index] = NAN
    return x


@pytest.mark.parametrize(
    ("given", "label"),
    [
        (list("abcdefgh"), "f"),
        (tuple(range(10, 18)), "15"),
        (np.arange(10, 18), "15"),
        (np.array(list("abcdefgh")), "f"),
        (torch.arange(10, 18), "15"),
        (list(torch.arange(10, 18)), "15"),
        ("shard-7", "shard-7"),
        (None, None),
    ],
)
def test_labels_in_every_form(watch, client, given, label):
    run = watch(model := Model(), optimizer := adam(model))
    with run.label(given):
        steps(model, optimizer, lambda step: [model(with_nan(pairs(step)[0], step, 5)).sum()])
    assert rows_of(*warnings_of(client, run)) == [(5, label)]


def test_labels_on_a_device_come_with_its_download(watch, client, monkeypatch):
    StandInDevice(monkeypatch)
    monkeypatch.setattr(labels, "_can_wait", lambda _: True)
    run, ids = watch(model := Model(), optimizer := adam(model)), torch.zeros(ROWS).long()

    def losses(step):
        with run.label(ids.copy_(100 * step + torch.arange(ROWS))):
            yield model(with_nan(pairs(step)[0], step, 5)).sum()

    steps(model, optimizer, losses)
    assert rows_of(*warnings_of(client, run)) == [(5, "2305")]


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("labels_whole_step", [False, True])
def test_rows_are_counted_on_through_micro_batches(watch, client, size, labels_whole_step):
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 2))
    run, names = watch(model, optimizer := adam(model)), list("abcdefghijkl")

    def losses(step):
        x = pairs(step, 12)[0]
        x[9] *= 1e3 if step == STEP else 1
        with run.label(names if labels_whole_step else None):
            for at in range(0, 12, size):
                if labels_whole_step:
                    yield model(x[at : at + size]).sum()
                    continue
                with run.label(names[at : at + size]):
                    yield model(x[at : at + size]).sum()

    steps(model, optimizer, losses)
    assert rows_of(*warnings_of(client, run)) == [(9, "j")]


def test_parts_that_are_called_in_turn_share_their_rows(watch, client):
    models = {"encoder": nn.Linear(4, 8), "decoder": nn.Linear(8, 2)}
    run = watch(models, optimizer := adam(nn.ModuleDict(models)))

    def losses(step):
        hidden = models["encoder"](pairs(step)[0]) * factors(NAN if step == STEP else 1)
        yield models["decoder"](hidden).sum()

    steps(models, optimizer, losses)
    assert rows_of(*warnings_of(client, run)) == [(5, None)]


@pytest.mark.parametrize("is_transposed_inside", [False, True])
def test_a_batch_in_the_second_dimension(watch, client, is_transposed_inside):
    class Sequences(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.TransformerEncoderLayer(4, 1, 8) for _ in range(2))

        def forward(self, x):
            x = x.transpose(0, 1) if is_transposed_inside else x
            return self.layers[1](self.layers[0](x) * self.noise)

    def losses(step):
        x, model.noise = torch.randn(7, 3, 4), with_nan(torch.ones(7, 3, 1), step, 6, 2)
        yield model(x.transpose(0, 1) if is_transposed_inside else x).square().mean()

    run = watch(model := Sequences(), optimizer := adam(model))
    steps(model, optimizer, losses)
    assert rows_of(*warnings_of(client, run)) == [(2, None)]


def test_labels_that_do_not_fit_are_refused_aloud(watch, client, notices):
    run = watch(model := Model(), optimizer := adam(model))
    with run.label(["a", "b", "c"]):
        steps(model, optimizer, lambda step: [model(with_nan(pairs(step)[0], step, 5)).sum()])
    assert rows_of(*warnings_of(client, run)) == [(5, None)]
    assert notices.warnings == [
        "layerwatch: 3 labels do not fit a batch of 8 rows, which stay unlabelled"
    ]


def test_several_rows_come_worst_first_and_reach_the_job(watch, client):
    heard, by = [], factors(1e3)
    by[2] = 1e4
    run = watch(model := Model(), optimizer := adam(model), on_alert=heard.append)
    train(model, optimizer, run, "forward", by)
    (alert,) = warnings_of(client, run)
    assert rows_of(alert) == [(2, "23/2"), (5, "23/5")]
    assert alert["rows"][0]["score"] > 5 * alert["rows"][1]["score"] > 500
    assert "Rows 2 (`23/2`), 5 (`23/5`) of the batch stand out" in alert["message"]
    assert heard[0].rows == alert["rows"]


@pytest.mark.parametrize("wrong_rows", [[11], list(range(12))])
def test_a_loss_spike_names_the_row_with_wrong_targets(watch, client, wrong_rows):
    model = nn.Sequential(nn.Embedding(12, 16), nn.Linear(16, 12))
    run = watch(model, optimizer := torch.optim.Adam(model.parameters(), 0.01))
    for step in range(160):
        x = torch.randint(12, (12, 16))
        y = torch.where(torch.rand(x.shape) < 0.05, torch.randint_like(x, 12), x)
        if step == 153:
            y[wrong_rows] = (y[wrong_rows] + 1) % 12
        loss = nn.functional.cross_entropy(model(x).flatten(0, 1), y.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        run.log(loss=loss + 2 * (step == 153))
    (alert,) = warnings_of(client, run)
    assert (alert["rule"], alert["step"]) == ("loss_spike", 153)
    assert rows_of(alert) == ([(11, None)] if len(wrong_rows) == 1 else [])
    assert ("batch" in alert["message"]) == (len(wrong_rows) == 1)


def test_a_column_of_the_input_labels_the_rows_and_is_not_recorded(watch, client):
    class Keyed(Model):
        def forward(self, batch):
            return super().forward(batch["x"])

    def losses(step):
        yield model({"x": with_nan(pairs(step)[0], step, 5), "id": torch.arange(ROWS) + step}).sum()

    run = watch(model := Keyed(), optimizer := adam(model), label_column="id")
    steps(model, optimizer, losses)
    assert rows_of(*warnings_of(client, run)) == [(5, "28")]
    assert {record["tensor"] for record in client.records(run.id, kind="input")} == {"batch.x"}
