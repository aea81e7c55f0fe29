"""Stored inputs against their baseline."""

import pytest
import torch
from torch import nn

from tests.support.training import batch, mlp, sgd, train


def fed(watch, steps, inputs, **options):
    with watch(model := mlp(), optimizer := sgd(model), **options) as run:
        train(model, optimizer, steps, inputs=inputs)
    return run.id


def usual(step):
    return batch(step, (32, 8))


def test_features_and_odd_batches(watch, client):
    def inputs(step):
        return usual(step) * {150: 0, 170: 5}.get(step, 1)

    run = fed(watch, 200, inputs)
    (found,) = client.inputs(run)
    assert (found["calls"], found["shape"], found["baseline_run"]) == (200, [32, 8], run)
    assert [(each["step"], each["message"][-5:]) for each in found["odd"]] == [
        (150, "blank"),
        (170, "usual"),
    ]
    highest = [float(inputs(step).max()) for step in range(200)]
    assert found["features"]["max"]["high"] == pytest.approx(highest)
    assert found["features"]["max"]["usual_high"] < 5

    (coarse,) = client.inputs(run, columns=4, min_step=128)
    assert (coarse["steps"], coarse["odd_count"]) == ([128, 160, 192], 2)
    assert coarse["features"]["max"]["high"][1] == pytest.approx(highest[170])
    assert coarse["features"]["max"]["mean"][2] == pytest.approx(sum(highest[192:]) / 8)


def test_a_reference_run_is_the_baseline_from_the_first_step(watch, client):
    reference = fed(watch, 150, usual)
    (found,) = client.inputs(fed(watch, 3, lambda step: usual(step) + 9, baseline=reference))
    assert (found["baseline_run"], found["odd_count"]) == (reference, 3)
    assert not torch.tensor(found["pattern"]).any()


def test_images_have_regions_and_tables_have_columns(watch, client):
    run = watch(model := nn.Identity())
    for step in range(150):
        model(batch(step, (32, 1, 8, 8)) + 9 * (step == 149))
    run.close()
    (found,) = client.inputs(run.id, min_step=149)
    assert torch.tensor(found["pattern"]).min() > 10
    assert found["table"] is None
    (found,) = client.inputs(fed(watch, 150, usual))
    assert len(found["table"]["features"]) == found["shape"][1]


def test_a_short_run_has_no_baseline_and_a_resumed_one_is_one_history(watch, client):
    run = fed(watch, 8, usual)
    fed(watch, 2, usual, id=run, start_step=4)
    (found,) = client.inputs(run)
    assert (found["baseline_run"], found["scores"]) == (None, [None] * 6)
    assert client.inputs(run, attempt=0)[0]["calls"] == 8
    assert client.inputs(run, rank=3) == []
