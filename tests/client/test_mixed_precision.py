import copy
import gc

import pytest
import torch

from layerwatch._torch import optimizers
from tests.support.reference import assert_matches, reference
from tests.support.training import assert_training_unchanged, batch, mlp, sgd, steps_of, train

OVERFLOWS = (1, 4, 5, 7)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def new_scaler(device="cpu"):
    return torch.amp.GradScaler(device, init_scale=1024, growth_interval=2)


def scaled_training(model, optimizer, scaler, run=None, unscale=False, overflows=OVERFLOWS):
    device = model[0].weight.device
    for step in range(8):
        loss = model(batch(step).to(device)).square().mean()
        scaler.scale(loss * (1e38 if step in overflows else 1)).backward()
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if run is not None:
            run.log(loss=loss)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_records_are_free_of_the_scale_across_overflows(watch, client, fused, unscale, device):
    model = mlp().to(device)
    twin = copy.deepcopy(model)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1, fused=fused), new_scaler(device)
    with watch(model, optimizer, scaler=scaler, every=1, histograms_every=1) as run:
        scaled_training(model, optimizer, scaler, run, unscale)

    taken = [step for step in range(8) if step not in OVERFLOWS]
    for kind, steps in {"param_grad": taken, "update": taken, "param": list(range(8))}.items():
        assert steps_of(client.records(run.id, kind=kind)) == steps
    assert steps_of(client.records(run.id, kind="metric")) == list(range(8))
    facts = client.steps(run.id)
    assert tuple(step["step"] for step in facts if step["skipped"]) == OVERFLOWS
    assert [step["loss_scale"] for step in facts] == [1024, 1024, 512, 512, 1024, 512, 256, 256]
    assert client.run(run.id)["skipped_steps"] == len(OVERFLOWS)
    assert client.alerts(run.id) == []
    for step in taken:
        output = twin(batch(step).to(device))
        output.retain_grad()
        output.square().mean().backward()
        at = {"layer": "2", "min_step": step, "max_step": step}
        for filters, gradient in [
            ({"kind": "grad_output"}, output.grad),
            ({"kind": "param_grad", "tensor": "weight"}, twin[2].weight.grad),
        ]:
            (record,) = client.records(run.id, **at, **filters)
            assert_matches(record, reference(gradient))
            assert (
                record["histogram"]["lower"][-1] <= record["max"] < record["histogram"]["upper"][-1]
            )
        sgd(twin).step()
        twin.zero_grad()


def assert_gradients_are_plain(read, run, steps):
    for kind in ("grad_output", "param_grad"):
        records = [each for each in read(run, kind=kind) if each["step"] in steps]
        assert steps_of(records) == steps
        assert all(record["l2"] < 10 for record in records)


@pytest.mark.parametrize("overflows", [[3], [0, 1]])
@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_that_was_not_given_is_followed_from_the_first_gradient(
    watch, read, client, notices, fused, overflows
):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=fused)
    run = watch(model, optimizer, every=1)
    scaled_training(model, optimizer, new_scaler(), overflows=overflows)
    taken = [step for step in range(8) if step not in overflows]
    assert steps_of(read(run, kind="update")) == taken
    assert_gradients_are_plain(read, run, taken)
    facts = client.steps(run.id)
    assert [step["step"] for step in facts if step["skipped"]] == overflows
    assert facts[0]["loss_scale"] == 1024
    assert (notices.warnings, client.alerts(run.id), client.run(run.id)["skipped"]) == ([], [], {})


def test_a_scaler_is_found_without_an_optimizer(watch, read):
    run = watch(model := mlp(), every=1)
    scaled_training(model, sgd(model), new_scaler(), overflows=())
    assert_gradients_are_plain(read, run, list(range(8)))


def test_a_scaler_that_was_in_use_before_costs_one_listed_step(watch, read, client):
    model, scaler = mlp(), new_scaler()
    scaled_training(model, optimizer := sgd(model), scaler, overflows=())
    run = watch(model, optimizer, every=1)
    scaled_training(model, optimizer, scaler, overflows=[3])
    assert_gradients_are_plain(read, run, [1, 2, 4, 5, 6, 7])
    assert read(run, kind="grad_output", max_step=0) == []
    assert client.run(run.id)["skipped"] == {"a GradScaler may have scaled it: pass `scaler=`": 3}


def test_so_does_one_that_gc_freeze_hides(watch, read, client, monkeypatch):
    # Later tests must not inherit this one's search.
    monkeypatch.setattr(optimizers, "_last_search", optimizers._Search([], [], is_complete=False))
    model, scaler = mlp(), new_scaler()
    run = watch(model, optimizer := sgd(model), every=1)
    gc.freeze()
    try:
        scaled_training(model, optimizer, scaler, overflows=[3])
    finally:
        gc.unfreeze()
    assert_gradients_are_plain(read, run, [1, 2, 4, 5, 6, 7])
    assert read(run, kind="grad_output", max_step=0) == []
    assert client.run(run.id)["skipped"] == {"a GradScaler may have scaled it: pass `scaler=`": 3}


def test_another_models_scaler_is_left_alone(watch, read, client):
    other, scaler = mlp(), new_scaler()
    scaled_training(other, sgd(other), scaler, overflows=())
    run = watch(model := mlp(), optimizer := sgd(model), every=1)
    output = model(batch())
    output.retain_grad()
    output.square().mean().backward()
    optimizer.step()
    assert_matches(*read(run, layer="2", kind="grad_output"), reference(output.grad))
    assert client.run(run.id)["skipped"] == {}


