import pytest
import torch
from torch import nn

import layerwatch
from layerwatch import Statistic
from tests.support.training import Apply, Residual, batch, mlp, sgd, train


def values(run, **filters):
    frame = run.dataframe(kind="statistic", **filters)
    return dict(zip(frame.tensor, frame["mean"], strict=True))


def test_a_statistic_is_stored_queried_and_alerted_on(watch, read, client):
    model = mlp()
    optimizer = sgd(model)
    client.put_rule("peak", project="peaks", kind="statistic", tensor="peak/*", above=50)
    peak = Statistic(lambda x: x.abs().max(), "peak", layers="0", kinds="input", every=2)
    run = watch(model, optimizer, project="peaks", statistics=peak)
    train(model, optimizer, 5, inputs=lambda step: batch(step) * (100 if step == 4 else 1))
    run.close()
    found = [(r["step"], r["layer"], r["tensor"], r["mean"]) for r in read(run, kind="statistic")]
    peaks = [batch(step).abs().max() * (100 if step == 4 else 1) for step in range(5)]
    assert found == [(s, "0", "peak/input/input", peaks[s].item()) for s in (0, 2, 4)]
    assert [(a["step"], a["layer"]) for a in client.alerts(run.id) if a["rule"] == "peak"] == [
        (4, "0")
    ]


def test_results_may_be_dicts_vectors_or_nothing(offline):
    def parts(x):
        return {"rows": len(x), "sums": x.sum(1)}

    model = nn.Identity()
    run = offline(model, statistics=[parts, Statistic(lambda x: None)])
    model(torch.tensor([[1.0, 2.0], [3.0, 4.0]]))
    assert values(run) == {"parts/rows/output/0": 2, "parts/sums/output/0": 5}


def test_gradients_are_free_of_the_loss_scale(offline):
    model, scaler = nn.Linear(8, 1), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    sums = Statistic(torch.sum, kinds=["grad_output", "param_grad"], tensors=["0", "bias"])
    sides = Statistic(lambda m, i, o: o[0].sum(), "sum", kinds="backward")
    run = offline(model, optimizer, scaler=scaler, statistics=[sums, sides])
    scaler.scale(model(batch()).sum()).backward()
    scaler.step(optimizer)
    assert values(run) == dict.fromkeys(
        ["sum/grad_output/0", "sum/backward", "sum/param_grad/bias"], 6
    )


class Pair(nn.Module):
    def forward(self, a, b, constant):
        return a * b + a + constant, b.exp()


@pytest.mark.parametrize("inner", [nn.Linear(8, 8), Residual(), Pair()])
def test_both_sides_of_a_backward_pass_are_what_torch_reports(offline, inner):
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = inner

        def forward(self, x):
            shared = x * 2
            if isinstance(inner, Pair):
                return inner(shared, x, x.detach())[0].square().sum() + shared.sum()
            return inner(shared).square().sum() + shared.sum()

    model, ours, torchs = Outer(), [], []
    with inner.register_full_backward_hook(lambda _, *sides: torchs.append(sides)):
        model(batch().requires_grad_()).backward()
    note = Statistic(lambda _, *sides: ours.append(sides), layers="inner", kinds="backward")
    offline(model, statistics=note)
    model(batch().requires_grad_()).backward()
    assert len(ours) == 1
    if isinstance(inner, Pair):
        # Torch reports a gradient even for an input that needs none.
        assert ours[0][0][2] is None
        ours, torchs = (
            [(inputs[:2], outputs) for inputs, outputs in each] for each in (ours, torchs)
        )
    torch.testing.assert_close(ours, torchs)


def test_an_input_that_is_returned_as_it_is_has_its_gradient_once(offline):
    model, seen = Apply(lambda x: (x, 3 * x)), []
    offline(model, statistics=Statistic(lambda m, i, o: seen.append(i), kinds="backward"))
    sum(model(torch.ones((), requires_grad=True).clone())).backward()
    assert seen == [(4,)]


def test_a_forward_statistic_has_the_module_and_both_sides(offline):
    model = nn.Sequential(Apply(lambda x: 3 * x))
    gain = Statistic(lambda m, i, o: o.norm() / i[0].norm(), "gain", layers=Apply, kinds="forward")
    run = offline(model, statistics=gain)
    model(batch())
    assert values(run) == {"gain/forward": pytest.approx(3)}


def test_a_failing_or_nan_statistic_harms_nothing(watch, client, notices):
    model = mlp()
    optimizer = sgd(model)
    statistics = [Statistic(lambda x: x[99], "broken"), Statistic(lambda x: torch.nan), str]
    run = watch(model, optimizer, every=1, statistics=statistics)
    train(model, optimizer, 3)
    assert run.flush()
    assert len(notices.warnings) == 2
    assert "`broken` has no value for `0`: IndexError" in notices.warnings[0]
    assert {skip["reason"] for skip in client.run(run.id)["skips"]} == {"the function failed"}
    assert client.alerts(run.id) == []


def test_statistics_of_served_calls(offline):
    model = mlp()
    run = offline(model, mode="serve", statistics=Statistic(len, layers="0", every=2))
    with torch.inference_mode():
        for size in (1, 50, 3, 50):
            model(batch(0, (size, 8)))
    assert values(run) == {"len/output/0": 2}


@pytest.mark.parametrize(
    ("statistics", "said"),
    [
        (lambda: Statistic(len, layers="haed"), "nearest are 'head'"),
        (lambda: Statistic(len, kinds="foward"), "nearest are 'forward'"),
        (lambda: [lambda x: 1, lambda x: 2], "pass `name=`"),
        (lambda: "mean", "takes functions"),
    ],
)
def test_a_wrong_statistic_is_refused_at_once(statistics, said):
    with pytest.raises((ValueError, TypeError), match=said):
        layerwatch.watch(Residual(), server=False, statistics=statistics())
