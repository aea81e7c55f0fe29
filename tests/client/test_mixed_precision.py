import copy

import pytest
import torch

from tests.support.reference import assert_matches, reference
from tests.support.training import assert_training_unchanged, batch, mlp, sgd, steps_of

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


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_that_was_not_given_is_found_with_one_warning(watch, read, client, notices, fused):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=fused)
    run = watch(model, optimizer, every=1)
    scaled_training(model, optimizer, new_scaler(), overflows=[3])
    (warning,) = notices.warnings
    assert "pass `scaler=`" in warning
    assert steps_of(read(run, kind="update")) == [0, 1, 2, 4, 5, 6, 7]
    assert all(record["l2"] < 10 for record in read(run, kind="param_grad"))
    assert all(record["l2"] < 10 for record in read(run, kind="grad_output", min_step=4))
    assert client.steps(run.id)[0]["loss_scale"] == 1024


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
