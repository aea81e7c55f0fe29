"""The non-finite rule, on real trainings."""

import math

import pytest
import torch
from torch import nn

from tests.support.training import Apply, Residual, batch, mlp, sgd, train
from tests.support.wire import part

NAN = part(0, 0.0, nans=1)


@pytest.fixture
def alerts_of(watch, client):
    def run_with(model, plant=lambda step: None, inputs=batch, steps=32, logs=True, **options):
        def planted(step):
            plant(step)
            # Each step in a batch of its own, as in a slow training, or all in one.
            assert step % 7 or run.flush()
            return inputs(step)

        optimizer = options.pop("optimizer", sgd)(model)
        with watch(model, optimizer, **options) as run:
            train(model, optimizer, steps, run if logs else None, planted)
        return client.alerts(run.id)

    return run_with


def from_step(first, action):
    return lambda step: action() if step == first else None


def origins(alerts):
    return [(alert["step"], alert["layer"]) for alert in alerts]


def test_a_healthy_run_has_no_alert(alerts_of):
    assert alerts_of(Residual()) == []


@pytest.mark.parametrize("fault", [torch.log, lambda x: x / 0, lambda x: x.mul_(math.nan)])
def test_a_layer_that_makes_them_is_named(alerts_of, fault):
    model = nn.Sequential(nn.Linear(8, 8), Apply(torch.tanh), nn.Linear(8, 8), nn.Linear(8, 2))
    (alert,) = alerts_of(model, from_step(20, lambda: setattr(model[1], "function", fault)))
    expected = {
        "rule": "non_finite",
        "severity": "critical",
        "resolution": "run_ended",
        "step": 20,
        "layer": "1",
    }
    assert alert.items() >= expected.items()
    assert "At step 20, `1` turned finite inputs and parameters into" in alert["message"]


def test_off_the_sampling_grid_only_a_boundary_is_blamed(alerts_of):
    model = nn.Sequential(nn.Linear(8, 8), Apply(torch.tanh), nn.Linear(8, 2))
    plant = from_step(13, lambda: setattr(model[1], "function", lambda x: x * math.nan))
    assert origins(alerts_of(model, plant, logs=False)) == [(13, "1")]
    model = nn.Sequential(nn.Linear(8, 8), Apply(torch.tanh), nn.Linear(8, 2))
    assert origins(alerts_of(model, plant, boundaries=False)) == [(13, None)]
    model = nn.Sequential(nn.Linear(8, 8), Apply(torch.tanh), nn.Linear(8, 2))
    (alert,) = alerts_of(model, plant, logs=False, boundaries=False)
    assert (alert["step"], alert["layer"]) == (20, None)
    assert "already non-finite" in alert["message"]


@pytest.mark.parametrize("logs", [True, False])
@pytest.mark.parametrize("step", [0, 13, 20])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_the_models_input_is_named(alerts_of, value, step, logs):
    def inputs(number):
        return batch(number).index_fill(1, torch.tensor([3]), value if number == step else 0)

    (alert,) = alerts_of(Residual(), inputs=inputs, logs=logs)
    assert (alert["step"], alert["layer"], alert["severity"]) == (step, "", "critical")
    assert "its input `x`" in alert["message"]


def test_code_between_layers_is_laid_to_its_block_not_to_the_next_layer(alerts_of):
    model = Residual()
    block = model.blocks[1]
    plant = from_step(
        10, lambda: setattr(block, "forward", lambda h: block.fc(block.norm(h).log()))
    )
    assert origins(alerts_of(model, plant)) == [(10, "blocks.1")]


def test_a_layer_after_such_code_can_still_be_named(alerts_of):
    model = Residual()
    block = model.blocks[0]
    block.forward = lambda hidden: block.act(block.fc(hidden) * 2)
    plant = from_step(10, lambda: setattr(block.act, "forward", torch.sqrt))
    assert origins(alerts_of(model, plant)) == [(10, "blocks.0.act")]


def test_the_models_own_code_is_not_mistaken_for_its_input(alerts_of):
    model = Residual()
    plant = from_step(10, lambda: setattr(model, "forward", lambda x: model.head(x.log())))
    assert origins(alerts_of(model, plant)) == [(10, None)]


@pytest.mark.parametrize(("layer", "every"), [(2, 10), (0, 1)])
def test_a_weight_that_alone_is_non_finite_is_named(alerts_of, layer, every):
    model = mlp()
    plant = from_step(20, lambda: model[layer].weight.data[0].fill_(math.nan))
    assert origins(alerts_of(model, plant, every=every)) == [(20, f"{layer}")]


def root_at_zero(x):
    return (x - x).sqrt() + x


