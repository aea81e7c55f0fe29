"""`skip_bad_steps`."""

import copy
from contextlib import suppress
from functools import partial
from unittest import mock

import pytest
import pytorch_optimizer
import torch
from torch import nn

from tests.support.faults import NAN, STEP, Model, adam, factors, loss_of, told, train, warnings_of
from tests.support.training import assert_training_unchanged

OPTIMIZERS = {
    "AdamW": adam,
    "fused AdamW": partial(adam, fused=True),
    "SGD": lambda model: torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=0.1),
    "fused SGD": lambda model: torch.optim.SGD(model.parameters(), 0.01, 0.9, fused=True),
    "one that counts in its groups": lambda model: pytorch_optimizer.Lamb(model.parameters()),
}
each_optimizer = pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)


def normed():
    return Model(norm=nn.BatchNorm1d)


def state(model, *optimizers):
    states = [each.state_dict() for each in optimizers]
    steps = [group.get("step", 0) for each in states for group in each["param_groups"]]
    return copy.deepcopy((model.state_dict(), [each["state"] for each in states], steps))


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def skipped(client, run):
    assert run.flush()
    return [step["step"] for step in client.steps(run.id) if step["skipped"]]


@each_optimizer
@pytest.mark.parametrize(("where", "factor"), [("forward", NAN), ("backward", 1e5)])
def test_a_bad_step_leaves_everything_as_it_was_and_still_alerts(
    watch, client, optimizer, where, factor
):
    run = watch(model := normed(), optimizer := optimizer(model), skip_bad_steps=True)
    train(model, optimizer, run, None, None, steps=STEP)
    before = state(model, optimizer)
    train(model, optimizer, run, where, factors(factor), steps=1, at=[0])
    assert_same(state(model, optimizer), before)
    train(model, optimizer, run, None, None, steps=8)
    assert not torch.equal(model.head.weight, before[0]["head.weight"])
    assert skipped(client, run) == [STEP]
    (alert,) = warnings_of(client, run)
    assert told(alert)[1:] == (STEP, "blocks.1", ["0/5"])
    assert "skipped_step" in [each["rule"] for each in alert["effects"]]
    assert client.run(run.id)["skipped_steps"] == 1
    assert [each["step"] for each in client.boundaries(run.id) if each["skipped"]] == [STEP]


@each_optimizer
def test_healthy_training_keeps_its_bits(watch, client, optimizer):
    def loop(model, optimizer):
        for step in range(40):
            optimizer.zero_grad()
            loss_of(model, step).backward()
            optimizer.step()
        return state(model, optimizer)

    run = assert_training_unchanged(watch, normed, loop, optimizer, every=10, skip_bad_steps=True)
    assert skipped(client, run) == []


@each_optimizer
def test_a_bad_first_step_makes_no_state_and_has_no_update(watch, client, optimizer):
    run = watch(model := normed(), optimizer := optimizer(model), skip_bad_steps=True)
    before = state(model, optimizer)
    train(model, optimizer, run, "forward", factors(NAN), steps=1, at=[0])
    assert_same(state(model, optimizer), before)
    assert skipped(client, run) == [0]
    assert client.records(run.id, kind="update") == []


def test_a_fused_optimizer_reads_no_tensor(offline):
    run = offline(model := normed(), optimizer := adam(model, fused=True), skip_bad_steps=True)
    train(model, optimizer, run, None, None, steps=2)
    before, loss = state(model, optimizer), loss_of(model, 2, "forward", factors(NAN))
    loss.backward()
    refuse = mock.Mock(side_effect=AssertionError("it would wait for a device"))
    with mock.patch.multiple(torch.Tensor, item=refuse, __bool__=refuse, __float__=refuse):
        optimizer.step()
    assert_same(state(model, optimizer), before)
    assert "found_inf" not in vars(optimizer)


@pytest.mark.parametrize("fused", [False, True])
def test_spikes_that_go_on_are_let_through_and_nans_never(watch, client, fused):
    run = watch(model := Model(), optimizer := adam(model, fused=fused), skip_bad_steps=True)
    train(model, optimizer, run, "loss", factors(1e5), steps=STEP + 12, at=range(STEP, 99))
    train(model, optimizer, run, "loss", factors(NAN), steps=8, at=range(8))
    assert skipped(client, run) == [*range(STEP, STEP + 5), *range(STEP + 12, STEP + 20)]
    said = [each["message"] for alert in warnings_of(client, run) for each in alert["effects"]]
    assert any("from step 28 on such steps are no longer skipped" in each for each in said)


