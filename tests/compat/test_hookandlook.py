import copy
import math
import pickle
import random
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from layerwatch.compat.hookandlook import Wrapper, WrapperError, hooks
from layerwatch.compat.hookandlook.watch import EmptyInputsHookWarning
from tests.support.training import assert_training_unchanged, batch, mlp, sgd, train


class Lookup(nn.Module):
    def forward(self, ids, scale=None):
        return {"doubled": 2 * ids}


def test_it_behaves_as_the_model():
    model = mlp()
    wrapped = Wrapper.wrap_model(model)
    assert wrapped.to(torch.float64).float().eval().train().requires_grad_() is wrapped
    assert isinstance(wrapped, nn.Sequential)
    assert (len(wrapped), wrapped[0], repr(wrapped)) == (3, model[0], repr(model))
    assert wrapped.state_dict().keys() == model.state_dict().keys()
    wrapped.note = 1
    assert model.note == 1
    assert b"layerwatch" not in pickle.dumps(wrapped)
    assert torch.equal(copy.deepcopy(wrapped)(batch()), wrapped(batch()))
    assert len(wrapped.watcher.input_df) == 4


def test_statistics_are_of_whole_tensors_and_listeners_get_them_at_once():
    heard = [], []
    listeners = {
        "forward_input_listeners": [heard[0].append],
        "forward_output_listeners": [heard[1].append],
    }
    wrapped = Wrapper.wrap_model(mlp(), **listeners)
    output = wrapped.eval()(batch())
    for rows, tensor in zip(heard, (batch(), output), strict=True):
        values = {
            "mean": tensor.mean(),
            "min": tensor.min(),
            "max": tensor.max(),
            "l2_norm": tensor.norm(),
        }
        facts = {"input_name": 0, "module_name": "full", "is_training": False}
        assert rows == [
            facts | {"stat_name": n, "value": pytest.approx(v.item(), 1e-5)}
            for n, v in values.items()
        ]
    assert wrapped.watcher.outputs_df.to_dict("records") == [r | {"batch_id": 0} for r in heard[1]]


def test_integers_keywords_and_nan():
    wrapped = Wrapper.wrap_model(Lookup())
    wrapped(torch.tensor([1, 2]), scale=torch.tensor([1.0, math.nan]))
    found = {label: values[0] for label, _, values in wrapped.watcher.iterate_over_stats()}
    assert found["train_mean_0"] == 1.5
    assert math.isnan(found["train_max_scale"])
    assert set(wrapped.watcher.output_df.input_name) == {"doubled"}


def test_children_and_labels():
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True))
    watcher = (wrapped := Wrapper.wrap_model(model, wrap_children=True)).watcher
    wrapped(batch())
    wrapped.eval()(batch())
    found = {label: (list(ids), values[0]) for label, ids, values in watcher.iterate_over_stats()}
    assert len(found) == 16
    assert found["eval_min_1"] == ([1], model[0](batch()).min().item())
    watcher.reset_storage()
    assert watcher.input_df.empty
    assert list(watcher.iterate_over_stats(inputs=False)) == []


def test_a_full_reservoir_is_uniform_and_keeps_its_batch_ids():
    wrapped, state = Wrapper.wrap_model(Lookup(), reserve_size=1600), random.getstate()
    for number in range(2000):
        wrapped(torch.tensor([number]), torch.tensor([number]))
    inputs, outputs = wrapped.watcher.input_df, wrapped.watcher.output_df
    assert (len(inputs), len(outputs)) == (1600, 800)
    assert (inputs.value == inputs.batch_id).all()
    assert (outputs.value == 2 * outputs.batch_id).all()
    assert inputs.batch_id.is_monotonic_increasing
    assert set(inputs.batch_id) == set(outputs.batch_id)
    # Six standard deviations.
    assert abs(inputs.batch_id.mean() - 1000) < 240
    assert random.getstate() == state