def test_a_backward_pass_that_makes_them_is_named(alerts_of):
    model = nn.Sequential(nn.Linear(8, 8), Apply(torch.tanh), nn.Linear(8, 2))
    plant = from_step(20, lambda: setattr(model[1], "function", root_at_zero))
    (alert,) = alerts_of(model, plant)
    assert (alert["step"], alert["layer"]) == (20, "1")
    assert "backward pass" in alert["message"]


def test_the_one_layer_that_an_unseen_bad_gradient_ruined_is_not_blamed(alerts_of):
    model = nn.Sequential(nn.Linear(8, 8), Apply(torch.tanh), nn.Linear(8, 2))
    plant = from_step(19, lambda: setattr(model[1], "function", root_at_zero))
    assert origins(alerts_of(model, plant, boundaries=False)) == [(20, None)]
    model = nn.Sequential(nn.Linear(8, 8), Apply(torch.tanh), nn.Linear(8, 2))
    assert origins(alerts_of(model, plant)) == [(19, "1")]


def test_an_optimizer_that_makes_them(alerts_of):
    def inputs(step):
        return batch(step).index_fill(1, torch.tensor([0]), 0)

    model = nn.Sequential(nn.Linear(8, 2))
    (alert,) = alerts_of(
        model, inputs=inputs, optimizer=lambda m: torch.optim.Adam(m.parameters(), eps=0)
    )
    assert (alert["step"], alert["layer"]) == (0, "0")
    assert "the optimizer" in alert["message"]


def test_later_evidence_fills_in_the_layer_and_the_alert_resolves(watch, client):
    model = nn.Sequential(nn.Linear(8, 8), Apply(torch.tanh))
    run, seen = watch(model, dense_steps=0, boundaries=False), []
    for step in range(41):
        model[1].function = torch.log if 13 <= step < 25 else torch.tanh
        run.log(loss=model(batch()).sum())
        if step in (15, 20, 27, 40):
            assert run.flush()
            seen += [(a["id"], a["step"], a["layer"], a["state"]) for a in client.alerts(run.id)]
    number = seen[0][0]
    assert seen == [
        (number, 13, None, "firing"),
        *[(number, 13, "1", "firing")] * 2,
        (number, 13, "1", "resolved"),
    ]
    assert client.alerts(run.id, state="firing") == []


def test_masks_and_values_that_were_always_there_are_normal(watch, client):
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(8, 8)
            self.forbid = Apply(lambda x: x.index_fill(1, torch.tensor([0]), -math.inf))

        def forward(self, table, mask):
            return self.forbid(self.fc(table.nan_to_num()) + mask)

    model = Masked()
    optimizer = sgd(model)
    with watch(model, optimizer, every=2) as run:
        for step in range(8):
            mask = torch.zeros(8).index_fill(0, torch.tensor([7]), -math.inf if step > 2 else 0)
            loss = model(batch(step).log(), mask).softmax(1)[:, 1].sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.log(loss=loss, best_loss=math.inf)
    assert client.alerts(run.id) == []


def test_a_side_metric_is_only_a_warning(watch, client):
    with watch(mlp()) as run:
        run.log(precision=math.nan)
    assert [(alert["severity"], alert["layer"]) for alert in client.alerts(run.id)] == [
        ("warning", None)
    ]


def test_a_fault_that_returns_soon_is_the_same_incident(connect, client):
    raw = connect()
    raw.open()
    for step in (5, 50, 500):
        raw.store(NAN | {"step": step}, part(step + 1))
    assert [(a["step"], a["state"]) for a in client.alerts(raw.run)] == [
        (5, "resolved"),
        (500, "resolved"),
    ]


def test_ranks_share_one_alert_which_a_new_attempt_resolves(connect, client):
    ranks = [connect(), connect()]
    for rank, raw in enumerate(ranks):
        raw.open(run=ranks[0].run, rank=rank, world_size=2)
        raw.store(NAN)
    ranks[0].store(part(1))
    assert [alert["state"] for alert in client.alerts(raw.run)] == ["firing"]
    connect().open(run=raw.run)
    assert [alert["state"] for alert in client.alerts(raw.run)] == ["resolved"]


def test_an_incident_outlives_a_restart(own_server, connect):
    raw = connect(own_server.start())
    raw.open()
    raw.store(part(0), NAN | {"step": 1})
    own_server.stop()
    own_server.start()
    raw.open()
    raw.store(part(2))
    assert [(a["step"], a["state"]) for a in own_server.client.alerts()] == [(1, "resolved")]


def test_gradients_that_no_loss_scale_makes_finite(watch, client):
    model = nn.Sequential(nn.Linear(8, 8), Apply(root_at_zero), nn.Linear(8, 2))
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu")
    with watch(model, optimizer, scaler=scaler) as run:
        for _ in range(25):
            scaler.scale(model(batch()).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert origins(client.alerts(run.id)) == [(17, "1")]
