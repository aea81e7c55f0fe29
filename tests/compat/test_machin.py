import math
from collections import OrderedDict

import pytest
import tensorboardX
import torch
from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer
from torch import nn
from torch.utils.tensorboard import SummaryWriter

from layerwatch.compat import machin
from tests.support.training import Residual, batch, mlp


def seen_by(model, *intervals, **options):
    seen = []

    def hook(counter, writer, given, module, name, value):
        assert given is model
        seen.append((counter.get(), name, tuple(value.shape)))

    return seen, machin.check_model(None, model, *[[hook]] * 3, *intervals, **options)


def test_every_leaf_argument_output_and_parameter_has_its_name():
    model = nn.Sequential(OrderedDict(fc1=nn.Linear(8, 3), fc10=nn.Linear(3, 2, bias=False)))
    seen, cancel = seen_by(model, 1, 1, 1, name="net")
    model(batch())
    cancel()
    model(batch())
    assert seen == [
        (1, "net.fc1.input.input", (6, 8)),
        (1, "net.fc1.param.weight", (3, 8)),
        (1, "net.fc1.param.bias", (3,)),
        (1, "net.fc1.output.0", (6, 3)),
        (1, "net.fc10.input.input", (6, 3)),
        (1, "net.fc10.param.weight", (2, 3)),
        (1, "net.fc10.output.0", (6, 2)),
    ]


def test_intervals_count_forward_passes():
    model = nn.Linear(8, 2, bias=False)
    seen, _ = seen_by(model, 2, 3, 4, name="m")
    for _ in range(4):
        model(batch())
    assert [(n, name.split(".")[1]) for n, name, _ in seen] == [
        (2, "input"),
        (3, "output"),
        (4, "input"),
        (4, "param"),
    ]


def test_atoms_and_named_outputs():
    model = Residual(1)
    machin.mark_as_atom_module(model.blocks[0])
    machin.mark_module_output(model.blocks[0], ["stream"])
    seen, _ = seen_by(model, 1, 1, 1)
    model(batch())
    names = [name.removeprefix("blocks.0.") for _, name, _ in seen if "head" not in name]
    weights = [f"param.{name}" for name, _ in model.blocks[0].named_parameters()]
    assert names == ["input.hidden", *weights, "output.stream"]


def test_nan_is_found_in_any_sample_and_any_parameter():
    model, inputs = mlp(), batch()
    inputs[5, 0] = math.nan
    cancel = machin.check_model(None, model, (), (machin.o_chk_nan,), ())
    with pytest.raises(machin.CheckError, match=r"0\.output\.0 contains nan"):
        model(inputs)
    cancel()
    model[2].weight.data[0, 0] = math.nan
    machin.check_model(None, model, (machin.i_chk_nan,), (), (machin.p_chk_nan,), 1, 1, 1)
    with pytest.raises(machin.CheckError, match=r"2\.param\.weight contains nan"):
        model(batch())


def test_the_plain_checks():
    machin.check_shape(batch(), [6, 8])
    machin.check_nan(torch.tensor([math.inf]))
    with pytest.raises(machin.CheckError, match="x has invalid shape"):
        machin.check_shape(batch(), [6], "x")


@pytest.mark.parametrize("kind", [SummaryWriter, tensorboardX.SummaryWriter])
def test_ranges_reach_either_writer_and_a_server(tmp_path, kind, server, client):
    model = nn.Sequential(nn.Embedding(9, 4))
    with kind(str(tmp_path / "board")) as writer:
        options = {"server": server.address, "id": f"machin-{kind.__module__}"}
        cancel = machin.check_model(writer, model, param_check_interval=1, **options)
        model(torch.tensor([1, 2, 6]))
        cancel()
    runs = EventMultiplexer().AddRunsFromDirectory(str(tmp_path / "board")).Reload()
    (name,) = [run for run in runs.Runs() if "input" in run and run.endswith("mean")]
    assert [(e.step, e.value) for e in runs.Scalars(name, "0.input.input")] == [(1, 3)]
    assert runs.Histograms(".", "0.param.weight")[0].histogram_value.num == 36
    assert [r["step"] for r in client.records(options["id"], kind="input")] == [1]