def two_networks(scalers, watch, **options):
    """Each has its own pass, step and update. Returns the true gradients of their outputs."""
    models = {"a": mlp(), "b": mlp()}
    steppers = {name: sgd(model) for name, model in models.items()}
    run, expected = watch(models, list(steppers.values()), every=1, **options), {}
    for step in range(4):
        for (name, model), scaler in zip(models.items(), scalers, strict=True):
            output = model(batch(step))
            expected[step, name] = 2 * output.detach() / output.numel()
            scaler.scale(output.square().mean()).backward()
            scaler.step(steppers[name])
            scaler.update()
            model.zero_grad()
    return run, expected


@pytest.mark.parametrize("is_given", [True, False])
def test_two_optimizers_with_an_update_after_each(watch, read, is_given):
    scaler = torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=1)
    run, expected = two_networks([scaler] * 2, watch, scaler=scaler if is_given else None)
    for (step, name), gradient in expected.items():
        found = read(run, layer=f"{name}.2", kind="grad_output", min_step=step, max_step=step)
        assert_matches(*found, reference(gradient))


def test_two_scalers_give_no_wrong_number(watch, read, client):
    scalers = [torch.amp.GradScaler("cpu", init_scale=scale) for scale in (4, 1024)]
    run, expected = two_networks(scalers, watch)
    for record in read(run, layer="*.2", kind="grad_output"):
        assert_matches(record, reference(expected[record["step"], record["layer"][0]]))
    assert steps_of(read(run, kind="param_grad")) == [0, 1, 2, 3]
    assert list(client.run(run.id)["skipped"]) == [
        "several GradScalers, of which any may have scaled it"
    ]


def test_autocast_with_a_scaler_is_bit_identical(watch, read):
    scalers = []

    def optimizer(model):
        scalers.append(new_scaler())
        return sgd(model)

    def loop(model, stepper):
        with torch.autocast("cpu", torch.float16, cache_enabled=False):
            scaled_training(model, stepper, scalers[-1])
        return scalers[-1].get_scale()

    def watch_scaled(*args, **options):
        return watch(*args, scaler=scalers[-1], **options)

    run = assert_training_unchanged(watch_scaled, mlp, loop, optimizer)
    assert steps_of(read(run, kind="output")) == list(range(8))


@pytest.mark.parametrize("is_given", [True, False])
def test_a_disabled_scaler_changes_nothing(watch, read, client, notices, is_given):
    model = mlp()
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu", enabled=False)
    run = watch(model, optimizer, scaler=scaler if is_given else None, every=1)
    scaled_training(model, optimizer, scaler, overflows=())
    assert notices.warnings == []
    assert steps_of(read(run, kind="update")) == list(range(8))
    assert {step["loss_scale"] for step in client.steps(run.id)} == {None}


def test_a_sweep_searches_the_heap_for_scalers_once(offline, monkeypatch):
    def trial():
        offline(model := mlp(), optimizer := sgd(model))
        train(model, optimizer, 1)

    gc.collect()
    searches, search = [], gc.get_referrers

    def counted(*kinds):
        # Keeping the classes would look like a new scaler.
        searches.append(torch.amp.GradScaler in kinds)
        return search(*kinds)

    monkeypatch.setattr(gc, "get_referrers", counted)
    for _ in range(3):
        trial()
    assert sum(searches) <= 1


def summed_step(model, optimizer, scaler):
    """The gradient of each output is 1."""
    loss = model(batch()).sum()
    if scaler is None:
        loss.backward(), optimizer.step()
    else:
        scaler.scale(loss).backward(), scaler.step(optimizer), scaler.update()
    optimizer.zero_grad()


def output_gradients(read, run):
    return {r["step"]: r["mean"] for r in read(run, layer="2", kind="grad_output")}


@pytest.mark.parametrize("is_made_early", [False, True])
def test_scalers_that_come_and_go(watch, read, is_made_early):
    model, scaler = mlp(), new_scaler() if is_made_early else None
    run = watch(model, optimizer := torch.optim.SGD(model.parameters(), 1e-3), every=2)
    for _ in range(4):
        summed_step(model, optimizer, None)
    for epoch in range(3):
        scaler = scaler if is_made_early and not epoch else new_scaler()
        for _ in range(3):
            summed_step(model, optimizer, scaler)
    assert output_gradients(read, run) == dict.fromkeys(range(0, 13, 2), 1.0)


def test_a_scaler_for_each_step_gives_no_wrong_number_and_few_searches(watch, read):
    run = watch(model := mlp(), optimizer := torch.optim.SGD(model.parameters(), 1e-3), every=1)
    for _ in range(20):
        summed_step(model, optimizer, new_scaler())
    found = output_gradients(read, run)
    assert (set(found.values()), len(found) <= 8) == ({1.0}, True)


def test_a_backward_pass_without_the_scaler_is_not_divided(watch, read):
    model, scaler = mlp(), new_scaler()
    run = watch(
        model, optimizer := torch.optim.SGD(model.parameters(), 1e-3), scaler=scaler, every=1
    )
    for step in range(4):
        summed_step(model, optimizer, scaler if step < 2 else None)
    # A product cannot be told from a scaled loss, so it is left out while the scaler is idle.
    (model(batch()).sum() * 2).backward(), optimizer.step()
    summed_step(model, optimizer, scaler)
    (scaler.scale(model(batch()).sum() * 2) / 2).backward()
    assert output_gradients(read, run) == dict.fromkeys([0, 1, 2, 3, 6], 1.0)
