"""The signals of every step, against values that the test works out itself."""

import math
import time

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from layerwatch._transport.outbox import Outbox
from tests.support.device import StandInDevice
from tests.support.training import Residual, batch, mlp, sgd, train

LABELS = torch.arange(6) % 4


@pytest.fixture
def signal(read):
    def values(run, name, field="mean"):
        return {r["step"]: r[field] for r in read(run, kind="signal", layer="", tensor=name)}

    return values


def norm_of(model):
    return torch.nn.utils.get_total_norm([each.grad for each in model.parameters()]).item()


@pytest.mark.parametrize("case", ["plain", "scaled", "checkpointed", "on a device"])
def test_the_loss_and_the_norm_before_clipping_add_up_over_micro_batches(
    watch, signal, monkeypatch, case
):
    if case == "on a device":
        StandInDevice(monkeypatch)
    model, scaler = Residual(), torch.amp.GradScaler("cpu", enabled=case == "scaled")
    run, losses, norms = watch(model, optimizer := sgd(model), every=2), {}, {}
    for step in range(5):
        for part in range(3):
            x = batch(3 * step + part).requires_grad_()
            output = (
                checkpoint(model, x, use_reentrant=True) if case == "checkpointed" else model(x)
            )
            loss = functional.cross_entropy(output, LABELS) / 3
            scaler.scale(loss).backward()
            losses[step] = losses.get(step, 0) + loss.item()
        scaler.unscale_(optimizer)
        norms[step] = nn.utils.clip_grad_norm_(model.parameters(), 0.01).item()
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    assert signal(run, "loss") == pytest.approx(losses, 1e-5)
    assert signal(run, "grad_norm") == pytest.approx({n: norms[n] for n in (0, 2, 4)}, 1e-4)


def test_a_short_last_step_has_no_norm_of_a_part_of_its_gradient(watch, signal):
    run, norms = watch(model := mlp(), optimizer := sgd(model), every=1), {}
    for step, parts in enumerate([2, 1, 3]):
        for part in range(parts):
            model(batch(part)).square().mean().backward()
        norms[step] = norm_of(model)
        optimizer.step(), optimizer.zero_grad()
    assert signal(run, "grad_norm") == pytest.approx({0: norms[0], 2: norms[2]}, 1e-4)


def test_a_search_within_a_step_adds_nothing_to_its_loss(watch, signal):
    model, losses = mlp(), []
    run = watch(model, optimizer := torch.optim.LBFGS(model.parameters(), max_iter=3))

    def closure():
        optimizer.zero_grad()
        (loss := model(batch()).square().mean()).backward()
        return loss

    losses = [optimizer.step(closure).item() for _ in range(3)]
    assert signal(run, "loss") == pytest.approx(dict(enumerate(losses)), 1e-5)


def test_optimizers_that_take_turns_give_an_element_each_and_no_norm(watch, signal):
    models = {"d": mlp(), "g": mlp()}
    optimizers = [sgd(each) for each in models.values()]
    run = watch(models, optimizers)
    losses = [train(*pair, 1)[0].item() for pair in zip(models.values(), optimizers, strict=True)]
    assert [signal(run, "loss", field)[0] for field in ("min", "max")] == pytest.approx(
        sorted(losses)
    )
    assert signal(run, "grad_norm") == {}


def test_without_an_optimizer_each_call_has_its_loss(watch, signal):
    with watch(model := mlp()) as run:
        losses = train(model, sgd(model), 3)
    assert signal(run, "loss") == pytest.approx({n: x.item() for n, x in enumerate(losses)})


def test_a_nan_loss_that_nobody_logs_alerts_under_a_scaler(watch, client):
    model, scaler = mlp(), torch.amp.GradScaler("cpu")
    with watch(model, optimizer := sgd(model), scaler=scaler) as run:
        for step in range(9):
            loss = model(batch(step)).square().mean() * {3: 1e38, 6: math.nan}.get(step, 1)
            scaler.scale(loss).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    (alert,) = client.alerts(run.id)
    assert (alert["rule"], alert["step"], alert["severity"]) == ("non_finite", 6, "critical")


