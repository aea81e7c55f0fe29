import math
import pickle
import signal

import pytest
import torch
from torch import nn

import layerwatch
from layerwatch import CheckError, checks
from tests.support.training import (
    Apply,
    Residual,
    assert_training_unchanged,
    batch,
    mlp,
    sgd,
    train,
)


def poisoned(value=math.nan):
    inputs = batch()
    inputs[2, 5] = value
    return inputs


def test_the_error_names_the_layer_the_tensor_the_step_and_the_values(offline):
    model = mlp()
    optimizer = sgd(model)
    offline(model, optimizer, checks=checks.finite())
    train(model, optimizer, 13)
    with pytest.raises(CheckError) as caught:
        model(poisoned())
    error = pickle.loads(pickle.dumps(caught.value))
    facts = (error.check, error.step, error.layer, error.kind, error.tensor)
    assert facts == ("finite", 13, "0", "output", "0")
    assert str(error) == (
        "The check `finite` failed at step 13: the output `0` of `0` has 16 of 96 values not "
        "finite: nan at [2, 0], nan at [2, 1], nan at [2, 2], and more."
    )


def test_training_goes_on_after_a_caught_error(offline):
    model = mlp()
    optimizer = sgd(model)
    run = offline(model, optimizer, every=1, checks=checks.finite(kinds="param_grad"))
    (model(batch()).sum() * math.inf).backward()
    before = model[0].weight.clone()
    with pytest.raises(CheckError, match="param_grad `weight` of `0`"):
        optimizer.step()
    assert torch.equal(model[0].weight, before)
    model.zero_grad()
    optimizer.step()
    train(model, optimizer, 2)
    assert run.step == 2
    assert list(run.dataframe("2", "update").step.unique()) == [0, 1, 2]


@pytest.mark.parametrize(
    ("check", "good", "bad", "said"),
    [
        (checks.in_range(0, 1), [0.0, 1.0], [0.5, 1.5], r"outside \[0, 1\]: 1.5 at \[1\]"),
        (checks.in_range(low=0), [0.0, math.inf], [-math.inf, 1.0], "-inf at"),
        (checks.in_range(high=0.1), [0.1], [math.nan], "nan at"),
        (checks.in_range(0, 9), [0, 9], [10, -1], r"2 of 2 values .*: 10 at \[0\], -1 at \[1\]"),
        (checks.in_range(1), [], [False], "0 at"),
        (checks.finite(), [0.0, -math.inf], [1.0, -math.inf], "-inf at"),
        (checks.finite(), [], [0.0, math.inf], "inf at"),
        (checks.custom(torch.sum), [1.0], [math.nan], "1 NaN"),
        (checks.finite(), [1j], [complex(0, math.nan)], "nanj"),
        (checks.shape([None, 2]), [[1, 2]], [[1]], r"shape \[1, 1\], not \[\*, 2\]"),
        (checks.shape(["*", -1]), [[1]], [1], r"not \[\*, \*\]"),
        (checks.shape([..., 1]), [1], 1, r"shape \[\], not \[..., 1\]"),
        (checks.shape([1, ..., 2]), [[[[1, 2]]]], [1], "not"),
        (checks.dtype(torch.int64, torch.bool), [True], [1.0], "float32, not torch.int64 or"),
        (checks.custom(lambda x: x.sum() > 0), [1.0], [-2.0], r"refused \(shape \[1\], min -2"),
        (checks.custom(lambda x: x > 0), [1.0], [3.0, -2.0], r"1 of 2 values refused: -2 at \[1\]"),
        (checks.custom(lambda x: "too long" if len(x) > 1 else None), [1], [1, 2], "too long"),
        (checks.custom(lambda x: x[1] is not None), [1, 2], [1], "refused: IndexError"),
    ],
)
def test_each_check_passes_and_fails(offline, check, good, bad, said):
    model = nn.Identity()
    offline(model, checks=check)
    model(torch.tensor(good))
    with pytest.raises(CheckError, match=said):
        model(torch.tensor(bad))


@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.bfloat16,
        torch.Tensor.to_sparse,
        torch.Tensor.t,
        lambda x: x[:, 1::2],
        lambda x: x.to(torch.float8_e5m2),
        lambda x: torch.nested.as_nested_tensor([x, x[:3]], layout=torch.jagged),
    ],
)
def test_values_are_checked_in_any_dtype_and_layout(offline, convert):
    model = nn.Identity()
    offline(model, checks=[checks.finite(), checks.in_range(-9, 9)])
    model(convert(batch()))
    with pytest.raises(CheckError, match="not finite: nan"):
        model(convert(poisoned()))


