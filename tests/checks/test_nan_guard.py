import gc
import math
import weakref

import pytest
import torch
from torch import nn

from layerwatch import CheckError, checks
from tests.support.training import Apply, batch, mlp, sgd, train


class Around(nn.Module):
    """Its own code runs between two layers."""

    def __init__(self, function):
        super().__init__()
        self.first, self.second, self.function = nn.Linear(8, 8), nn.Linear(8, 8), function

    def forward(self, x):
        return self.second(self.function(self.first(x)))


def around(middle):
    return nn.Sequential(nn.Linear(8, 8), middle, nn.Linear(8, 4))


@pytest.fixture
def tripped(offline):
    """The error from a guarded step, which must have left the weights as they were."""

    def run(model, step=lambda model, optimizer: train(model, optimizer, 1), **options):
        optimizer, before = sgd(model), [each.clone() for each in model.parameters()]
        offline(model, optimizer, checks=checks.nan_guard(**options))
        with pytest.raises(CheckError) as caught:
            step(model, optimizer)
        torch.testing.assert_close(list(model.parameters()), before, equal_nan=True, rtol=0, atol=0)
        return caught.value

    return run


FORWARD = {
    "nan": torch.sqrt,
    "overflow": lambda x: (1000 * x).exp(),
    "overflow to zeros and infinities": lambda x: (1e6 * x).exp(),
    "in place": torch.Tensor.log_,
    "negative infinity": lambda x: x.relu().log(),
}
BACKWARD = {
    "root of zero": lambda x: (x - x.detach()).sqrt(),
    "unchosen branch": lambda x: torch.where(x > 0, x.sqrt(), x),
}


@pytest.mark.parametrize("fault", FORWARD | BACKWARD)
@pytest.mark.parametrize("place", [Apply, Around])
def test_it_names_the_module_whose_code_is_at_fault(tripped, fault, place):
    error = tripped(around(place((FORWARD | BACKWARD)[fault])))
    assert error.layer == "1"
    assert ("backward pass" in str(error)) == (fault in BACKWARD)


def test_a_side_branch_is_told_from_the_others_that_share_its_input(tripped):
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.left, self.right = (nn.Linear(8, 8) for _ in range(3))
            self.bad = Apply(BACKWARD["root of zero"])

        def forward(self, x):
            x = self.stem(x)
            return self.left(x) + self.bad(x) + self.right(x)

    assert tripped(Branches()).layer == "bad"


def test_no_later_layer_runs(tripped):
    ran = []
    tripped(nn.Sequential(nn.Linear(8, 8), Apply(torch.sqrt), Apply(ran.append)))
    assert not ran


def test_a_bad_weight_is_named(tripped):
    model = mlp()
    model[2].weight.data[1, 3] = math.nan
    error = tripped(model)
    assert (error.layer, error.kind, error.tensor) == ("2", "param", "weight")
    assert "nan at [1, 3]" in str(error)


def test_bad_inputs_are_blamed_unless_the_model_cleans_them(tripped, offline):
    inputs = batch().index_fill(1, torch.tensor(3), math.nan)
    error = tripped(nn.Sequential(nn.Tanh(), mlp()), lambda model, _: model(inputs))
    assert (error.layer, error.kind, error.tensor) == ("", "input", "input")
    model = nn.Sequential(nn.Tanh(), Apply(torch.nan_to_num), mlp())
    offline(model, checks=checks.nan_guard())
    model(inputs).sum().backward()


def test_a_bad_loss_blames_no_layer(tripped):
    error = tripped(mlp(), lambda model, _: model(batch()).sqrt().sum().backward())
    assert error.layer is None
    assert "the loss" in str(error)


def test_gradients_that_go_bad_outside_the_model_never_reach_the_optimizer(tripped):
    def step(model, optimizer):
        (model(batch()).sum() + model[0].weight.sqrt().sum()).backward()
        optimizer.step()

    error = tripped(mlp(), step)
    assert (error.layer, error.tensor) == (None, "0.weight")


class Attention(nn.Module):
    def __init__(self, after=lambda x: x):
        super().__init__()
        self.qk, self.softmax, self.after = nn.Linear(8, 8), nn.Softmax(-1), after

    def forward(self, x, bias):
        scores = self.qk(x) @ x.T + bias
        return self.after(self.softmax(scores.masked_fill(bias.isinf(), -math.inf)) @ x)


class Masked(nn.Module):
    def __init__(self, slope=0.0, after=lambda x: x):
        super().__init__()
        self.mask = Apply(
            lambda x: torch.full((6, 6), -math.inf).triu(1) + slope * torch.rand(6, 6)
        )
        self.blocks = nn.ModuleList([Attention(), Attention(after)])
        self.head = Apply(lambda x: x.masked_fill(torch.arange(8) > 5, -math.inf))

    def forward(self, x):
        bias = self.mask(x)
        for block in self.blocks:
            x = block(x, bias)
        return self.head(x)


@pytest.mark.parametrize("slope", [0.0, 1.0])
def test_masks_do_not_trip_it_or_take_the_blame(offline, tripped, slope):
    def step(model, optimizer):
        nn.functional.cross_entropy(model(batch()), torch.arange(6)).backward()
        optimizer.step()

    model = Masked(slope)
    offline(model, optimizer := sgd(model), checks=checks.nan_guard())
    step(model, optimizer)
    assert tripped(Masked(slope, torch.sqrt), step).layer == "blocks.1"


