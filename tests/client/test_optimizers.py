"""Optimizers that come later, and those that wrap another."""

import pytest
import pytorch_optimizer as others
import torch
from torch import nn
from torch.optim import optimizer as torch_optimizers

from tests.support.reference import assert_matches, reference
from tests.support.training import batch, mlp, sgd, steps_of, train


def assert_one_batch_a_step(read, run, steps):
    for kind in ("input", "metric"):
        records = read(run, kind=kind)
        assert steps_of(records) == list(range(steps))
        assert {record["numel"] for record in records} == {48 if kind == "input" else 1}


def test_a_new_optimizer_takes_over(watch, read, client, notices):
    model = mlp()
    first = torch.optim.Adam(model.parameters(), 0.01)
    run = watch(model, first, every=2)
    train(model, first, 3, run)
    train(model, sgd(model), 3, run)
    train(model, first, 3, run)
    assert_one_batch_a_step(read, run, 9)
    assert steps_of(read(run, kind="update")) == [0, 2, 4, 6, 8]
    rates = [step["learning_rates"] for step in client.steps(run.id)]
    assert rates == [[0.01], [0.01], [0.1], [0.01], [0.01]]
    assert (notices.warnings, client.alerts(run.id)) == ([], [])


@pytest.mark.parametrize("old", ["dropped", "frozen"])
def test_a_second_phase_that_trains_other_parameters(watch, read, old):
    model = mlp()
    run = watch(model, optimizer := sgd(model[2]), every=1)
    train(model, optimizer, 3, run)
    if old == "dropped":
        del optimizer
    else:
        model[2].requires_grad_(False)
    train(model, sgd(model[0]), 3, run)
    assert_one_batch_a_step(read, run, 6)
    moved = [r["step"] for r in read(run, layer="0", kind="update", tensor="weight") if r["ratio"]]
    assert moved == [3, 4, 5]


def test_a_second_phase_beside_an_idle_optimizer_merges_two_steps_and_keeps_count(watch):
    model = mlp()
    run = watch(model, first := sgd(model[2]))
    train(model, first, 3)
    train(model, sgd(model[0]), 10)
    assert run.step == 12


def gan_iteration(run, generator, critic, of_generator, of_critic):
    """Says how far the generator's last weights moved."""
    fake = generator(batch())
    critic(fake.detach()).mean().backward()
    of_critic.step(), critic.zero_grad()
    critic(fake).mean().backward()
    before = generator.weight.detach().clone()
    of_generator.step(), generator.zero_grad(), critic.zero_grad()
    run.log(loss=1.0)
    return float((generator.weight.detach() - before).norm())


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("made_again_at", [None, 3])
def test_a_gans_iterations_are_its_steps(watch, read, order, made_again_at):
    models = {"g": nn.Linear(8, 8), "d": mlp()}
    optimizers, moves = [sgd(each) for each in models.values()], []
    run = watch(models, optimizers[::order], every=1)
    for step in range(6):
        if step == made_again_at:
            optimizers = [sgd(each) for each in models.values()]
        moves.append(gan_iteration(run, *models.values(), *optimizers))
    updates = read(run, layer="g", kind="update", tensor="weight")
    assert [r["l2"] for r in updates] == pytest.approx(moves, rel=1e-4)
    for records in (updates, read(run, kind="metric"), read(run, layer="g", kind="grad_output")):
        assert [r["step"] for r in records] == list(range(6))


@pytest.mark.parametrize("is_listed_first", [True, False])
def test_listed_optimizers_that_take_turns_on_one_model(watch, read, is_listed_first):
    model = mlp()
    first, second = sgd(model), torch.optim.Adam(model.parameters())
    run = watch(model, [first, second] if is_listed_first else [second, first], every=5)
    train(model, first, 8), train(model, second, 8)
    assert (run.step, steps_of(read(run, kind="update"))[-3:]) == (15, [5, 10, 15])


def test_a_generators_pretraining_counts_its_steps(watch, read):
    models = {"g": nn.Linear(8, 8), "d": mlp()}
    run = watch(models, optimizers := [sgd(each) for each in models.values()], every=5)
    train(models["g"], optimizers[0], 11)
    assert (run.step, steps_of(read(run, layer="g", kind="update"))) == (10, [0, 5, 10])
    for _ in range(3):
        train(lambda x: models["d"](models["g"](x)), optimizers[0], 1)
        train(models["d"], optimizers[1], 1)
    assert run.step == 13


def test_a_critics_several_updates_are_one_step(watch):
    generator, critic = nn.Linear(8, 8), mlp()
    run = watch({"g": generator, "d": critic}, optimizers := [sgd(critic), sgd(generator)])
    for _ in range(3):
        train(critic, optimizers[0], 4, inputs=lambda step: generator(batch(step)).detach())
        train(lambda x: critic(generator(x)), optimizers[1], 1)
    assert run.step == 2


def test_an_optimizer_that_misses_every_sampled_step_is_listed(watch, client):
    actor, critic = nn.Linear(8, 8), mlp()
    run = watch({"a": actor, "c": critic}, optimizers := [sgd(actor), sgd(critic)], every=2)
    for step in range(12):
        train(critic, optimizers[1], 1)
        train(actor, optimizers[0], 1 - step % 2)
    assert run.flush()
    (reason,) = client.run(run.id)["skipped"]
    assert "only between the sampled steps" in reason


