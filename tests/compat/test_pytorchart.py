import math

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.tensorboard import SummaryWriter

from layerwatch.compat.pytorchart import FlexTooledModel
from tests.support.training import Residual, batch, mlp

PLOTS = {"layers": {"type": "line"}, "losses": {"type": "line"}}


def is_linear(name, module):
    return isinstance(module, nn.Linear)


def test_each_kind_of_data():
    model = nn.Sequential(nn.Linear(8, 3), nn.Linear(3, 2))
    tensors = ["weights", "inputs", "outputs", "grad_in", "grad_out"]
    specs = [{"layer": "1", "data": data, "func": torch.mean} for data in tensors] + [
        {"layer": 1, "data": "forward", "func": lambda m, i, o: o.numel() + len(i), "name": "f"},
        {"layer": 1, "data": "backward", "func": lambda m, i, o: i[0].numel(), "name": "b"},
    ]
    tooled = FlexTooledModel({}, specs, model, server="http://127.0.0.1", port=8097)
    model(batch()).sum().backward()
    tooled.remove_hooks()
    model(batch(1)).sum().backward()
    weight, hidden = model[1].weight, model[0](batch())
    means = [each.mean().item() for each in (weight, hidden, model(batch()), weight.sum(0))]
    assert tooled.value() == pytest.approx([*means, 1, 13, 18])
    assert tooled.value(["b", "1_grad_out_mean"]) == [18, 1]


def test_predicates_expand_and_nested_names_stay_apart():
    model = Residual()
    specs = [{"layer": is_linear, "data": "weights", "func": torch.std, "target": "layers"}]
    expanded = FlexTooledModel.generate_model_dict(model, specs)
    layers = ["blocks.0.fc", "blocks.1.fc", "head"]
    assert [spec["layer"] for spec in expanded] == layers
    expected = [model.get_submodule(name).weight.std().item() for name in layers]
    for each in (specs, expanded):
        tooled = FlexTooledModel(PLOTS, each, model)
        model(batch())
        assert tooled.value([f"{name}_weights_std" for name in layers]) == expected


def test_meters_average_reset_and_step():
    tooled = FlexTooledModel(PLOTS, {"loss": {"type": "AverageValueMeter", "target": "losses"}})
    tooled.add({"loss": 1})
    tooled(loss=torch.tensor(2.0, requires_grad=True))
    assert tooled.log("layers") == {}
    assert tooled.log(reset=True, step=True) == {"losses/loss": 1.5}
    assert math.isnan(tooled.value("loss")[0])
    assert (tooled.step(), tooled.step(9)) == (2, 9)


@pytest.mark.parametrize("has_model", [True, False])
def test_log_reaches_a_writer_and_a_server(tmp_path, server, client, has_model):
    specs = {"loss": {"target": "losses"}}
    with SummaryWriter(tmp_path / "board") as writer:
        options = {"writer": writer, "server": server.address, "env": "main"}
        tooled = FlexTooledModel(PLOTS, specs, mlp() if has_model else None, **options)
        for value in (4, 5):
            tooled.add({"loss": value})
            tooled.log(reset=True, step=True)
    tooled.run.close()
    events = EventAccumulator(str(tmp_path / "board")).Reload().Scalars("losses/loss")
    stored = client.records(tooled.run.id, tensor="losses/loss")
    assert [(e.step, e.value) for e in events] == [(r["step"], r["mean"]) for r in stored]
    assert [(e.step, e.value) for e in events] == [(0, 4), (1, 5)]


@pytest.mark.parametrize(
    ("wrong", "said"),
    [
        ({"layer": "haed"}, "'head'"),
        ({"data": "weight"}, "'weights'"),
        ({"target": "l"}, "'layers'"),
    ],
)
def test_a_misspelt_spec_is_refused(wrong, said):
    spec = {"layer": "head", "data": "inputs", "func": torch.mean} | wrong
    with pytest.raises(ValueError, match=f"nearest are {said}"):
        FlexTooledModel(PLOTS, [spec], Residual())


def test_lambdas_on_the_same_data_stay_apart():
    functions = (lambda x: x.numpy()[:2], lambda x: 10)
    specs = [{"layer": "", "data": "inputs", "func": f, "target": "layers"} for f in functions]
    tooled = FlexTooledModel(PLOTS, specs, model := nn.Identity())
    model(torch.arange(3))
    assert tooled.value() == [0.5, 10]
    tooled.reset("layers")
    assert tooled.log() == {}
