"""Which layers are measured at every step, and what is stored of them."""

from collections import OrderedDict

import pytest
import torch
from torch import nn
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    T5Config,
    T5ForConditionalGeneration,
    ViTConfig,
    ViTModel,
)

from layerwatch._flight import budget
from layerwatch._hooks.boundaries import BoundaryChoice
from layerwatch._hooks.layers import LayerTree
from tests.support import faults
from tests.support.device import StandInDevice
from tests.support.faults import Model, adam
from tests.support.training import (
    Apply,
    Block,
    Residual,
    batch,
    mlp,
    sgd,
    steps_of,
    train,
    without_signals,
)

SMALL = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2}


def parts(model):
    tree = LayerTree(model)
    return BoundaryChoice(tree.layers, None, None).parts(tree)


def blocks(model):
    return [part.layer.name for part in parts(model) if part.is_block]


def boundaries_of(client, run):
    assert run.flush()
    return [layer["name"] for layer in client.layers(run.id) if layer["boundary"]]


def test_the_blocks_of_other_peoples_models_are_found():
    llama = LlamaForCausalLM(LlamaConfig(vocab_size=8, **SMALL))
    assert blocks(llama) == ["model.layers.0", "model.layers.1"]
    others = {part.layer.name for part in parts(llama) if not part.is_block}
    assert others >= {"model.embed_tokens", "model.norm", "lm_head"}
    assert [name[-1] for name in blocks(ViTModel(ViTConfig(**SMALL)))] == ["0", "1"]
    t5 = T5ForConditionalGeneration(T5Config(vocab_size=8, d_model=8, d_ff=8, num_layers=2))
    assert blocks(t5) == [f"{side}.block.{at}" for side in ("encoder", "decoder") for at in (0, 1)]


def test_stages_are_opened_and_chains_of_leaves_are_not():
    stages = OrderedDict((f"layer{at}", nn.Sequential(Block(), Block())) for at in (1, 2))
    assert blocks(nn.Sequential(stages)) == ["layer1.0", "layer1.1", "layer2.0", "layer2.1"]
    assert blocks(nn.Sequential(mlp(), mlp())) == ["0", "1"]
    assert blocks({"generator": Residual(), "critic": mlp()}) == [
        "generator.blocks.0",
        "generator.blocks.1",
    ]


def test_without_blocks_each_layer_that_can_go_wrong_is_one():
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), Apply(torch.log), nn.Linear(8, 4))
    assert [part.layer.name for part in parts(model)] == ["0", "2", "3"]


def test_every_step_can_be_read_and_todays_kinds_are_as_they_were(watch, client):
    runs = []
    for boundaries in (True, False):
        torch.manual_seed(0)
        model = Model()
        runs.append(run := watch(model, optimizer := adam(model), boundaries=boundaries))
        faults.train(model, optimizer, run, None, None, steps=13)
        run.close()
    with_them, without = (without_signals(client.records(run.id)) for run in runs)
    assert [r | {"time": 0} for r in with_them] == [r | {"time": 0} for r in without]
    assert steps_of(client.steps(runs[0].id)) == [0, 10]
    assert client.boundaries(runs[1].id) == []

    steps = client.boundaries(runs[0].id)
    assert steps_of(steps) == list(range(13))
    assert client.boundaries(runs[0].id, min_step=7, max_step=8) == steps[7:9]
    assert list(client._http.items(f"/runs/{runs[0].id}/boundaries", limit=4)) == steps
    layers = ["stem", "blocks.0", "blocks.1", "blocks.2", "head"]
    assert [(each["kind"], each["layer"]) for each in steps[7]["tensors"]] == [
        ("input", ""),
        *(("output", layer) for layer in layers),
        *(("grad_output", layer) for layer in reversed(layers)),
        ("param_grad", "stem"),
    ]
    sizes, first = faults.pairs(7)[0].square().mean(1).sqrt(), steps[7]["tensors"][0]
    expected = [faults.ROWS, *map(float, (sizes.min(), sizes.mean(), sizes.max()))]
    assert [first[name] for name in ("rows", "min", "mean", "max")] == pytest.approx(expected, 2e-3)


def test_gradients_are_stored_without_the_loss_scale(watch, client):
    found = []
    for is_scaled in (False, True):
        torch.manual_seed(0)
        model, scaler = Model(), torch.amp.GradScaler("cpu", enabled=is_scaled)
        run = watch(model, optimizer := adam(model))
        for step in range(3):
            scaler.scale(faults.loss_of(model, step)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        run.close()
        found.append(client.boundaries(run.id)[2]["tensors"])
    assert found[0] == found[1]


@pytest.mark.parametrize(("seconds", "count"), [(1e-4, 8), (0.08, 12), (1.0, 20)])
def test_eight_blocks_are_sure_and_the_budget_decides_on_more(
    watch, client, monkeypatch, seconds, count
):
    clock = iter(range(1000))
    monkeypatch.setattr(budget, "now", lambda: next(clock) * seconds * 1.01)
    model = Residual(20)
    run = watch(model, optimizer := sgd(model))
    train(model, optimizer, 13)
    kept = [name for name in boundaries_of(client, run) if name.startswith("blocks")]
    depths = [-1, *(int(name.partition(".")[2]) for name in kept)]
    assert (len(kept), depths[-1]) == (count, 19)
    assert max(torch.tensor(depths).diff()) <= 3
    last = client.boundaries(run.id, min_step=12)[0]["tensors"]
    assert [t["layer"] for t in last if t["kind"] == "output"] == [*kept, "head"]


def test_only_a_device_with_too_many_bytes_goes_below_eight(monkeypatch):
    clock, found = iter(range(1000)), parts(Residual(8))
    monkeypatch.setattr(budget, "now", lambda: next(clock) * 1e-3)
    timed = budget.Budget()
    steps = next(count for count in range(100) if timed.note_step())
    read = {part.layer: 6_000_000 * steps for part in found if part.is_block}
    assert len(timed.affordable(found, read, is_on_device=False) & read.keys()) == 8
    assert len(timed.affordable(found, read, is_on_device=True) & read.keys()) == 3


def test_the_user_can_name_them_or_leave_some_out(watch, client):
    model = Residual(3)
    run = watch(model, sgd(model), boundaries="*.fc", exclude="blocks.0*")
    model(batch())
    assert boundaries_of(client, run) == ["", "blocks.1.fc", "blocks.2.fc"]
    with pytest.raises(ValueError, match="`boundaries`: no layer matches 'blcks"):
        watch(model, boundaries="blcks.0")


def test_validation_is_not_recorded(watch, client):
    model = Residual()
    run = watch(model, optimizer := sgd(model))
    train(model, optimizer, 2)
    with torch.no_grad():
        model.eval()(batch(shape=(3, 8)))
    run.close()
    assert {t["rows"] for step in client.boundaries(run.id) for t in step["tensors"]} == {6, 1}


def test_on_a_device_all_of_a_step_leaves_in_one_download(watch, client, monkeypatch):
    device, model = StandInDevice(monkeypatch), Model()
    run = watch(model, optimizer := adam(model))
    device.is_busy = True
    faults.train(model, optimizer, run, "forward", faults.factors(faults.NAN))
    assert device.downloads <= faults.STEP + 4 + 16
    device.is_busy = False
    device.catch_up()
    (alert,) = faults.warnings_of(client, run)
    assert faults.told(alert) == ("non_finite", 23, "blocks.1", ["23/5"])
    assert device.used_by == {"MainThread"}
