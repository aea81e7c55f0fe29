"""What a run says that it cost. A sleep sets a floor, which no machine's speed can undercut."""

import time

import pytest
import torch

import layerwatch
from layerwatch._recording.download_timing import DownloadTiming
from tests.support.training import mlp, sgd, three_steps
from tests.support.wire import part

NAP = 0.05


def nap(*tensors):
    time.sleep(NAP)
    return 1.0


@pytest.mark.parametrize("kind", ["input", "output", "grad_output", "param", "backward"])
@pytest.mark.parametrize("has_optimizer", [True, False])
def test_time_in_each_kind_of_hook_counts_once(watch, client, kind, has_optimizer):
    model = mlp()
    optimizer = sgd(model)
    slow = layerwatch.Statistic(nap, kinds=kind, layers="2")
    with watch(model, optimizer if has_optimizer else None, every=1, statistics=slow) as run:
        three_steps(model, optimizer)
    cost = client.run(run.id)["cost"]
    assert 3 * NAP <= cost["hook_seconds"] <= cost["seconds"]
    assert cost["hook_share"] == cost["hook_seconds"] / cost["seconds"]
    assert min(cost["sender_seconds"], cost["setup_seconds"]) > 0 == cost["device_bytes"]


def test_the_programs_own_time_is_not_counted(watch, client):
    def slow_loss():
        loss = model(torch.ones(1, 8)).sum()
        loss.backward()
        time.sleep(4 * NAP)
        return loss

    with watch(model := mlp(), optimizer := sgd(model)) as run:
        optimizer.step(slow_loss)
    cost = client.run(run.id)["cost"]
    assert cost["seconds"] - cost["hook_seconds"] >= 4 * NAP


def test_an_idle_run_does_not_look_cheaper(watch, client):
    run = watch(model := mlp(), optimizer := sgd(model))
    three_steps(model, optimizer)
    assert run.flush()
    active = client.run(run.id)["cost"]
    time.sleep(NAP)
    run.close()
    assert client.run(run.id)["cost"]["hook_share"] == active["hook_share"]


def test_processes_add_up_and_each_keeps_its_latest_totals(connect, client):
    (first := connect()).open()
    assert client.run(first.run)["cost"] is None
    first.store(part(0), cost={"seconds": 0, "hook_seconds": 0})
    assert client.run(first.run)["cost"]["hook_share"] is None
    first.store(part(1), cost={"seconds": 10, "hook_seconds": 1, "device_bytes": 7e20})
    first.store(part(2))
    (second := connect()).open(run=first.run, start_step=3)
    second.store(part(3), cost={"seconds": 30, "hook_seconds": 1, "sender_seconds": 4})
    found = client.run(first.run)
    assert found["cost"].items() >= {"hook_share": 0.05, "sender_share": 0.1}.items()
    assert [each["cost"]["device_bytes"] for each in found["streams"]] == [7e20, 0]
    for seconds in (-1, float("nan"), float("inf")):
        refusal = second.ask("batch", seq=2, cost={"seconds": 1, "hook_seconds": seconds})
        assert "hook_seconds" in refusal["detail"]


def copies(pauses_by_step):
    timing = DownloadTiming()
    return [[timing.is_due(step) for _ in range(n)] for step, n in enumerate(pauses_by_step)]


def test_a_steady_loop_copies_from_the_device_once_a_step_and_keeps_nothing_back():
    assert copies([3] * 40)[20:] == [[False, False, True]] * 20


def test_a_loop_that_logs_now_and_then_keeps_nothing_back():
    assert all(step[-1] for step in copies([2, 1, 1, 1, 1, 1, 1, 1, 1, 1] * 9))


def test_results_wait_one_step_at_most_for_a_log_that_does_not_come():
    assert copies([2] * 40 + [1, 1])[40:] == [[False], [True]]