def test_each_check_has_its_own_layers_kinds_tensors_and_interval(offline):
    model, seen = Residual(), {"a": [], "b": []}
    optimizer = sgd(model)

    def note(name):
        return lambda tensor: seen[name].append((run.step, tuple(tensor.shape)))

    a = checks.custom(note("a"), layers="*.fc", exclude="blocks.0*", kinds="grad_input", every=3)
    b = checks.custom(note("b"), layers="head", kinds="param", tensors="bias", every=4)
    run = offline(model, optimizer, checks=[a, b])
    train(model, optimizer, 7)
    assert seen == {"a": [(0, (6, 8)), (3, (6, 8)), (6, (6, 8))], "b": [(0, (4,)), (4, (4,))]}
    # The checks' steps are not recorded for that.
    assert set(run.dataframe("head").step) == {0}


def test_a_function_of_a_module_and_both_its_sides(offline):
    model = mlp()
    keeps_size = checks.custom(lambda m, i, o: o.shape == i[0].shape, kinds="forward", name="size")
    offline(model, checks=keeps_size)
    with pytest.raises(CheckError, match=r"`size` failed at step 0: the forward pass of `0` is"):
        model(batch())
    offline(model, checks=checks.custom(lambda m, i, o: i[0] is not None, kinds="backward"))
    with pytest.raises(CheckError, match="the backward pass of"):
        model(batch()).sum().backward()


def test_backward_only_in_train_mode(offline):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8).eval())
    offline(model, checks=checks.backward_in_train_mode())
    model(batch()).sum().backward()
    output = model.eval()(batch())
    with pytest.raises(CheckError, match="eval mode"):
        output.sum().backward()
    model.train()[1].eval()
    offline(model, checks=checks.backward_in_train_mode(layers="*"))
    with pytest.raises(CheckError, match="of `1`"):
        model(batch()).sum().backward()


@pytest.mark.parametrize("fused", [False, True])
def test_gradients_are_unscaled_and_routine_overflows_pass(offline, fused):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)
    kinds = ("grad_output", "param_grad")
    both = [checks.finite(kinds=kinds), checks.in_range(-5, 5, kinds=kinds)]
    offline(model, optimizer, scaler=scaler, checks=both)
    for _ in range(12):
        with torch.autocast("cpu", torch.float16):
            loss = model(batch()).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert 2.0**12 < scaler.get_scale() < 2.0**24


def test_a_raised_error_is_one_stored_alert(watch, client):
    model = mlp()
    optimizer = sgd(model)
    run = watch(model, optimizer, checks=checks.finite())
    train(model, optimizer, 3)
    with pytest.raises(CheckError) as caught, run:
        model(poisoned())
    (alert,) = client.alerts(run.id)
    assert (alert["rule"], alert["severity"], alert["step"]) == ("check_failed", "critical", 3)
    assert (alert["layer"], alert["message"]) == ("0", str(caught.value))
    assert client.run(run.id)["state"] == "failed"


def test_alerts_of_checks_are_apart_fire_once_and_resolve(watch, client, notices):
    model, heard = nn.Identity(), []
    loud = checks.in_range(high=1, kinds="input", action="alert")
    quiet = checks.in_range(high=2, action="warn")
    run = watch(model, checks=[loud, quiet], on_alert=heard.append, stop_on="warning")
    for step in range(8):
        model(torch.tensor(5.0 if step in (3, 4, 6) else 0.0))
    run.flush()
    found = [(a["severity"], a["step"], a["layer"], a["state"]) for a in client.alerts(run.id)]
    assert found == [("warning", 3, "", "firing"), ("info", 3, None, "firing")]
    assert (len(heard), run.should_stop) == (2, True)
    assert [w.partition(" failed")[0] for w in notices.warnings] == [
        "layerwatch: The check `in_range 2`"
    ]
    for _ in range(40):
        model(torch.tensor(0.0))
    run.flush()
    assert [(a["state"], a["resolved_step"]) for a in client.alerts(run.id)] == [
        ("resolved", 7)
    ] * 2


def test_the_alert_of_a_check_outlives_a_killed_server(own_server):
    model = nn.Identity()
    check = checks.in_range(high=1, action="alert")
    with layerwatch.watch(model, server=own_server.start().address, checks=check) as run:
        model(torch.tensor(5.0))
        assert run.flush()
        own_server.stop(signal.SIGKILL)
        own_server.start()
        model(torch.tensor(5.0))
        assert run.flush()
        assert [alert["state"] for alert in own_server.client.alerts(run.id)] == ["firing"]


