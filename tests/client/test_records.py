"""Each kind of record, read back over HTTP, against values worked out without layerwatch."""

import copy
import time

import numpy as np
import pytest
import torch
from torch import nn

from layerwatch._kernels import choice
from layerwatch._kernels.base import SAMPLE_SIZE
from tests.support.reference import assert_matches, reference
from tests.support.training import Apply, batch, mlp, sgd, steps_of, train

ALL_KINDS = ["input", "output", "grad_input", "grad_output", "param", "param_grad", "update"]


def expected_tensors(model, x):
    """One step of a Sequential, by hand."""
    values = [x.clone().requires_grad_()]
    for layer in model:
        values.append(layer(values[-1]))
        values[-1].retain_grad()
    loss = values[-1].square().mean()
    loss.backward()
    found = {("", "metric", "loss"): loss}
    ends = {"": (values[0], values[-1])} | {f"{i}": values[i : i + 2] for i in range(len(model))}
    for layer, (taken, given) in ends.items():
        found[layer, "input", "input"], found[layer, "grad_input", "input"] = taken, taken.grad
        found[layer, "output", "0"], found[layer, "grad_output", "0"] = given, given.grad
    before = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    sgd(model).step()
    for name, parameter in model.named_parameters():
        layer, own = name.split(".")
        found[layer, "param", own] = before[name]
        found[layer, "param_grad", own] = parameter.grad.clone()
        found[layer, "update", own] = parameter.detach().double() - before[name].double()
    model.zero_grad()
    return found


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(
    "kernel", ["numba", "torch", pytest.param("triton", marks=pytest.mark.gpu)]
)
def test_all_eight_kinds(watch, read, client, monkeypatch, kernel, dtype):
    if kernel == "torch":
        monkeypatch.delitem(choice.FUSED, "cpu")
    device = "cuda" if kernel == "triton" else "cpu"
    model = mlp().to(device, dtype)
    twin, optimizer = copy.deepcopy(model), sgd(model)
    run = watch(model, optimizer, every=1, kinds=ALL_KINDS)
    started = time.time()
    for step in range(3):
        loss = model(batch(step).to(device, dtype).requires_grad_()).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        run.log(loss=loss)

    for step in range(3):
        expected = expected_tensors(twin, batch(step).to(device, dtype))
        records = read(run, min_step=step, max_step=step)
        assert sorted((r["layer"], r["kind"], r["tensor"]) for r in records) == sorted(expected)
        for record in records:
            key = (record["layer"], record["kind"], record["tensor"])
            assert_matches(record, reference(expected[key]))
            assert (record["phase"], record["attempt"], record["rank"]) == ("train", 0, None)
            assert record["complete"]
            assert started <= record["time"] <= time.time()
            ratio = None
            if record["kind"] == "update":
                ratio = record["l2"] / reference(expected[key[0], "param", key[2]])["l2"]
            assert_matches(record, {"ratio": ratio})
    assert client.run(run.id)["streams"][0]["environment"]["kernel"] == kernel


def test_a_large_update_is_described_by_a_sample(watch, read):
    model = nn.Linear(300, 300, bias=False)
    before, optimizer = model.weight.detach().clone(), sgd(model)
    run = watch(model, optimizer)
    train(model, optimizer, 1, inputs=lambda step: batch(shape=(64, 300)))
    (record,) = read(run, kind="update")
    assert record["numel"] == SAMPLE_SIZE
    true_ratio = ((model.weight - before).norm() / before.norm()).item()
    assert record["ratio"] == pytest.approx(true_ratio, rel=0.1)


def test_micro_batches_merge_and_param_grad_is_what_the_optimizer_used(watch, read):
    model = mlp()
    optimizer = sgd(model)
    run = watch(model, optimizer, every=2)
    for step in range(3):
        inputs = [batch(10 * step + part, (2 + part, 8)) + 1e4 * part for part in range(3)]
        outputs = [model(x) for x in inputs]
        for output in outputs:
            output.tanh().mean().backward()
            # The parts of one record can travel in different batches.
            assert run.flush()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        used = model[0].weight.grad.clone()
        optimizer.step()
        optimizer.zero_grad()
    last = {"min_step": 2, "layer": ""}
    assert_matches(*read(run, kind="input", **last), reference(*inputs))
    assert_matches(*read(run, kind="output", **last), reference(*outputs))
    gradients = read(run, layer="0", kind="param_grad", tensor="weight")
    assert steps_of(gradients) == [0, 2]
    assert_matches(gradients[1], reference(used))


