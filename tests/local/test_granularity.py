import pytest
import torch
from torch import nn

import layerwatch
from layerwatch import CheckError, checks
from tests.support.training import Block, Residual, batch, sgd, train


def test_each_kind_has_its_interval(offline):
    model = Residual()
    optimizer = sgd(model)
    run = offline(model, optimizer, kinds_every={"output": 3, "param": 20, "update": 7})
    train(model, optimizer, 21)
    steps = run.dataframe("head").groupby("kind").step.unique().map(list).to_dict()
    assert steps == {
        "output": list(range(0, 21, 3)),
        "grad_output": [0, 10, 20],
        "param": [0, 20],
        "param_grad": [0, 10, 20],
        "update": [0, 7, 14],
    }


@pytest.mark.parametrize(
    "options",
    [
        {"kinds_every": {"output": 1, "param": 50}},
        {"kinds_every": {"grad_output": 7, "param_grad": 3, "update": 13}},
        {"checks": [checks.finite(), checks.nan_guard()]},
    ],
)
def test_other_intervals_raise_no_false_alarm(watch, client, options):
    model = Residual()
    optimizer = torch.optim.Adam(model.parameters())
    run = watch(model, optimizer, **options)
    for step in range(300):
        inputs = batch(step, (32, 8))
        loss = nn.functional.cross_entropy(model(inputs), inputs[:, :4].argmax(1))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        run.log(loss=loss)
    run.close()
    assert client.alerts(run.id) == []


def test_a_unit_hides_all_but_the_parameters_inside_it(offline):
    model = Residual()
    optimizer = sgd(model)
    run = offline(model, optimizer, units=Block, checks=checks.nan_guard())
    train(model, optimizer, 1)
    assert set(run.dataframe(kind="output").layer) == {"", "blocks.0", "blocks.1", "head"}
    assert "blocks.0.fc" in set(run.dataframe(kind="param").layer)
    model.blocks[1].fc.bias.data.fill_(torch.nan)
    with pytest.raises(CheckError) as caught:
        model(batch())
    assert caught.value.layer == "blocks.1"


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["sequence", "state"], {"sequence", "state.0", "state.1"}),
        ({"1.0": "h", "1.1": "c"}, {"0", "h", "c"}),
    ],
)
def test_outputs_and_their_gradients_get_names(offline, names, expected):
    model = nn.LSTM(8, 4)
    run = offline(model, output_names={nn.LSTM: names})
    sequence, (h, c) = model(batch())
    (sequence.sum() + h.sum() + c.sum()).backward()
    for kind in ("output", "grad_output"):
        assert set(run.dataframe(kind=kind).tensor) == expected


def test_outputs_get_names_in_a_compiled_graph(offline):
    torch.compiler.reset()
    model = Residual(1)
    optimizer = sgd(model)
    run = offline(model, optimizer, output_names={"head": "logits"})
    train(torch.compile(model, backend="aot_eager", fullgraph=True), optimizer, 1)
    frame = run.dataframe("head")
    assert set(frame[frame.tensor == "logits"].kind) == {"output", "grad_output"}


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"kinds_every": {"params": 5}}, "nearest are 'param'"),
        ({"kinds_every": {"param": 0}}, "between 1"),
        ({"kinds_every": 5}, "must be a dict"),
        ({"kinds": "ouptut"}, "nearest are 'output'"),
        ({"units": "block.0"}, "nearest are 'blocks.0'"),
        ({"units": "blocks"}, "never called"),
        ({"output_names": {"haed": ["a"]}}, "nearest are 'head'"),
        ({"output_names": {"head": ["a", "a"]}}, "must differ"),
        ({"listeners": [3]}, "takes functions"),
        ({"tensorboard": True}, "folder's path"),
    ],
)
def test_a_wrong_option_is_refused_at_once(options, said):
    with pytest.raises((ValueError, TypeError), match=said):
        layerwatch.watch(Residual(), server=False, **options)