def test_a_real_transformer_with_masks_trains(offline):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.TransformerEncoder(layer, 2)
    run = offline(model, optimizer := sgd(model), checks=[checks.nan_guard(), checks.finite()])
    mask = nn.Transformer.generate_square_subsequent_mask(5)
    for step in range(2):
        model(batch(step, (3, 5, 8)), mask=mask).square().mean().backward()
        optimizer.step()
    assert run.step == 1


@pytest.mark.parametrize(
    "middle",
    [
        [Apply(lambda x: x.relu().sqrt() + x.detach().log().nan_to_num(0, 0, 0))],
        [nn.ReLU(), Apply(torch.sqrt)],
        [
            Apply(lambda x: x.masked_fill(torch.eye(6, 8).bool(), math.inf)),
            Apply(lambda x: x / 2),
            Apply(lambda x: x.cummin(1).values[:, -1:].expand(6, 8)),
        ],
    ],
)
def test_what_the_model_cleans_is_no_fault(offline, middle):
    model = around(nn.Sequential(*middle))
    offline(model, optimizer := sgd(model), checks=checks.nan_guard())
    assert all(map(math.isfinite, train(model, optimizer, 2)))
    with torch.no_grad():
        model.eval()(batch())


def test_what_has_been_cleaned_takes_no_blame(tripped):
    def calling(*inner, before=lambda x: x):
        outer = Apply(lambda x: outer.last((outer.inner(before(x)) - 0.5).sqrt()))
        outer.inner, outer.last = nn.Sequential(*inner), nn.Linear(8, 8)
        return nn.Sequential(outer)

    masking = Apply(lambda x: x.masked_fill(torch.arange(8) > 5, -math.inf))
    assert tripped(calling(masking, nn.Softmax(1))).layer == "0"
    model = calling(nn.Linear(8, 8), before=torch.nan_to_num)
    assert tripped(model, lambda model, _: model(batch().log())).layer == "0"


def scaled_steps(model, optimizer, scaler, steps):
    for _ in range(steps):
        with torch.autocast("cpu", torch.float16):
            loss = model(batch()).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("is_announced", [True, False])
def test_a_scalers_overflows_do_not_trip_it(offline, fused, is_announced):
    model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=2.0**24, growth_interval=2)
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    offline(model, optimizer, scaler=scaler if is_announced else None, checks=checks.nan_guard())
    scaled_steps(model, optimizer, scaler, 20)
    assert scaler.get_scale() < 2.0**22


def test_a_fault_under_a_scaler_trips_it_once_scaling_down_has_not_helped(offline):
    model, scaler = around(Apply(BACKWARD["unchosen branch"])), torch.amp.GradScaler("cpu")
    offline(model, optimizer := sgd(model), scaler=scaler, checks=checks.nan_guard())
    with pytest.raises(CheckError) as caught:
        scaled_steps(model, optimizer, scaler, 30)
    assert (caught.value.layer, caught.value.step) == ("1", 17)


def test_half_precision_without_a_scaler_trips_it_at_the_optimizer(tripped):
    off = torch.amp.GradScaler("cpu", enabled=False)
    model = around(Apply(BACKWARD["unchosen branch"]))
    assert tripped(model, lambda *both: scaled_steps(*both, off, 1)).layer == "1"


@pytest.mark.parametrize("fault", ["in place", "unchosen branch"])
def test_the_saved_call_replays_the_fault(tripped, tmp_path, fault):
    def build():
        return Around(lambda x: (FORWARD | BACKWARD)[fault](nn.functional.dropout(x)))

    error = tripped(around(build()), save_to=tmp_path / "new" / "folder")
    assert str(error.saved) in str(error)
    saved = torch.load(error.saved, weights_only=True)
    assert (saved["layer"], saved["step"]) == ("1", 0)
    (module := build()).load_state_dict(saved["state"])
    torch.set_rng_state(saved["random_states"]["cpu"])
    module(*saved["args"], **saved["kwargs"]).sum().backward()
    assert saved["args"][0].isfinite().all()
    assert (
        not module.second.weight.grad.isfinite().all() or not saved["args"][0].grad.isfinite().all()
    )


def test_a_call_that_cannot_be_saved_still_raises(tripped, tmp_path):
    (tmp_path / "file").touch()
    error = tripped(around(Apply(torch.sqrt)), save_to=tmp_path / "file")
    assert error.saved is None
    assert "could not be saved" in str(error)


def test_an_excluded_layer_counts_as_code_of_the_one_around_it(tripped):
    model = around(nn.Sequential(Apply(torch.sqrt)))
    assert tripped(model, exclude="1.0").layer == "1"


def test_it_keeps_no_activation(offline):
    seen = []
    model = around(Apply(lambda x: (seen.append(weakref.ref(x)), x.exp())[1]))
    offline(model, optimizer := sgd(model), checks=checks.nan_guard())
    gc.disable()
    try:
        train(model, optimizer, 2)
        assert [reference() for reference in seen] == [None, None]
    finally:
        gc.enable()