def test_alerts_need_no_server(offline, notices):
    model, heard = mlp(), []
    check = checks.finite(action="alert")
    run = offline(model, checks=check, on_alert=heard.append, stop_on="warning")
    model(poisoned())
    run.flush()
    assert [(alert.rule, alert.layer, alert.step) for alert in heard] == [("check_failed", "0", 0)]
    assert run.should_stop
    assert len(notices.alerts) == 1


def test_a_served_call_is_named_by_its_label(offline):
    model = mlp()
    run = offline(model, mode="serve", checks=checks.finite(layers="", kinds="input"))
    with torch.inference_mode():
        model(batch())
        with run.label("r-7"), pytest.raises(CheckError, match=r"at call 1 \(`r-7`\)"):
            model(poisoned())
        model(batch())


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: checks.finite(layers="blocks.0.fcc"), "nearest are 'blocks.0.fc'"),
        (lambda: checks.finite(kinds="outptu"), "nearest are 'output'"),
        (lambda: checks.finite(kinds="update"), "'update' is not known"),
        (lambda: checks.finite(kinds="param", tensors="wieght"), "nearest are 'weight'"),
        (lambda: checks.finite(action="rais"), "nearest are 'raise'"),
        (lambda: checks.finite(layer="head"), "nearest are 'layers'"),
        (lambda: checks.finite(every=0), "`every`"),
        (lambda: checks.nan_guard(kinds="output"), "no option `kinds`"),
        (lambda: checks.in_range(), "needs a number"),
        (lambda: checks.in_range(2, 1), "above"),
        (lambda: checks.shape((..., 2, ...)), "at most one"),
        (lambda: checks.dtype("float32"), "torch.float32"),
        (lambda: checks.finite, "what `layerwatch.checks` makes"),
    ],
)
def test_a_wrong_check_is_refused_at_once(make, said):
    model = Residual()
    with pytest.raises((ValueError, TypeError), match=said):
        layerwatch.watch(model, server=False, checks=make())
    assert not model._forward_hooks


def test_a_check_that_saw_nothing_says_so(offline, notices):
    model = mlp()
    with offline(model, checks=checks.finite(kinds="input", tensors="inptu")):
        model(batch())
    assert len(notices.warnings) == 1
    assert notices.warnings[0].endswith(
        "no tensor that matches its `tensors`; the nearest are 'input'"
    )


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_checks_and_statistics_leave_training_unchanged(offline, reentrant):
    def build():
        inner = Residual(dropout=0.3)
        wrapped = Apply(
            lambda x: torch.utils.checkpoint.checkpoint(inner, x, use_reentrant=reentrant)
        )
        wrapped.inner = inner
        body = inner if reentrant is None else wrapped
        return nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True), body)

    calls = []
    both = layerwatch.Statistic(
        lambda *sides: calls.append(1), layers=nn.GELU, kinds=["forward", "backward"]
    )
    assert_training_unchanged(
        offline,
        build,
        lambda model, optimizer: train(model, optimizer, 3),
        checks=[checks.finite(kinds=["input", "grad_input"]), checks.nan_guard(save_to="unused")],
        statistics=[torch.median, both],
    )
    assert len(calls) == 3 * 2 * 2


def test_checks_work_inside_a_compiled_graph(offline):
    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(8, 8), Apply(torch.sqrt), nn.Linear(8, 4))
    offline(model, sgd(model), checks=checks.nan_guard())
    with pytest.raises(CheckError) as caught:
        torch.compile(model, backend="aot_eager", fullgraph=True)(batch())
    assert caught.value.layer == "1"


def test_a_gradient_is_never_a_mask(offline):
    model = nn.Embedding(10, 4)
    offline(model, optimizer := sgd(model), checks=checks.finite())
    (-(model(torch.tensor([1, 2])) + 100).exp().sum()).backward()
    with pytest.raises(CheckError, match="8 of 40 values not finite"):
        optimizer.step()


@pytest.mark.parametrize("check", [checks.finite(), checks.nan_guard()], ids=repr)
def test_every_evaluation_of_a_closure_is_checked(offline, check):
    model, calls = mlp(), iter(range(99))
    optimizer = torch.optim.LBFGS(model.parameters())
    offline(model, optimizer, checks=check)

    def closure():
        optimizer.zero_grad()
        loss = model(batch()).square().sum() + (model[0].bias * 0 + (next(calls) < 1)).sqrt().sum()
        loss.backward()
        return loss

    with pytest.raises(CheckError):
        optimizer.step(closure)
    assert model[0].bias.isfinite().all()
