"""Copying, tracing and transforming a watched model work as on a bare one."""

import copy
import io
import pickle

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from layerwatch._kernels.cpu import NumbaKernel
from tests.support.training import (
    Residual,
    assert_training_unchanged,
    batch,
    convolutional,
    mlp,
    sgd,
    sites_of,
    steps_of,
    three_steps,
    train,
)


def saved(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def test_a_pickle_or_copy_holds_nothing_of_layerwatch(watch, read):
    model = convolutional()
    optimizer = sgd(model)
    model[1].register_forward_hook(print)
    bare = saved((model, optimizer))
    run = watch(model, optimizer, every=1)
    assert saved((model, optimizer)) == bare
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert list(twin[1]._forward_hooks.values()) == [print]
        assert not twin._forward_pre_hooks
        twin[1]._forward_hooks.clear()
        train(twin, sgd(twin), 2)
    assert read(run) == []


def test_a_model_that_holds_its_run_can_be_pickled(watch):
    model = mlp()
    model.run = watch(model)
    assert copy.deepcopy(model).run is model.run
    assert b"layerwatch" not in pickle.dumps(model)
    assert pickle.loads(pickle.dumps(model)).run is None


def exported(model, strict):
    buffer = io.BytesIO()
    torch.export.save(torch.export.export(model, (batch(),), strict=strict), buffer)
    return torch.export.load(io.BytesIO(buffer.getvalue())).module()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(lambda model: torch.jit.trace(model, batch()), marks=pytest.mark.torchscript),
        pytest.param(lambda model: torch.jit.script(model), marks=pytest.mark.torchscript),
        lambda model: exported(model, strict=False),
        lambda model: exported(model, strict=True),
    ],
    ids=["trace", "script", "export", "strict export"],
)
def test_tracing_and_exporting(watch, read, convert):
    model = Residual()
    expected = model(batch(1))
    run = watch(model, every=1)
    converted = convert(model)
    assert torch.equal(converted(batch(1)), expected)
    assert "layerwatch" not in converted.code
    assert read(run) == []
    model(batch())
    assert steps_of(read(run)) == [0]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.torchscript
@pytest.mark.parametrize("how", ["script", "trace", "trace and load"])
def test_a_torchscript_model_gives_its_ends_and_its_parameters(watch, read, client, how):
    def build():
        made = torch.jit.script(mlp()) if how == "script" else torch.jit.trace(mlp(), batch())
        return torch.jit.load(io.BytesIO(made.save_to_buffer())) if "load" in how else made

    run = assert_training_unchanged(watch, build, three_steps)
    assert sites_of(read(run)) >= {("", "input"), ("", "output"), ("0", "update")}
    assert client.run(run.id)["skipped"] == {"inside a TorchScript module": 3}


def test_symbolic_tracing_takes_no_step(watch, read):
    run = watch(model := Residual())
    assert "layerwatch" not in torch.fx.symbolic_trace(model).code
    assert read(run) == []


def test_function_transforms(watch, read, client):
    def loop(model, optimizer):
        def loss(parameters, x):
            return torch.func.functional_call(model, parameters, x).square().sum()

        parameters = dict(model.named_parameters())
        per_sample = torch.func.vmap(torch.func.grad(loss), (None, 0))(parameters, batch())
        jacobian = torch.autograd.functional.jacobian(model, batch()[0], vectorize=True)
        return (
            per_sample,
            jacobian,
            torch.func.jacfwd(model)(batch()),
            three_steps(model, optimizer),
        )

    run = assert_training_unchanged(watch, mlp, loop)
    assert steps_of(read(run, kind="update")) == [0, 1, 2]
    assert "inside a torch.func transform" in client.run(run.id)["skipped"]


@pytest.mark.parametrize("has_optimizer", [True, False])
def test_fake_tensors_and_make_fx_see_nothing_of_layerwatch(watch, read, has_optimizer):
    model, x = mlp(), batch()
    bare = make_fx(model)(x).code
    run = watch(model, sgd(model) if has_optimizer else None)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert model(x).shape == (6, 4)
    assert make_fx(model)(x).code == bare
    assert read(run) == []


def test_the_kernel_allocates_real_memory_under_a_fake_mode():
    x = batch()
    with FakeTensorMode():
        sample = NumbaKernel().gather([x])
    assert sample.tolist() == x.flatten().tolist()