def test_a_frozen_model_in_eval_mode_does_not_set_the_updates_phase(watch, read):
    encoder, head = nn.Linear(8, 8).eval().requires_grad_(False), mlp()
    run = watch({"encoder": encoder, "head": head}, optimizer := sgd(head))
    train(lambda x: head(encoder(x)), optimizer, 1)
    assert {r["phase"] for r in read(run, layer="head*")} == {"train"}


@pytest.mark.parametrize("given", ["first", "second", "both in the other order"])
def test_two_optimizers_on_one_backward_pass_share_its_step(watch, read, client, given):
    model = mlp()
    first, second = sgd(model[0]), sgd(model[2])
    run = watch(model, {"first": first, "second": second}.get(given, [second, first]), every=1)
    changes = []
    for step in range(4):
        before = model[2].weight.detach().clone()
        (loss := model(batch(step)).square().mean()).backward()
        first.step(), second.step(), model.zero_grad()
        changes.append(model[2].weight.double() - before)
        run.log(loss=loss)
    assert_one_batch_a_step(read, run, 4)
    records = read(run, layer="2", kind="update", tensor="weight")
    assert [(r["step"], r["numel"]) for r in records] == [(step, 64) for step in range(4)]
    for record, change in zip(records, changes, strict=True):
        assert_matches(record, reference(change))


def test_a_critic_that_was_not_given_ends_no_step(watch):
    generator, critic = nn.Linear(8, 8), mlp()
    optimizer, critic_optimizer = sgd(generator), sgd(critic)
    run = watch({"generator": generator, "critic": critic}, optimizer)
    for _ in range(4):
        train(critic, critic_optimizer, 3)
        train(generator, optimizer, 1)
    assert run.step == 3


def test_another_models_optimizer_is_ignored(watch, read):
    run = watch(model := mlp(), optimizer := sgd(model))
    other = mlp()
    for _ in range(3):
        train(model, optimizer, 1, run)
        train(other, sgd(other), 2)
    assert_one_batch_a_step(read, run, 3)
    run.close()
    assert not torch_optimizers._global_optimizer_pre_hooks


def with_closure(optimizer, closure):
    closure()
    optimizer.step(closure)


def in_two_calls(optimizer, closure):
    closure()
    optimizer.first_step(zero_grad=True)
    closure()
    optimizer.second_step(zero_grad=True)


def plainly(optimizer, closure):
    closure()
    optimizer.step()


def schedule_free(model):
    optimizer = others.ScheduleFreeWrapper(sgd(model))
    optimizer.train()
    return optimizer


class Several:
    """Not an `Optimizer`, as when Muon and Adam share a model."""

    def __init__(self, model):
        self.optimizers = [sgd(model[0]), sgd(model[2])]

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()

    def zero_grad(self):
        for optimizer in self.optimizers:
            optimizer.zero_grad()


def sam(model):
    return others.SAM(model.parameters(), torch.optim.SGD, lr=0.1)


WRAPPERS = {
    "SAM": (sam, with_closure),
    "SAM in two calls": (sam, in_two_calls),
    "Lookahead": (lambda model: others.Lookahead(sgd(model), k=2), plainly),
    "OrthoGrad": (lambda model: others.OrthoGrad(sgd(model)), plainly),
    "TRAC": (lambda model: others.TRAC(sgd(model)), plainly),
    "schedule-free": (schedule_free, plainly),
    "several": (Several, plainly),
}


@pytest.mark.parametrize(("build", "take_step"), WRAPPERS.values(), ids=WRAPPERS)
def test_a_wrappers_update_is_the_true_change(watch, read, client, build, take_step):
    model = mlp()
    optimizer, weight, weights = build(model), model[0].weight, []
    run = watch(model, optimizer, every=1)
    for step in range(6):
        weights.append(weight.detach().double())
        optimizer.zero_grad()
        take_step(optimizer, lambda step=step: model(batch(step)).square().mean().backward())
    weights.append(weight.detach().double())
    assert run.step == 5
    for kind in ("param", "update"):
        records = read(run, layer="0", kind=kind, tensor="weight")
        assert steps_of(records) == list(range(6))
        for record, before, after in zip(records, weights, weights[1:], strict=False):
            true = (before if kind == "param" else after - before).norm().item()
            assert (record["numel"], record["l2"]) == (128, pytest.approx(true, rel=1e-4, abs=1e-9))
    assert client.run(run.id)["skipped"] == {}


def test_weights_that_a_wrapper_swaps_for_validation_give_no_update(watch, read, client):
    class Averaging(Several):
        def eval(self):
            model[0].weight.data.zero_()

    run = watch(model := mlp(), optimizer := Averaging(model), every=1)
    train(model, optimizer, 3)
    optimizer.eval()
    with torch.no_grad():
        model.eval()(batch())
    assert steps_of(read(run, kind="update")) == [0, 1]
    assert client.run(run.id)["skipped"] == {"the optimizer swapped the weights first": 2}


def test_a_scheduler_is_no_optimizer(watch):
    model = mlp()
    with pytest.raises(TypeError, match="not StepLR"):
        watch(model, torch.optim.lr_scheduler.StepLR(sgd(model), 1))
