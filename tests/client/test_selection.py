"""What is recorded, what it is called, and how the model is described."""

import collections
import dataclasses

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from transformers import GPT2Config, GPT2LMHeadModel

from tests.support.reference import assert_matches, reference
from tests.support.training import Apply, Residual, batch, mlp, sgd, sites_of, steps_of, train

PARAMETER_KINDS = ("param", "param_grad", "update")
MODEL_INPUT = {("", "input")}


def sites(layers, kinds):
    return {(layer, kind) for layer in layers for kind in kinds}


@pytest.fixture
def recorded(watch, read):
    def after_training(model, **options):
        optimizer = sgd(model)
        run = watch(model, optimizer, **options)
        train(model, optimizer, 1)
        return sites_of(read(run))

    return after_training


def test_the_default_selection(recorded):
    class Functional(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Linear(8, 8)

        def forward(self, x):
            return nn.functional.linear(x, self.inner.weight, self.inner.bias)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(8, 2)
            self.functional = Functional()
            self.body = Residual(depth=1)

        def forward(self, x):
            return self.body(self.functional(self.attention(x, x, x, need_weights=False)[0]))

    block = "body.blocks.0"
    owners = [f"{block}.norm", f"{block}.fc", "body.head", "attention"]
    callers = [*owners, f"{block}.act", f"{block}.drop", block, "functional"]
    assert recorded(Model()) == (
        {("", "input"), ("", "output")}
        | sites(callers, ("output", "grad_output"))
        | sites([*owners, "attention.out_proj", "functional.inner"], PARAMETER_KINDS)
    )


NORMS = ["blocks.0.norm", "blocks.1.norm"]


@pytest.mark.parametrize(
    "layers", ["*.norm", NORMS, nn.LayerNorm, [nn.LayerNorm], lambda name, m: "norm" in name]
)
def test_layers_replaces_the_selection_but_keeps_the_models_inputs(recorded, layers):
    expected = sites(NORMS, ("output", "grad_output", *PARAMETER_KINDS))
    assert recorded(Residual(), layers=layers) == expected | MODEL_INPUT


def test_exclude(recorded):
    found = recorded(Residual(), exclude=["blocks.1*", nn.Linear, nn.Dropout], kinds="output")
    assert found == sites(["", "blocks.0", "blocks.0.norm", "blocks.0.act"], ["output"])


def test_kinds_applies_to_every_selected_layer(recorded):
    found = recorded(mlp(), layers=["1", "2"], kinds=["input", "grad_input", "update"])
    assert found == sites("12", ("input", "grad_input")) | {("2", "update")} | MODEL_INPUT


def test_an_exact_name_wins_over_a_glob(watch, read):
    model = nn.Sequential(collections.OrderedDict({"h[0]": nn.Tanh(), "h0": nn.Tanh()}))
    run = watch(model, layers="h[0]", kinds="output")
    model(batch())
    assert sites_of(read(run)) == {("h[0]", "output")}
    run = watch(model)
    model(batch())
    assert {record["layer"] for record in read(run, layer="h[0]")} == {"h[0]"}
    assert {record["layer"] for record in read(run, layer="h*")} == {"h[0]", "h0"}


def test_tensors_inside_containers_get_stable_names(watch, read):
    Pair = collections.namedtuple("Pair", "left right")

    @dataclasses.dataclass
    class Result:
        scores: torch.Tensor
        extras: dict

    class Model(nn.Module):
        def forward(self, first, *rest, mask=None, **others):
            return Result(first, {"pair": Pair(mask, None), 3: [None, (mask, "text")]})

    class Cache:
        held = torch.ones(3)

    x, loop = batch(), []
    loop.append(loop)
    model = Model()
    run = watch(model)
    model(x, {"a": x}, [x], mask=x, cache=Cache(), loop=loop, ids=list(range(10**5)))
    assert [r["tensor"] for r in read(run, kind="input")] == [
        "first",
        "rest.0.a",
        "rest.1.0",
        "mask",
    ]
    outputs = [r["tensor"] for r in read(run, kind="output")]
    assert outputs == ["scores", "extras.pair.left", "extras.3.1.0"]


def test_packed_sequences(watch, read):
    model = nn.LSTM(8, 5)
    run = watch(model)
    packed = pack_padded_sequence(batch(shape=(4, 2, 8)), [4, 2])
    output, _ = model(packed)
    output.data.sum().backward()
    assert_matches(*read(run, kind="input", tensor="input.data"), reference(packed.data))
    assert [r["tensor"] for r in read(run, kind="output")] == ["0.data", "1.0", "1.1"]
    assert [(r["tensor"], r["mean"]) for r in read(run, kind="grad_output")] == [("0.data", 1)]


def test_a_transformers_model_with_tied_weights(watch, read, client):
    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=50))
    optimizer = sgd(model)
    run = watch(model, optimizer)
    ids = torch.randint(50, (2, 7))
    output = model(input_ids=ids, labels=ids, use_cache=True)
    output.loss.backward()
    optimizer.step()
    root = {(r["kind"], r["tensor"]): r for r in read(run, layer="")}
    assert set(root) == sites(["input"], ["input_ids", "labels"]) | sites(
        ["output"], ["loss", "logits"]
    )
    assert_matches(root["output", "logits"], reference(output.logits))
    counted = sum(record["numel"] for record in read(run, kind="param"))
    assert counted == sum(parameter.numel() for parameter in model.parameters())
    assert read(run, layer="lm_head", kind="param") == []
    layers = {layer["name"]: layer for layer in client.layers(run.id)}
    assert layers["lm_head"]["parameters"][0]["tied_to"] == "transformer.wte.weight"