def test_the_rate_is_that_of_each_update_and_spans_the_groups(watch, signal):
    model = mlp()
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.4}]
    optimizer = torch.optim.SGD(groups, 0.1)
    run, schedule = watch(model, optimizer), torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for _ in range(3):
        train(model, optimizer, 1)
        schedule.step()
    assert signal(run, "lr", "min") == pytest.approx({0: 0.1, 1: 0.05, 2: 0.025})
    assert signal(run, "lr", "max") == pytest.approx({0: 0.4, 1: 0.2, 2: 0.1})


def test_a_wait_is_what_passes_outside_the_model(watch, signal, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("layerwatch._signals.timing.now", lambda: clock[0])
    model = mlp()
    model[0].register_forward_hook(lambda *_: clock.append(clock.pop() + 1))
    run = watch(model, optimizer := sgd(model))
    for _ in range(3):
        for _ in range(2):
            clock[0] += 10
            model(batch()).sum().backward()
        clock[0] += 100
        optimizer.step()
    assert signal(run, "wait_seconds") == {0: 10, 1: 20, 2: 20}
    assert signal(run, "step_seconds") == {0: 112, 1: 122, 2: 122}


def test_memory_follows_what_the_program_keeps(watch, signal):
    run, kept = watch(model := mlp(), optimizer := sgd(model)), []
    for _ in range(2):
        train(model, optimizer, 1)
        kept.append(torch.ones(50_000_000))
        time.sleep(0.06)
    before, after = signal(run, "memory_bytes").values()
    assert after - before == pytest.approx(2e8, rel=0.2)


@pytest.mark.parametrize("is_fused", [False, True])
def test_adams_ratio(watch, read, is_fused):
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.99), fused=is_fused)
    run = watch(model, optimizer)
    train(model, optimizer, 10)
    (model(batch()).square().mean() * 30).backward()
    optimizer.step()
    weight = model[0].weight
    second = (optimizer.state[weight]["exp_avg_sq"] / (1 - 0.99**11)).clamp(min=1e-16)
    (record,) = read(run, kind="signal", layer="0", tensor="adam_ratio")
    assert record["step"] == 10
    assert record["mean"] == pytest.approx((weight.grad**2 / second).mean().sqrt().item(), 1e-4)
    assert record["mean"] > 2


def test_a_logged_name_stays_apart_and_wins_where_no_kind_is_given(watch, client):
    with watch(model := mlp(), optimizer := sgd(model)) as run:
        train(model, optimizer, 2, run)
    assert {r["kind"] for r in client.records(run.id, tensor="loss")} == {"metric"}
    assert {r["kind"] for r in client.records(run.id, tensor="lr")} == {"signal"}
    assert len(client.records(run.id, kind="signal", tensor="loss")) == 2
    rule = {"name": "huge", "above": 1e6}
    assert client.backtest(run.id, rules=[rule]) == client.backtest(run.id)
    alerts = client.backtest(run.id, rules=[rule | {"kind": "signal"}])
    assert any("`memory_bytes`" in each["message"] for each in alerts)


def test_kinds_can_leave_signals_out(watch, read):
    run = watch(model := mlp(), optimizer := sgd(model), kinds="output")
    train(model, optimizer, 2)
    assert read(run, kind="signal") == []


@pytest.mark.gpu
def test_a_gpus_wait_is_its_own_idle_time(watch, signal):
    run, x = watch(model := mlp().cuda(), optimizer := sgd(model)), batch().cuda()
    for step in range(4):
        time.sleep(0.2 * (step == 3))
        (loss := model(x).sum()).backward()
        torch.cuda.synchronize()
        # The host waits for this after the step, and the GPU does not.
        torch.cuda._sleep(400_000_000)
        optimizer.step()
        loss.item()
    waits = signal(run, "wait_seconds")
    assert waits[2] < 0.05 < 0.15 < waits[3]
    assert min(signal(run, "host_memory_bytes").values()) > 0


def test_signals_leave_with_their_own_steps(watch, monkeypatch):
    """The alerts pass over a part that comes in a later batch than the next step's."""
    steps, add = [], Outbox.add
    monkeypatch.setattr(Outbox, "add", lambda o, x: (steps.extend(x.parts.rows["step"]), add(o, x)))
    with watch(model := mlp(), optimizer := sgd(model)) as run:
        train(model, optimizer, 30, run)
    assert steps == sorted(steps)
    assert set(steps) == set(range(30))
