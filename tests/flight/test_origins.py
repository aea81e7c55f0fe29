"""A fault that lasts one unsampled step gives one alert, with its step, its block and its row."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.faults import (
    INF,
    NAN,
    ROWS,
    STEP,
    Fault,
    Model,
    adam,
    factors,
    loss_of,
    pairs,
    told,
    train,
    warnings_of,
)
from tests.support.marks import full_rows

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

FAULTS = [
    ("forward", NAN, "non_finite"),
    ("forward", INF, "non_finite"),
    ("forward", 1e3, "explosion"),
    ("backward", NAN, "non_finite"),
    ("backward", 1e4, "explosion"),
]


@pytest.fixture
def alert_of(watch, client):
    def one(model, where, by, optimizer=adam, **options):
        run = watch(model, optimizer := optimizer(model))
        train(model, optimizer, run, where, by, **options)
        (alert,) = warnings_of(client, run)
        return alert

    return one


@pytest.mark.parametrize("block", [0, 2])
@pytest.mark.parametrize(("where", "factor", "rule"), FAULTS)
def test_a_block_is_named(alert_of, client, where, factor, rule, block):
    alert = alert_of(Model(), where, factors(factor), block=block)
    assert told(alert) == (rule, STEP, f"blocks.{block}", ["23/5"])
    assert ("backward pass" in alert["message"]) == (where == "backward")
    assert (alert["since"], alert["rows"][0]["index"]) == (STEP, 5)
    assert list(map(told, client.backtest(alert["run_id"]))) == [told(alert)]


@pytest.mark.parametrize("factor", [NAN, 1e4])
def test_the_input_or_the_loss_is_named(alert_of, factor):
    assert told(alert_of(Model(), "input", factors(factor)))[1:] == (STEP, "", ["23/5"])
    of_loss = alert_of(Model(), "loss", factors(factor))
    assert told(of_loss)[1:] == (STEP, None, ["23/5"])
    assert "came from the loss" in of_loss["message"]


@pytest.mark.parametrize(("where", "factor", "rule"), FAULTS)
def test_a_fault_of_the_whole_batch_blames_no_row(alert_of, where, factor, rule):
    alert = alert_of(Model(), where, torch.full((ROWS, 1), factor))
    assert told(alert) == (rule, STEP, "blocks.1", [])
    assert "batch" not in alert["message"]


@pytest.mark.parametrize(("where", "factor", "rule"), FAULTS[::2])
def test_the_wreck_that_follows_does_not_take_its_place(watch, client, where, factor, rule):
    model = Model(norm=nn.Identity)
    run = watch(model, optimizer := torch.optim.SGD(model.parameters(), 0.02, momentum=0.9))
    for step in range(STEP + 40):
        loss = loss_of(model, step, where if step == STEP else None, factors(factor))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        run.log(loss=loss)
    (alert,) = warnings_of(client, run)
    assert told(alert)[:3] == (rule, STEP, "blocks.1")


def test_batch_norm_spreads_a_nan_and_the_first_row_is_still_known(alert_of):
    alert = alert_of(Model(norm=nn.BatchNorm1d), "forward", factors(NAN))
    assert told(alert) == ("non_finite", STEP, "blocks.1", ["23/5"])


def test_a_nan_that_the_model_cleans_away_is_still_reported(alert_of):
    model = Model()
    model.blocks[2].register_forward_pre_hook(lambda _, inputs: inputs[0].nan_to_num())
    alert = alert_of(model, "forward", factors(NAN), steps=STEP + 1)
    assert told(alert) == ("non_finite", STEP, "blocks.1", ["23/5"])


def test_a_hook_that_comes_for_one_step_counts_as_its_block(watch, client):
    model = Model()
    run = watch(model, optimizer := adam(model))
    train(model, optimizer, run, None, None, steps=STEP)
    model.blocks[1].register_forward_hook(lambda module, inputs, output: output * factors(1e3))
    train(model, optimizer, run, None, None, steps=1)
    assert told(*warnings_of(client, run))[:3] == ("explosion", STEP, "blocks.1")


def test_the_backward_pass_of_the_first_layer_shows_in_its_parameter(alert_of):
    model = Model()
    model.stem.requires_grad_(False)
    for factor, rule in ((1e4, "explosion"), (NAN, "non_finite")):
        alert = alert_of(model, "backward", factors(factor), block=0)
        assert told(alert)[:3] == (rule, STEP, "blocks.0")


@pytest.mark.parametrize(("broken", "layer"), [("blocks.1.fc", "blocks.1"), ("", None)])
def test_parameters_that_break_between_steps(watch, client, broken, layer):
    model = Model()
    run = watch(model, optimizer := adam(model))
    train(model, optimizer, run, None, None, steps=STEP)
    for parameter in model.get_submodule(broken).parameters():
        parameter.data.fill_(NAN)
    train(model, optimizer, run, None, None, steps=2)
    (alert,) = warnings_of(client, run)
    assert told(alert) == ("non_finite", STEP, layer, [])
    assert "parameters" in alert["message"]


def test_what_lies_between_two_boundaries_is_said_and_no_more(watch, client):
    model = Model(4)
    run = watch(model, optimizer := adam(model), boundaries=["blocks.0", "blocks.3"])
    train(model, optimizer, run, "forward", factors(1e3))
    (alert,) = warnings_of(client, run)
    assert told(alert)[:3] == ("explosion", STEP, None)
    assert "one of the 3 layers from `blocks.1` to `blocks.3`" in alert["message"]


def test_without_the_recorder_the_batch_is_not_blamed(watch, client):
    model = Model()
    run = watch(model, optimizer := adam(model), boundaries=False)
    train(model, optimizer, run, "forward", factors(NAN))
    (alert,) = warnings_of(client, run)
    assert told(alert) == ("non_finite", STEP, None, [])
    assert "batch" not in alert["message"]


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize(("where", "factor", "rule"), FAULTS[2:4])
def test_under_checkpointing(alert_of, client, where, factor, rule, use_reentrant):
    model = Model(call=partial(checkpoint, use_reentrant=use_reentrant))
    alert = alert_of(model, where, factors(factor))
    assert told(alert) == (rule, STEP, "blocks.1", ["23/5"])
    (step,) = client.boundaries(alert["run_id"], min_step=7, max_step=7)
    assert [each["rows"] for each in step["tensors"]] == [ROWS] * 11 + [1]


def each_block(model, backend):
    for block in model.blocks:
        block.compile(fullgraph=True, backend=backend)
    return model


def whole(model, backend):
    return torch.compile(model, fullgraph=True, backend=backend)


@pytest.mark.parametrize(
    ("compiled", "backend"),
    [(whole, "inductor"), (each_block, "aot_eager"), *full_rows((each_block, "inductor"))],
)
def test_under_compile(alert_of, compiled, backend):
    torch.compiler.reset()
    with torch._inductor.config.patch(compile_threads=1):
        for where, factor, rule in FAULTS:
            model = Model()
            alert = alert_of(model, where, factors(factor), forward=compiled(model, backend))
            assert told(alert) == (rule, STEP, "blocks.1", ["23/5"])


def test_a_scalers_routine_overflows_are_silent_and_a_forward_nan_is_not(watch, client):
    model = Model()
    scaler = torch.amp.GradScaler("cpu", 2.0**24, growth_interval=3)
    run = watch(model, optimizer := adam(model))
    for step in range(60):
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model, step, "forward" if step == 53 else None, factors(NAN))
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert told(*warnings_of(client, run))[:3] == ("non_finite", 53, "blocks.1")
    assert client.run(run.id)["skipped_steps"] > 10


def test_a_scaler_that_comes_between_two_samples_is_no_explosion(watch, client):
    model, scaler = Model(), torch.amp.GradScaler("cpu", enabled=False)
    run = watch(model, optimizer := adam(model))
    for step in range(STEP + 10):
        scaler = torch.amp.GradScaler("cpu") if step == STEP else scaler
        optimizer.zero_grad()
        scaler.scale(loss_of(model, step)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert warnings_of(client, run) == []


def test_masks_that_come_and_go_are_silent(watch, client):
    class Policy(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(4, 3)

        def forward(self, x, mask):
            return self.net(x) + mask

    run = watch(model := Policy(), optimizer := adam(model))
    for step in range(30):
        mask = torch.zeros(ROWS, 3)
        mask[step % ROWS, 2] = -INF if step % 10 == 3 else 0
        optimizer.zero_grad()
        nn.functional.cross_entropy(
            model(pairs(step)[0], mask), torch.zeros(ROWS).long()
        ).backward()
        optimizer.step()
    assert warnings_of(client, run) == []


def test_a_last_batch_of_one_row_is_no_explosion(watch, client):
    run = watch(model := nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2)), optimizer := adam(model))
    for step in range(50):
        x, y = pairs(step, 1 if step % 24 == 23 else 512)
        optimizer.zero_grad()
        (model(x) - y).square().mean().backward()
        optimizer.step()
    assert warnings_of(client, run) == []


class Branching(Model):
    """`wire` joins the stem's output, a second stem's, and the blocks."""

    def __init__(self, wire):
        super().__init__()
        self.other, self.wire = nn.Sequential(nn.Linear(4, 16)), wire

    def forward(self, x):
        return self.head(self.wire(self.stem(x), self.other(x.flip(1)), *self.blocks))


@pytest.mark.parametrize(("where", "factor", "rule"), FAULTS[3:])
@pytest.mark.parametrize(
    ("wire", "block", "layer"),
    [
        (lambda x, y, a, b, c: c(b(a(x)) + y), 0, "blocks.0"),
        (lambda x, y, a, b, c: c(b(skip := a(x + y)) + skip), 1, "blocks.1"),
        (lambda x, y, a, b, c: a(x) + b(x) + c(x) + y, 2, None),
    ],
    ids=["encoder and decoder", "skip connection", "experts"],
)
def test_going_back_the_origin_takes_the_output(alert_of, wire, block, layer, where, factor, rule):
    alert = alert_of(Branching(wire), where, factors(factor), block=block)
    assert told(alert) == (rule, STEP, layer, [f"{STEP}/5"])
    assert layer or "one of the 3 layers from `blocks.0` to `blocks.2`" in alert["message"]


def test_under_a_scaler_a_nan_loss_has_its_row(watch, client):
    model, scaler = Model(), torch.amp.GradScaler("cpu", 256.0)
    run = watch(model, optimizer := adam(model))
    for step in range(STEP + 4):
        loss = loss_of(model, step, "loss" if step == STEP else None, factors(NAN))
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        run.log(loss=loss)
    (alert,) = warnings_of(client, run)
    assert (alert["step"], [row["index"] for row in alert["rows"]]) == (STEP, [5])
    assert "Its update was skipped." in alert["message"]


def test_a_jump_at_one_block_shows_among_gradients_that_swing_widely(watch, client):
    model = Model(depth=5)
    for block in model.blocks:
        block.swing = Fault()
        block.register_forward_hook(lambda block, args, output: block.swing(output))
    run = watch(model, optimizer := adam(model))
    for step in range(STEP + 4):
        for block in model.blocks:
            block.swing.going_back.copy_(factors(3.0 if step % 4 == 1 else 1.0, row=0))
        optimizer.zero_grad()
        loss_of(model, step, "backward" if step == STEP else None, factors(1e4)).backward()
        optimizer.step()
    (alert,) = warnings_of(client, run)
    assert told(alert)[:3] == ("explosion", STEP, "blocks.1")
