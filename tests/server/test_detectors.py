"""The training detectors, with default settings, on real trainings through a real server."""

import math
import random

import pytest
import torch
from torch import nn

from benchmarks.detection import other_tasks
from benchmarks.detection.cases import OTHER_TASKS, Case
from benchmarks.detection.data import digits
from benchmarks.detection.faults import FAULTS
from benchmarks.detection.healthy import HEALTHY
from benchmarks.detection.subjects import SUBJECTS
from benchmarks.detection.trial import Trial
from tests.support.marks import full_except, full_rows
from tests.support.training import Apply, Residual, batch, finish, script, sgd, train

MLP, TEXT = "mlp/digits", "transformer/text"


def warnings_of(client, run_id):
    return [alert for alert in client.alerts(run_id) if alert["severity"] != "info"]


def planted(server, subject, fault, onset):
    return Case(subject, fault, 5, FAULTS[fault].sizes[0], onset).train(server.address)


FAULT_CASES = [
    (MLP, "detached output", 213, "missing_gradients", "fc2", "stop at `fc2` since step 2"),
    (MLP, "gradient shrunk", 213, "vanishing_gradients", "fc2", "times smaller from `fc2`"),
    (MLP, "gradient amplified", 213, "exploding_gradients", "fc2", "times larger from `fc2`"),
    (MLP, "no zero grad", 0, "piling_gradients", None, "zero_grad()"),
    (MLP, "bias pushed down", 0, "dead_units", "act2", "100% of the units"),
    (MLP, "tanh driven hard", 213, "saturated_units", "act3", "saturated at step 2"),
    (MLP, "missing from the optimizer", 0, "unoptimized_parameters", "fc2", "`fc2.weight`"),
    (MLP, "learning rate of zero", 213, "stuck_parameters", None, "fell from 0.001 to 0"),
    (MLP, "learning rate too high", 213, "update_ratio", None, "learning rate of 1 "),
    (MLP, "weights rescaled", 213, "weight_jump", "fc2", "`fc2.weight`"),
    (MLP, "activations rescaled", 213, "activation_jump", "fc2", "times larger"),
    (MLP, "initial weights too large", 0, "poor_initialization", "fc2", "so large"),
    (MLP, "eval mode", 213, "eval_mode", None, "model.train()"),
    (MLP, "overflow at every scale", 213, "loss_scale_collapse", None, "since step 213"),
    (MLP, "labels shuffled", 0, "stalled_loss", None, "what guessing gives"),
    (MLP, "labels shuffled", 213, "loss_divergence", None, "`loss` has risen"),
    (MLP, "wrong labels in one batch", 213, "loss_spike", None, "at step 213"),
    (MLP, "loss rescaled", 213, "explosion", None, "came from the loss"),
    (MLP, "one blank batch", 213, "odd_input", "", "blank at step 213"),
    (MLP, "one batch repeated", 213, "repeated_input", "", "a repeat"),
    (MLP, "inputs upside down", 213, "input_shift", "", "arranged differently"),
    (MLP, "dtype changed", 213, "input_form", "", "bfloat16 [64, 1, 8, 8] at step 213"),
    (TEXT, "ids off by one", 213, "input_shift", "", "tokenizer"),
]
# Further faults for detectors that those cover.
MORE_FAULT_CASES = [
    (MLP, "learning rate too low", 0, "update_ratio", None, "No weight has changed"),
    (MLP, "initial weights constant", 0, "poor_initialization", "fc2", "equal to 0.01"),
    (MLP, "inputs never normalised", 0, "poor_initialization", "", "unscaled"),
    (MLP, "inputs rescaled", 213, "input_shift", "", "times larger than usual since step 213"),
    (TEXT, "more padding", 213, "input_shift", "", "padding"),
    (TEXT, "truncated to", 213, "input_form", "", "[8, 8] at step 213"),
]


@pytest.mark.parametrize(
    ("subject", "fault", "onset", "rule", "layer", "words"),
    [*FAULT_CASES, *full_rows(*MORE_FAULT_CASES)],
)
def test_a_fault_gives_one_alert_that_names_it(
    server, client, subject, fault, onset, rule, layer, words
):
    (alert,) = warnings_of(client, planted(server, subject, fault, onset))
    assert (alert["rule"], alert["layer"]) == (rule, layer)
    assert onset <= alert["step"] <= onset + 100
    assert words in alert["message"]
    assert alert["message"].endswith(alert["advice"])


