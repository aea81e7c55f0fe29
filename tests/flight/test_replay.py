"""A bad step is saved in the job's own folder, and its replay names the very module."""

import copy

import pytest
import torch
from torch import nn

import layerwatch
from tests.support import faults
from tests.support.faults import STEP, adam, pairs
from tests.support.training import Residual, assert_training_unchanged, mlp, three_steps


class Gate(nn.Module):
    """Goes wrong for a row whose first input is marked."""

    def __init__(self, flaw):
        super().__init__()
        self.flaw = flaw

    def forward(self, x, is_marked):
        return self.flaw(x, is_marked.float())


class Flawed(nn.Module):
    def __init__(self, flaw):
        super().__init__()
        self.stem, self.drop = nn.Linear(4, 8), nn.Dropout(0.5)
        self.body = nn.ModuleDict({"fc": nn.Linear(8, 8), "gate": Gate(flaw)})
        self.head = nn.Linear(8, 2)

    def forward(self, x, scale=1.0):
        hidden = self.body["fc"](self.drop(self.stem(x))) * scale
        return self.head(self.body["gate"](hidden, x[:, :1] == 0))


FLAWS = {
    "a NaN": lambda x, marked: x + 0 * (1 - marked).log(),
    "a NaN going back": lambda x, marked: x + (x.square() * (1 - marked)).sqrt(),
    "an explosion": lambda x, marked: x * (1 + 1e4 * marked),
    "an explosion going back": lambda x, marked: faults.ScaledGradient.apply(x, 1 + 1e5 * marked),
}


def train(model, optimizer, steps=STEP + 5, weight=1.0, factor=1.0):
    for step in range(steps):
        x, y = pairs(step)
        if step == STEP:
            x[3, 0] = 0
            x[3] *= factor
        optimizer.zero_grad()
        ((model(x, scale=0.5) - y).square().mean() * (weight if step == STEP else 1)).backward()
        optimizer.step()


@pytest.mark.parametrize("flaw", FLAWS.values(), ids=FLAWS)
def test_the_very_module_is_named_with_the_weights_of_that_step(offline, tmp_path, notices, flaw):
    run = offline(model := Flawed(flaw), optimizer := adam(model), replay_folder=tmp_path / "steps")
    train(model, optimizer)
    assert list(run.saved_steps) == [STEP]
    assert [*(tmp_path / "steps").iterdir()] == [run.saved_steps[STEP]]
    path = run.saved_steps[STEP]
    assert str(path) in notices.warnings[0]

    fresh = Flawed(flaw).eval()
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    for each in (model, fresh):
        found = layerwatch.replay(path, each)
        assert (found.step, found.layer) == (STEP, "body.gate"), found
        assert "weights are those" not in found.message
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, equal_nan=True)
    assert run.step == STEP + 4


def test_the_replay_has_the_steps_own_random_numbers(offline, tmp_path):
    seen = []
    model = Flawed(lambda x, marked: seen.append(x.detach().clone()) or FLAWS["a NaN"](x, marked))
    run = offline(model, optimizer := adam(model), replay_folder=tmp_path)
    train(model, optimizer)
    layerwatch.replay(run.saved_steps[STEP], model)
    assert torch.equal(seen[-1], seen[STEP])


@pytest.mark.parametrize("factor", [torch.nan, 1e4])
def test_the_input_and_the_loss_are_told_from_the_modules(offline, tmp_path, factor):
    for cause, layer, said in (("factor", "", "input"), ("weight", None, "lies in the loss")):
        model = Flawed(lambda x, marked: x)
        run = offline(model, optimizer := adam(model), replay_folder=tmp_path)
        train(model, optimizer, **{cause: factor})
        found = layerwatch.replay(run.saved_steps[STEP], model)
        assert found.layer == layer
        assert said in str(found)


def test_a_step_that_only_the_server_finds_is_saved_when_its_alert_comes(watch, tmp_path):
    model = Flawed(FLAWS["an explosion"])
    model.head = nn.Sequential(nn.LayerNorm(8), model.head)
    with watch(model, optimizer := adam(model), replay_folder=tmp_path) as run:
        train(model, optimizer)
    found = layerwatch.replay(run.saved_steps[STEP], model)
    assert found.layer == "body.gate"
    assert "The weights are those of step" in found.message


def test_what_is_kept_stays_within_its_bound(offline, tmp_path, notices):
    model = Flawed(FLAWS["a NaN"])
    run = offline(model, optimizer := adam(model), replay_folder=tmp_path, replay_bytes=100_000)
    train(model, optimizer, steps=10)
    assert [step.number for step in run._capture.flight.kept._steps] == [7, 8, 9]
    run = offline(model, optimizer, replay_folder=tmp_path, replay_bytes=100)
    train(model, optimizer)
    assert run.saved_steps == {}
    assert "and `replay_bytes` is" in notices.warnings[0]


def test_keeping_changes_no_bit(watch, tmp_path):
    assert_training_unchanged(watch, lambda: Residual(2, 0.3), three_steps, replay_folder=tmp_path)


def test_a_folder_that_cannot_be_written_does_not_stop_training(offline, tmp_path, notices):
    model = Flawed(FLAWS["a NaN"])
    offline(model, optimizer := adam(model), replay_folder=tmp_path / "file" / "steps")
    (tmp_path / "file").touch()
    train(model, optimizer)
    assert "step 23 could not be saved" in notices.warnings[0]


def test_another_model_or_file_is_refused(offline, tmp_path):
    run = offline(model := Flawed(FLAWS["a NaN"]), optimizer := adam(model), replay_folder=tmp_path)
    train(model, optimizer)
    with pytest.raises(ValueError, match=r"another model: this one's `stem\.weight` differs"):
        layerwatch.replay(run.saved_steps[STEP], mlp())
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    with pytest.raises(ValueError, match="is not a step"):
        layerwatch.replay(tmp_path / "weights.pt", model)
    for contents in (b"", b"step 23\n", run.saved_steps[STEP].read_bytes()[:500]):
        (tmp_path / "other").write_bytes(contents)
        with pytest.raises(ValueError, match="is not a whole step"):
            layerwatch.replay(tmp_path / "other", model)
    with pytest.raises(ValueError, match=r"`replay_folder`: .*other is a file"):
        offline(model, replay_folder=tmp_path / "other" / "steps")