@pytest.mark.parametrize("fused", [False, True])
def test_under_a_scaler_only_a_forward_nan_restores_the_statistics(watch, client, fused):
    def loop(model, optimizer, bad=None):
        scaler = torch.amp.GradScaler("cpu", 2.0**22, growth_interval=3)
        for step in range(30):
            with torch.autocast("cpu", torch.float16):
                loss = loss_of(model, step, "forward" if step == bad else None, factors(NAN))
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return state(model, optimizer)

    optimizer = partial(adam, fused=fused)
    run = assert_training_unchanged(watch, normed, loop, optimizer, every=10, skip_bad_steps=True)
    assert len(skipped(client, run)) > 5
    assert warnings_of(client, run) == []
    watch(model := normed(), optimizer := optimizer(model), skip_bad_steps=True)
    # No hook comes after the last step.
    assert all(each.isfinite().all() for each in loop(model, optimizer, 29)[0].values())


def test_an_explosion_that_batch_norm_hides_is_skipped_and_the_alert_says_so(watch, client):
    model = normed()
    model.stem = nn.Sequential(nn.BatchNorm1d(4), model.stem)
    run = watch(model, optimizer := adam(model), skip_bad_steps=True)
    train(model, optimizer, run, "input", factors(1e4))
    assert model.stem[0].running_var.max() < 3
    assert skipped(client, run) == [STEP]
    (alert,) = warnings_of(client, run)
    assert alert["step"] == STEP
    assert "was skipped" in alert["message"]


def test_the_optimizers_of_one_backward_pass_skip_together(watch, client):
    model = normed()
    both = [adam(model.head), adam(nn.ModuleList([model.stem, model.blocks]), fused=True)]
    run = watch(model, both, skip_bad_steps=True)
    for step in range(6):
        before = state(model, *both)
        model.zero_grad()
        loss_of(model, step, "backward" if step == 3 else None, factors(NAN)).backward()
        for each in both:
            each.step()
        assert torch.equal(model.head.weight, before[0]["head.weight"]) == (step == 3)
        if step == 3:
            assert_same(state(model, *both), before)
    assert skipped(client, run) == [3]


@pytest.mark.parametrize("fused", [False, True])
def test_with_a_closure_and_accumulation(offline, fused):
    offline(model := normed(), optimizer := adam(model, fused=fused), skip_bad_steps=True)
    for step in range(4):
        before = state(model, optimizer)
        loss_of(model, step, "forward" if step == 3 else None, factors(NAN)).backward()
        optimizer.step(lambda: loss_of(model, 9).backward())
        optimizer.zero_grad()
    assert_same(state(model, optimizer), before)


def test_under_compile(offline):
    torch.compiler.reset()
    run = offline(model := normed(), optimizer := adam(model), skip_bad_steps=True)
    forward = torch.compile(lambda x: model(x), fullgraph=True, backend="aot_eager")
    train(model, optimizer, run, None, None, steps=3, forward=forward)
    before = state(model, optimizer)
    train(model, optimizer, run, "forward", factors(NAN), steps=1, at=[0], forward=forward)
    assert_same(state(model, optimizer), before)


def test_an_interrupted_update_leaves_no_flag_behind(offline):
    run = offline(model := Model(), optimizer := adam(model, fused=True), skip_bad_steps=True)
    train(model, optimizer, run, None, None, steps=2)
    with (
        mock.patch("torch._fused_adamw_", side_effect=KeyboardInterrupt),
        suppress(KeyboardInterrupt),
    ):
        train(model, optimizer, run, "forward", factors(NAN), steps=1, at=[0])
    before = model.head.weight.clone()
    train(model, optimizer, run, None, None, steps=1)
    assert not torch.equal(model.head.weight, before)


def test_wrong_arguments(offline):
    with pytest.raises(ValueError, match="needs the `optimizer`"):
        offline(Model(), skip_bad_steps=True)
    with pytest.raises(TypeError, match="must be True or False"):
        offline(model := Model(), adam(model), skip_bad_steps="false")