def test_weights_that_creep_up(server, client):
    trial = Trial(SUBJECTS[MLP], 5, 450)
    trial.onset = 213
    FAULTS["weights growing"].plant(trial, 1.02)
    alert, *_ = warnings_of(client, trial.train(server=server.address))
    assert (alert["rule"], alert["layer"]) == ("weight_growth", "fc2")


def test_effects_are_grouped_under_their_cause(server, client):
    (alert,) = warnings_of(client, planted(server, MLP, "inputs rescaled", 213))
    assert "activation_jump" in {effect["rule"] for effect in alert["effects"]}
    assert (alert["measure"], alert["since"]) == ("std", 213)
    assert alert["observed"] / alert["expected"] == pytest.approx(255, rel=0.05)


def test_two_causes_are_two_alerts_and_each_resolves_with_its_fault(server, client):
    trial = Trial(SUBJECTS[MLP], 0, 520)
    trial.transforms.append(lambda x, y: (x.flip(-1) if 103 <= trial.step < 160 else x, y))
    trial.clears_gradients = lambda: not 443 <= trial.step < 480
    alerts = warnings_of(client, trial.train(server=server.address))
    assert [alert["rule"] for alert in alerts] == ["input_shift", "piling_gradients"]
    assert alerts[0]["state"] == "resolved"
    assert 160 <= alerts[0]["resolved_step"] < 400


QUICK = ["warm restarts", "adapters on a trained model", "loss scaling", "ragged last batch"]


@pytest.mark.parametrize("name", full_except(QUICK, HEALTHY))
def test_a_sound_training_that_looks_alarming(server, client, name):
    subject = TEXT if name in ("varying lengths and padding", "a layer dropped by chance") else MLP
    assert warnings_of(client, Case(subject, name, 5).train(server.address)) == []


@pytest.mark.full
@pytest.mark.parametrize(
    "case",
    [
        Case(MLP, "adapters on a trained model", 4200098192),
        Case("cnn/fashion", "ragged last batch", 4031020503),
        Case("cnn/fashion", "resumed", 2173239782),
        Case("deep mlp/fashion", "mixup on some batches", 1070944180),
        Case("deep mlp/fashion", "one full batch", 1475745644),
        Case("resnet/digits", "head first then all", 3775970033),
        Case("post-norm transformer/text", "a layer dropped by chance", 3977998492),
        Case(OTHER_TASKS, "one item at a time", 7),
        Case(OTHER_TASKS, "table with heavy tails", 7),
    ],
    ids=lambda case: case.name,
)
def test_a_sound_training_may_stumble(server, client, case):
    assert warnings_of(client, case.train(server.address)) == []


@pytest.mark.full
def test_a_corpus_in_order_alerts_only_on_its_tables(server, client):
    alerts = warnings_of(client, Case(OTHER_TASKS, "text read in order", 5).train(server.address))
    assert {"repeated ids" in alert["message"] for alert in alerts} == {True}


@pytest.mark.full
@pytest.mark.parametrize("name", [name for name in other_tasks.TASKS if "text read" not in name])
def test_other_sound_tasks(server, client, name):
    assert warnings_of(client, Case(OTHER_TASKS, name, 5).train(server.address)) == []