def test_the_range_check():
    positive = hooks.forward_hook_check_value_in_range(min_value=0, max_value=None)
    small = hooks.forward_hook_check_value_in_range(None, 5, check_input=False)
    wrapped = Wrapper.wrap_model(Lookup(), forward_hooks=[positive, small])
    wrapped(torch.tensor([0, 2]))
    for inputs, said in [([-1], "input `ids`"), ([math.nan], "nan at"), ([3], "output `doubled`")]:
        with pytest.raises(ValueError, match=said):
            wrapped(ids=torch.tensor(inputs))
    (plain := nn.ReLU()).register_forward_hook(positive)
    with pytest.raises(ValueError, match="outside"):
        plain(batch())


def test_backward_hooks_and_the_train_mode_check():
    shapes = []
    both = [
        lambda m, i, o: shapes.append((i, o[0].shape)),
        hooks.backward_hook_check_if_train_mode(),
    ]
    wrapped = Wrapper.wrap_model(mlp(), backward_hooks=both)
    wrapped(batch()).sum().backward()
    assert shapes == [((None,), (6, 4))]
    with pytest.raises(RuntimeError, match="eval mode"):
        wrapped.eval()(batch()).sum().backward()


def test_detaching_removes_only_its_own_hooks():
    model, calls = nn.Identity(), []
    model.register_forward_hook(lambda *_: calls.append("theirs"))
    wrapped = Wrapper.wrap_model(model, forward_hooks=[lambda m, i, o: o + 1])
    assert wrapped(torch.zeros(())) == 1
    assert wrapped.detach_hooks() is model
    assert (model(torch.zeros(())), calls) == (0, ["theirs"] * 2)
    assert (len(model._forward_hooks), len(wrapped.watcher.input_df)) == (1, 4)


@pytest.mark.torchscript
def test_what_cannot_be_wrapped():
    scripted = torch.jit.script(mlp())
    with pytest.raises(WrapperError, match="ScriptModule"):
        Wrapper.wrap_model(scripted, wrap_children=True)
    wrapped = Wrapper.wrap_model(scripted, forward_hooks=[lambda m, i, o: o[:1]])
    assert (len(wrapped(batch())), len(wrapped.watcher.output_df)) == (1, 4)
    with pytest.raises(WrapperError, match="already"):
        Wrapper.wrap_model(wrapped)
    Wrapper.wrap_model(wrapped.detach_hooks())


def test_a_raw_model_can_be_wrapped_again():
    first = Wrapper.wrap_model(model := mlp())
    second = Wrapper.wrap_model(model, wrap_children=True)
    first.detach_hooks()
    with warnings.catch_warnings(action="error", category=EmptyInputsHookWarning):
        second(input=batch())
    assert (len(first.watcher.output_df), len(second.watcher.output_df)) == (0, 3 * 4)


def test_a_wrapper_can_be_compiled():
    torch.compiler.reset()
    wrapped = Wrapper.wrap_model(mlp())
    torch.compile(wrapped, backend="aot_eager")(batch())
    assert (len(wrapped.watcher.input_df), len(wrapped.watcher.output_df)) == (4, 4)


def test_calls_from_several_threads_are_all_kept():
    wrapped = Wrapper.wrap_model(mlp(), reserve_size=10**6)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(wrapped, [batch()] * 1200))
    assert len(wrapped.watcher.input_df) == len(wrapped.watcher.output_df) == 4800


def test_training_is_unchanged():
    def wrap(model, *_, **__):
        return Wrapper.wrap_model(model, True, backward_hooks=[lambda *_: None])

    def build():
        return nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(8, 4))

    wrapped = assert_training_unchanged(wrap, build, lambda *both: train(*both, 3))
    assert len(wrapped.watcher.input_df) == 3 * 4 * 4


def test_it_streams_to_a_server_beside_a_run(watch, read, server, client):
    model = mlp()
    optimizer = sgd(model)
    wrapped = Wrapper.wrap_model(model, server=server.address, id="hookandlook")
    run = watch(wrapped, optimizer)
    train(wrapped, optimizer, 2)
    wrapped.detach_hooks()
    train(model, optimizer, 1)
    assert len(client.records("hookandlook", kind="input")) == 2
    assert len(read(run, kind="input")) == 3
    assert len(wrapped.watcher.input_df) == 8