def test_a_reused_module_merges_its_calls(watch, read):
    shared = nn.Tanh()
    model = nn.Sequential(shared, nn.Linear(8, 3), shared)
    run = watch(model)
    output = model(batch())
    assert_matches(*read(run, layer="0", kind="output"), reference(batch().tanh(), output))
    assert read(run, layer="2") == []


def test_a_tensor_changed_behind_autograds_back_is_measured_again(watch, read):
    def clamp(x):
        x.data.clamp_(-0.1, 0.1)
        return x

    model = nn.Sequential(nn.Linear(8, 8), Apply(clamp))
    run = watch(model)
    output = model(batch())
    assert read(run, layer="0", kind="output")[0]["max"] > 0.5
    assert_matches(*read(run, layer="1", kind="output"), reference(output))


def test_an_output_is_seen_after_the_users_own_hooks(watch, read):
    model = mlp()
    run = watch(model)
    model[0].register_forward_hook(lambda module, args, output: output * 0 + 7)
    model(batch())
    assert read(run, layer="0", kind="output")[0]["mean"] == 7


def test_histograms_come_with_every_tenth_sampled_step(watch, read):
    model = mlp()
    optimizer = sgd(model)
    run = watch(model, optimizer, every=2)
    train(model, optimizer, 41, run)
    records = read(run)
    assert steps_of(r for r in records if r["histogram"]) == [0, 20, 40]
    assert all(r["histogram"] for r in records if r["step"] == 20 and r["kind"] != "metric")
    assert not any(record["histogram"] for record in read(run, histograms=False))


def test_histograms_can_be_turned_off(watch, read):
    model = mlp()
    run = watch(model, histograms_every=0)
    model(batch())
    assert {record["histogram"] for record in read(run)} == {None}


def counts_in_buckets(histogram, values):
    magnitudes = np.abs(values)
    return [
        np.sum(values == 0)
        if lower == upper
        else np.sum(
            (np.sign(values) == np.sign(lower + upper))
            & (magnitudes >= min(abs(lower), abs(upper)))
            & (magnitudes < max(abs(lower), abs(upper)))
        )
        for lower, upper in zip(histogram["lower"], histogram["upper"], strict=True)
    ]


@pytest.mark.parametrize(
    "values",
    [
        batch(shape=(40, 40)).relu() - batch(1, (40, 40)).relu(),
        torch.full((9,), 3.0),
        torch.tensor([3e38, -3e38, 1e-44, 0.0, torch.nan, torch.inf]),
        torch.arange(-50, 50),
    ],
)
def test_a_small_tensors_histogram_is_exact(watch, read, values):
    model = nn.Identity()
    run = watch(model)
    model(values)
    histogram = read(run, kind="input")[0]["histogram"]
    finite = values[values.isfinite()].double().numpy()
    assert histogram["counts"] == pytest.approx(counts_in_buckets(histogram, finite))
    assert sum(histogram["counts"]) == pytest.approx(len(finite))
    assert histogram["lower"] == sorted(histogram["lower"])


def test_merged_histograms_weigh_each_call_by_its_size(watch, read):
    model = nn.Identity()
    run = watch(model)
    run.set_step(0)
    # One channel in 64 is negative, which a regular stride could miss or see alone.
    large = torch.ones(4096, 64).index_fill(1, torch.tensor([5]), -1)
    model(large)
    model(torch.full((65536,), 100.0))
    histogram = read(run, kind="input")[0]["histogram"]
    assert histogram["lower"] == [-1.25, 1, 96]
    assert histogram["counts"] == pytest.approx([4096, 258048, 65536], rel=0.02, abs=2000)


def test_an_all_nan_tensor_has_counts_and_nulls(watch, read):
    model = nn.Identity()
    run = watch(model)
    model(torch.full((5,), torch.nan))
    (record,) = read(run, kind="input")
    assert_matches(record, reference(torch.full((5,), torch.nan)))
    assert record["histogram"] is None
