"""Odd requests, shifts and baselines of a served model."""

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.detection.data import digits
from benchmarks.detection.other_tasks import drawn
from tests.support.training import sgd, train


@pytest.fixture
def model():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))


def serve(model, run, numbers, change=lambda x: x):
    with torch.inference_mode():
        for number in numbers:
            with run.label(f"r{number}"):
                model(change(*drawn(1, digits()[0])))


@pytest.fixture
def training(watch, model):
    with watch(model, optimizer := sgd(model)) as run:
        train(model, optimizer, 120, inputs=lambda step: drawn(32, digits()[0])[0])
    return run.id


@pytest.mark.parametrize(
    ("change", "rule", "words"),
    [
        (lambda x: x * 255, "odd_input", "times larger than usual at request `r600`"),
        (torch.zeros_like, "odd_input", "blank at request `r600`"),
        (lambda x: x[0], "input_form", "float32 [1, 8, 8] at request `r600`"),
    ],
)
def test_one_odd_request_is_named_and_kept(watch, client, model, change, rule, words):
    with watch(model, mode="serve") as run:
        serve(model, run, range(600))
        serve(model, run, [600], change)
        serve(model, run, range(601, 1000))
    (alert,) = client.alerts(run.id)
    assert (alert["rule"], alert["layer"], alert["label"]) == (rule, "", "r600")
    assert alert["state"] == "resolved"
    assert words in alert["message"]
    assert [call["label"] for call in client.calls(run.id, reason="odd", min_step=0)] == ["r600"]


@pytest.mark.parametrize(
    ("change", "slack"), [(lambda x: x * 255, 0), (lambda x: x.transpose(2, 3), 32)]
)
def test_a_lasting_shift_is_not_learnt(watch, client, model, change, slack):
    with watch(model, mode="serve") as run:
        serve(model, run, range(1000))
        serve(model, run, range(1000, 4000), change)
        assert run.flush()
        (alert,) = client.alerts(run.id)
        assert (alert["rule"], alert["layer"], alert["state"]) == ("input_shift", "", "firing")
        assert abs(int(alert["label"][1:]) - 1000) <= slack
        serve(model, run, range(4000, 5000))
    warnings = [each for each in client.alerts(run.id) if each["severity"] != "info"]
    assert [(each["id"], each["state"]) for each in warnings] == [(alert["id"], "resolved")]


def test_outputs_that_change_while_the_inputs_do_not(watch, client, model):
    with watch(model, mode="serve") as run:
        serve(model, run, range(600))
        model[1].reset_parameters()
        serve(model, run, range(600, 900))
    assert [(a["rule"], a["layer"]) for a in client.alerts(run.id)] == [("output_shift", None)]


def test_a_reference_run_shows_what_is_wrong_from_the_first_request(watch, client, model, training):
    found = {}
    for baseline, scale in ((None, 16), (training, 1), (training, 16)):
        with watch(model, mode="serve", baseline=baseline) as run:
            serve(model, run, range(500), lambda x, scale=scale: x * scale)
        found[baseline, scale] = [(a["rule"], a["label"]) for a in client.alerts(run.id)]
    assert found == {(None, 16): [], (training, 1): [], (training, 16): [("input_shift", "r0")]}


@pytest.mark.parametrize("project", ["default", "another"])
def test_a_reference_that_cannot_serve_is_explained(watch, model, training, notices, project):
    baseline = training if project == "another" else "no such run"
    assert watch(model, mode="serve", baseline=baseline, project=project).flush()
    (warning,) = notices.warnings
    assert f"the project {project!r} has no run {baseline!r}" in warning


def test_requests_of_varying_sizes_after_a_blank_warm_up(watch, client):
    model = nn.Embedding(1000, 4)
    with watch(model, mode="serve") as run, torch.inference_mode():
        for _ in range(5):
            model(torch.zeros(1, 16, dtype=torch.long))
        for _ in range(3000):
            items, length = torch.randint(1, 9, ()), torch.randint(2, 200, ())
            model((1000 ** torch.rand(items, length)).long())
    assert client.alerts(run.id) == []


@pytest.mark.full
@pytest.mark.parametrize(("seed", "window"), [(0, 0.3), (1, 10), (3, 10)])
def test_bursts_of_one_users_images_raise_no_warning(watch, client, model, seed, window):
    images, random = digits()[0], np.random.default_rng(seed)
    with watch(model, mode="serve", window=window) as run, torch.inference_mode():
        for _ in range(12):
            serve(model, run, range(700))
            own = images[random.integers(len(images))][None]
            for _ in range(random.integers(100, 300)):
                model(own * (1 + 0.1 * torch.randn(1, 1, 8, 8)))
    assert [each["message"] for each in client.alerts(run.id) if each["severity"] != "info"] == []