@pytest.fixture
def classify(watch, client):
    def alerts(model, optimizer, steps, each_step=lambda run, step: None, items=1500):
        x, y = (each[:items] for each in digits())
        with watch(model, optimizer) as run:
            for step in range(steps):
                images, labels = other_tasks.drawn(32, x.flatten(1), y)
                loss = nn.functional.cross_entropy(model(images), labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                run.log(loss=loss)
                each_step(run, step)
        return warnings_of(client, run.id)

    return alerts


def test_gradients_that_fade_with_depth(classify):
    model = other_tasks.mlp(64, *[32] * 12, 10, activation=nn.Sigmoid)
    (alert,) = classify(model, sgd(model), 100)
    assert (alert["rule"], alert["layer"]) == ("vanishing_gradients", None)
    assert "layer by layer" in alert["message"]


def test_activations_that_creep_up(classify):
    factor = torch.ones(())
    model = nn.Sequential(
        nn.Linear(64, 32), Apply(lambda x: x * factor), nn.LayerNorm(32), nn.Linear(32, 10)
    )
    (alert,) = classify(model, sgd(model), 300, lambda _, step: step > 203 and factor.mul_(1.04))
    assert (alert["rule"], alert["layer"]) == ("activation_growth", "1")


def validating(model, scale=1.0, shift=0):
    x, y = (each[-256:] for each in digits())

    def validate(run, step):
        if step % 25 == 24:
            with torch.no_grad():
                logits = model.eval()(scale * x.flatten(1))
            run.log({"val/loss": nn.functional.cross_entropy(logits, y.roll(shift))})
            model.train()

    return validate


def test_overfitting(classify):
    model = other_tasks.mlp(64, 128, 10)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    (alert,) = classify(model, optimizer, 1500, validating(model), items=20)
    assert alert["rule"] == "overfitting"
    assert alert["observed"] > 1.25 * alert["expected"]


def test_validation_data_that_were_not_normalised(classify):
    model = other_tasks.mlp(64, 32, 10)
    (alert,) = classify(model, sgd(model), 60, validating(model, scale=16))
    assert (alert["rule"], alert["layer"], alert["step"]) == ("validation_skew", "", 24)


def test_a_drift_that_the_baseline_follows(watch, client):
    model = nn.Linear(8, 2)
    with watch(model, kinds="input", boundaries=False) as run, torch.no_grad():
        for step in range(6000):
            model(batch(step, (4, 8)) + max(step - 300, 0) / 5000)
    assert [alert["rule"] for alert in client.alerts(run.id)] == ["input_drift"]


def test_slow_drift(watch, client):
    model = nn.Linear(8, 2)
    with watch(model) as run, torch.no_grad():
        for step in range(6000):
            model(batch(step, (32, 8)) + max(step - 300, 0) / 4000)
    (alert,) = client.alerts(run.id)
    assert alert["rule"] in ("input_drift", "input_shift")
    assert (alert["layer"], alert["measure"]) == ("", "mean")


@pytest.mark.parametrize(
    ("forward", "layer"),
    [
        (lambda b, h: b.act(b.fc(b.norm(h)).detach()), "blocks.1.fc"),
        (lambda b, h: b.act(b.fc(b.norm(h))).detach(), "blocks.1"),
    ],
)
def test_the_place_of_a_cut_in_the_graph(watch, client, forward, layer):
    model = Residual(3)
    model.blocks[1].forward = lambda hidden: forward(model.blocks[1], hidden)
    with watch(model, optimizer := sgd(model)) as run:
        train(model, optimizer, 70)
    assert [(a["rule"], a["layer"]) for a in client.alerts(run.id)] == [
        ("missing_gradients", layer)
    ]


def test_an_unused_head_is_only_a_note(watch, client):
    model = Residual()
    model.pooler = nn.Linear(4, 4)
    model.register_forward_hook(lambda _, inputs, output: (model.pooler(output), None)[1])
    with watch(model, optimizer := sgd(model)) as run:
        train(model, optimizer, 70)
    assert [(a["severity"], a["layer"]) for a in client.alerts(run.id)] == [("info", "pooler")]


def test_a_logged_gradient_norm_shows_a_spike_between_samples(watch, client):
    draw = random.Random(0)
    with watch(Residual()) as run:
        for step in range(200):
            run.set_step(step)
            run.log(grad_norm=500 if step == 133 else math.exp(draw.gauss(0, 0.5)))
    assert [(a["rule"], a["step"], a["state"]) for a in client.alerts(run.id)] == [
        ("gradient_spike", 133, "resolved")
    ]


@pytest.mark.parametrize(
    ("error", "count"), [(ValueError("no shard 7"), 1), (KeyboardInterrupt, 0)]
)
def test_a_run_that_fails(watch, client, error, count):
    with pytest.raises((ValueError, KeyboardInterrupt)), watch(Residual()) as run:
        raise error
    alerts = client.alerts(run.id)
    assert [(a["rule"], a["severity"]) for a in alerts] == [("run_failed", "critical")] * count
    assert all("ValueError: no shard 7" in alert["message"] for alert in alerts)


@pytest.mark.full
def test_the_benchmark_runs():
    source = "from benchmarks.detection.__main__ import main; main()"
    output, _ = finish(script(source, "--sets", "--one-step", 0, "--requests", 20_000))
    assert "| 255 times larger | names request +0 | names request +0 |" in output
    assert "0 false alarms in 20,000" in output
