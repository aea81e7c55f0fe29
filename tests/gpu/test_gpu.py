"""What only a GPU can show. The kernel's numbers are checked in tests/kernels."""

import threading
import warnings
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from torch import nn

import layerwatch
from layerwatch._kernels import choice, transfer
from tests.support import faults
from tests.support.reference import assert_matches, reference
from tests.support.servers import wait_for
from tests.support.training import (
    Apply,
    Residual,
    assert_training_unchanged,
    batch,
    mlp,
    sgd,
    steps_of,
    train,
)

pytestmark = pytest.mark.gpu

# About a second of a GPU's clock.
LONG_SLEEP = 2_000_000_000


def on_gpu(step):
    return batch(step).pin_memory().cuda(non_blocking=True)


@pytest.fixture(params=["triton", "torch"])
def kernel(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.delitem(choice.FUSED, "cuda")
    return request.param


@contextmanager
def no_waiting():
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_training_is_bit_identical(watch, read, kernel):
    def loop(model, optimizer):
        return train(model, optimizer, 3, inputs=on_gpu), torch.cuda.get_rng_state()

    run = assert_training_unchanged(watch, lambda: Residual(dropout=0.2).cuda(), loop)
    assert steps_of(read(run, kind="update")) == [0, 1, 2]


def test_no_call_waits_for_the_device(watch, read, client, kernel):
    model, scaler = Residual().cuda(), torch.amp.GradScaler()
    rate = torch.tensor(1e-3, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True, capturable=True)
    with no_waiting():
        run = watch(model, optimizer, scaler=scaler, every=1, histograms_every=2)
        for step in range(4):
            with torch.autocast("cuda", torch.float16):
                loss = model(on_gpu(step)).sum()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            run.log(loss=loss)
        assert run.flush()
    assert steps_of(read(run, kind="grad_output")) == [0, 1, 2, 3]
    assert client.steps(run.id)[0]["learning_rates"] == [pytest.approx(1e-3)]
    assert client.run(run.id)["skipped"] == {}


def test_the_host_runs_ahead_of_a_busy_device(watch, read):
    model = mlp().cuda()
    optimizer = sgd(model)
    run = watch(model, optimizer, every=1, histograms_every=1)
    train(model, optimizer, 3, run, on_gpu)
    assert run.flush()
    busy = torch.cuda.Event()
    torch.cuda._sleep(2 * LONG_SLEEP)
    busy.record()
    losses = train(model, optimizer, 3, run, on_gpu)
    assert not run.flush(0.1)
    assert not busy.query()
    assert [record["mean"] for record in read(run, kind="metric", min_step=3)] == losses


def test_records_leave_without_a_flush(watch, client):
    model = mlp().cuda()
    optimizer = sgd(model)
    run = watch(model, optimizer)
    assert run.flush()
    train(model, optimizer, 2, run, on_gpu)
    wait_for(lambda: steps_of(client.records(run.id, kind="metric")) == [0, 1])


def test_a_steady_step_makes_one_download(watch, read, client):
    model = mlp().cuda()
    run = watch(model, optimizer := sgd(model), every=2, histograms_every=4)
    train(model, optimizer, 20, run, on_gpu)
    with mock.patch.object(transfer, "allocate_pinned", wraps=transfer.allocate_pinned) as download:
        train(model, optimizer, 8, run, on_gpu)
    assert download.call_count == 8
    assert steps_of(read(run, kind="metric")) == list(range(28))
    assert client.run(run.id)["cost"]["device_bytes"] > 28 * on_gpu(0).nbytes


def test_tensors_are_read_in_stream_order(watch, read, kernel):
    model, streams = nn.Identity(), [torch.cuda.Stream() for _ in range(2)]
    run = watch(model, every=1)
    for step in range(6):
        with torch.cuda.stream(streams[step % 2]):
            tensor = torch.zeros(1 << 20, device="cuda")
            torch.cuda._sleep(LONG_SLEEP // 40)
            model(tensor.fill_(step))
            tensor.fill_(-1)
    assert [(r["min"], r["max"]) for r in read(run, kind="output")] == [(s, s) for s in range(6)]


def test_a_graph_capture_is_not_disturbed(watch, read, client):
    model, x, graph = mlp().cuda(), on_gpu(0), torch.cuda.CUDAGraph()
    run = watch(model, every=1)
    with torch.no_grad():
        expected = model(x)
        with torch.cuda.graph(graph):
            output = model(x)
            run.log(first=output[0, 0])
            # The sender takes and frees the earlier results meanwhile.
            threading.Event().wait(1.5)
    graph.replay()
    assert torch.equal(output, expected)
    assert steps_of(read(run, kind="output")) == [0]
    assert list(client.run(run.id)["skipped"]) == ["inside a CUDA graph capture"]


def test_an_optimizer_step_can_be_captured(watch, read):
    model, x, graph = mlp().cuda(), on_gpu(0), torch.cuda.CUDAGraph()
    optimizer = sgd(model)
    run = watch(model, optimizer, every=1)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        train(model, optimizer, 2, run, lambda step: x)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        train(model, optimizer, 1, run, lambda step: x)
    before = model[0].weight.clone()
    graph.replay()
    assert not torch.equal(model[0].weight, before)
    assert steps_of(read(run, kind="update")) == [0, 1]


def test_a_tensor_past_two_to_the_31_elements(watch, read):
    count = 2**31 + 12_345
    tensor = torch.ones(count, dtype=torch.bfloat16, device="cuda")
    tensor[-1], tensor[-2], tensor[2**31] = 5, torch.nan, 0
    model = nn.Identity()
    run = watch(model)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model(tensor)
    assert torch.cuda.max_memory_allocated() - before < 32 << 20
    expected = {"numel": count, "zeros": 1, "nans": 1, "min": 0, "max": 5, "mean": 1, "abs_mean": 1}
    assert_matches(*read(run, kind="input"), expected | {"std": (17 / count) ** 0.5})


@pytest.mark.parametrize("offset", [0, 300])
def test_large_tensors_keep_their_accuracy(watch, read, offset):
    tensor = torch.randn(50_000_017, device="cuda") + offset
    model = nn.Identity()
    run = watch(model)
    run.set_step(0)
    # Enough calls to fill the buffer of partial rows more than once.
    for _ in range(150):
        model(tensor)
    single = reference(tensor)
    expected = {name: single[name] for name in ("mean", "std", "min", "max", "abs_mean")}
    assert_matches(*read(run, kind="input"), expected | {"numel": 150 * len(tensor)})


def test_new_shapes_compile_nothing(watch, monkeypatch):
    from triton import knobs

    model = nn.Identity()
    watch(model, every=1, histograms_every=1)
    model(torch.ones(5, device="cuda"))
    compiled = []
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **facts: compiled.append(facts))
    for size in (1, 16, 17, 4096, 10**6):
        model(torch.ones(size + 1, device="cuda")[1:])
        model(torch.ones(size, device="cuda"))
    assert compiled == []


def test_the_origin_of_a_nan_is_named(watch, client):
    model = Residual().cuda()
    optimizer = sgd(model)
    model.blocks[1].act.forward = torch.log
    with watch(model, optimizer) as run:
        train(model, optimizer, 2, run, on_gpu)
    assert [(a["step"], a["layer"]) for a in client.alerts(run.id)] == [(0, "blocks.1.act")]


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled(watch, read, mode):
    torch.compiler.reset()
    model = Residual().cuda()
    optimizer = sgd(model)
    run = watch(model, optimizer, every=2)
    compiled = torch.compile(model, fullgraph=True, mode=mode)
    for step in range(9):
        torch.compiler.cudagraph_mark_step_begin()
        optimizer.zero_grad()
        output = compiled(on_gpu(step))
        output.sum().backward()
        optimizer.step()
    assert steps_of(read(run, layer="blocks.0.fc", kind="grad_output")) == [0, 2, 4, 6, 8]
    assert_matches(*read(run, layer="head", kind="output", min_step=8), reference(output))


def test_data_parallel_replicas_report_under_the_original_names(watch, read):
    model = nn.DataParallel(Residual().cuda(), device_ids=[0, 0])
    optimizer = sgd(model)
    run = watch(model, optimizer)
    output = model(on_gpu(0))
    output.sum().backward()
    optimizer.step()
    assert_matches(*read(run, layer="head", kind="output"), reference(output))
    assert read(run, layer="blocks.0", kind="grad_output")[0]["numel"] == 6 * 8


def test_checks_statistics_and_frames(offline, kernel):
    model = nn.Sequential(
        nn.Linear(8, 8), nn.Tanh(), Apply(lambda x: torch.where(x > 0, x.sqrt(), x))
    ).cuda()
    assert layerwatch.check_model(Residual(dropout=0.2).cuda(), on_gpu(0), quiet=True).ok
    run = offline(model, sgd(model), statistics=torch.median, checks=layerwatch.checks.nan_guard())
    with pytest.raises(layerwatch.CheckError, match="the backward pass of `2`"):
        model(on_gpu(0)).sum().backward()
    assert run.dataframe("0", "statistic")["mean"].item() == model[0](on_gpu(0)).median().item()


@pytest.mark.parametrize(("where", "factor"), [("forward", faults.NAN), ("backward", 1e5)])
def test_a_bad_step_is_found_and_skipped_without_a_wait(watch, client, kernel, where, factor):
    model = faults.Model(norm=nn.BatchNorm1d).cuda()
    run = watch(model, optimizer := faults.adam(model, fused=True), skip_bad_steps=True)
    (x, y), ids = (each.cuda() for each in faults.pairs(0)), torch.arange(faults.ROWS).cuda()
    fault, by = model.blocks[1].fault, faults.factors(factor).cuda()
    buffer = fault.going_forward if where == "forward" else fault.going_back
    for step in range(faults.STEP + 1):
        before = [each.clone() for each in model.state_dict().values()]
        # The first update makes the optimizer's state.
        with no_waiting() if step else nullcontext(), run.label(ids):
            if step == faults.STEP:
                buffer.copy_(by)
            optimizer.zero_grad()
            (model(x) - y).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(list(model.state_dict().values()), before, rtol=0, atol=0)
    assert faults.told(*faults.warnings_of(client, run))[1:] == (23, "blocks.1", ["5"])