def test_too_many_tensors_are_cut_with_a_reason(watch, read, client):
    model = Apply(lambda x: [x] * 300)
    run = watch(model)
    model(batch())
    assert len(read(run, kind="output")) == 256
    assert client.run(run.id)["skipped"] == {"more than 256 tensors in one call": 1}


def test_the_models_structure(watch, client):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.unused = nn.Linear(2, 2)
            self.last = nn.Linear(3, 1)
            self.act = nn.ReLU(inplace=True)
            self.first = nn.Linear(8, 3)

        def forward(self, x):
            return self.last(2 * self.act(self.first(x)))

    model = Model()
    model.first.bias.requires_grad_(False)
    optimizer = torch.optim.SGD([model.first.weight, model.last.weight])
    run = watch(model, optimizer)
    train(model, optimizer, 1)
    assert run.flush()
    layers = client.layers(run.id)
    assert [(each["name"], each["type"], each["order"], each["sources"]) for each in layers] == [
        ("", "Model", 3, None),
        ("unused", "Linear", None, None),
        ("last", "Linear", 2, None),
        ("act", "ReLU", 1, ["first"]),
        ("first", "Linear", 0, [""]),
    ]
    first = layers[-1]
    assert first["inputs"] == [{"name": "input", "dtype": "float32", "shape": [6, 8]}]
    assert first["outputs"] == [{"name": "0", "dtype": "float32", "shape": [6, 3]}]
    assert first["kinds"] == ["output", "grad_output", *PARAMETER_KINDS]
    facts = [
        (p["name"], p["shape"], p["trainable"], p["in_optimizer"]) for p in first["parameters"]
    ]
    assert facts == [("weight", [3, 8], True, True), ("bias", [3], False, False)]


def test_lazy_frozen_and_unused_parameters_report_once_they_can(watch, read, client):
    model = nn.Sequential(nn.LazyLinear(8), nn.Linear(8, 2))
    model.add_module("2", Apply(torch.tanh))
    model[2].unused = nn.Parameter(torch.ones(3))
    model[1].requires_grad_(False)
    optimizer = sgd(model)
    run = watch(model, optimizer, every=1)
    train(model, optimizer, 2)
    model[1].requires_grad_(True)
    train(model, optimizer, 1)
    assert steps_of(read(run, layer="0", kind="param_grad")) == [0, 1, 2]
    assert steps_of(read(run, layer="1", kind="param_grad")) == [2]
    assert steps_of(read(run, layer="1", kind="param")) == [0, 1, 2]
    assert read(run, layer="2", kind="param_grad") == []
    layers = client.layers(run.id)
    assert layers[1]["parameters"][0]["shape"] == [8, 8]
    assert layers[2]["parameters"][0]["trainable"]


def test_wrappers_add_nothing_to_names(recorded):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    wrapped = Residual()
    wrapped.blocks[0] = checkpoint_wrapper(wrapped.blocks[0])
    wrapper = nn.DataParallel(wrapped)
    wrapper.device_ids = []
    assert recorded(wrapper.cpu()) == recorded(Residual())


def test_a_replica_reports_under_the_original_name(watch, read):
    model = nn.Sequential(nn.Tanh())
    run = watch(model)
    # This is how DataParallel copies each module.
    replica = model._replicate_for_data_parallel()
    replica[0] = model[0]._replicate_for_data_parallel()
    replica(batch())
    assert_matches(*read(run, layer="0", kind="output"), reference(batch().tanh()))
