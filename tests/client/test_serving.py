import math
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.reference import assert_matches, reference
from tests.support.servers import wait_for
from tests.support.training import Residual, batch, finish, mlp, script, sites_of


def serve(model, run, requests):
    def call(request):
        label, x = request
        with torch.inference_mode(), run.label(label):
            return model(x)

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(call, requests.items()))


def test_calls_from_many_threads_merge_into_a_window(watch, read):
    model = Residual().eval()
    run = watch(model, mode="serve", window=3600)
    requests = {number: batch(number, (1 + number % 3, 8)) for number in range(300)}
    outputs = serve(model, run, requests)
    assert sites_of(read(run)) == {("", "input"), ("", "output")}
    assert_matches(*read(run, kind="input", phase="eval"), reference(*requests.values()))
    assert_matches(*read(run, kind="output"), reference(*outputs))
    assert read(run, kind="input")[0]["histogram"]
    assert not any(module._forward_hooks for module in model.blocks.modules())


def test_a_window_keeps_its_odd_calls_whole(watch, client):
    model = mlp().eval()
    requests = {f"usual {number}": batch(number) for number in range(400)}
    requests["usual 77"] *= 255
    requests["usual 200"][0, 0] = math.nan
    requests["usual 333"] += 6
    with watch(model, mode="serve", window=3600) as run:
        serve(model, run, requests)
    calls = {call["label"]: call for call in client.calls(run.id) if call["reason"] != "unfamiliar"}
    reasons = sorted(call["reason"] for call in calls.values())
    assert reasons == [*["extreme"] * 4, "non-finite", "odd", "odd"]
    assert (calls["usual 200"]["reason"], calls["usual 200"]["score"]) == ("non-finite", None)
    extreme = sorted((c for c in calls.values() if c["score"]), key=lambda call: -call["score"])
    assert [call["label"] for call in extreme[:2]] == ["usual 77", "usual 333"]
    for label, call in calls.items():
        assert_matches(call["tensors"][0], reference(requests[label]))
        assert_matches(call["tensors"][1], reference(model(requests[label])))
    alerts = {(a["rule"], a["layer"], a["step"], a["label"]) for a in client.alerts(run.id)}
    odd = {("odd_input", "", 0, label) for label in ("usual 77", "usual 333")}
    assert alerts == {("non_finite", "", 0, "usual 200"), *odd}


def test_windows_follow_the_clock_and_close_by_themselves(watch, read, client):
    model = mlp()
    run = watch(model, mode="serve", window=0.2, start_step=50)
    for label in ("first", "second"):
        serve(model, run, {label: batch()})
        time.sleep(0.25)
    calls = wait_for(lambda: len(found := client.calls(run.id)) == 2 and found)
    assert [(call["label"], call["number"]) for call in calls] == [("first", 0), ("second", 1)]
    assert 50 <= calls[0]["step"] < calls[1]["step"]
    assert [record["step"] for record in read(run, kind="input")] == [
        call["step"] for call in calls
    ]


def test_a_flood_of_bad_calls_keeps_a_bounded_number(watch, read, client):
    model = mlp()
    run = watch(model, mode="serve", window=3600)
    for _ in range(3):
        serve(model, run, {number: batch() * math.nan for number in range(30)})
        assert run.flush()
    assert len(client.calls(run.id)) == 16
    assert read(run, kind="input")[0]["nans"] == 90 * 48


def test_a_call_that_raises_keeps_its_input(watch, client):
    model = mlp()
    with watch(model, mode="serve") as run, pytest.raises(RuntimeError):
        serve(model, run, {"wrong shape": torch.ones(3)})
    (call,) = client.calls(run.id)
    assert (call["label"], [tensor["numel"] for tensor in call["tensors"]]) == ("wrong shape", [3])


@pytest.mark.full
@pytest.mark.timeout(900)
def test_memory_stays_flat_over_a_million_calls(server, client):
    source = """
        import sys, psutil, torch, layerwatch
        model, x = torch.nn.Identity(), torch.randn(16)
        run = layerwatch.watch(model, mode="serve", server=sys.argv[1])
        with run, torch.inference_mode():
            for call in range(1_000_000):
                with run.label(call):
                    model(x)
                # A loop with no tensor work may keep the GIL from the sender. A backlog is no leak.
                if call % 1000 == 0:
                    run._catch_up()
                if call in (200_000, 999_999):
                    print(psutil.Process().memory_info().data)
        print(run.id)
    """
    early, late, run_id = finish(script(source, server.address), seconds=800)[0].split()
    print(f"grew by {(int(late) - int(early)) / 2**20:.2f} MiB")
    assert int(late) - int(early) < 24 << 20
    assert sum(r["numel"] for r in client.records(run_id, kind="input")) == 16_000_000


@pytest.mark.full
def test_a_sender_that_gets_no_turn_costs_bounded_memory_and_counted_drops(server, client):
    source = """
        import sys, psutil, torch, layerwatch
        model, x = torch.nn.Identity(), torch.randn(16)
        run = layerwatch.watch(model, mode="serve", server=sys.argv[1])
        # Holding the lock keeps the sender out.
        with run, torch.inference_mode(), run._capture.buffers.lock:
            for call in range(300_000):
                with run.label(call):
                    model(x)
                if call in (0, 150_000, 299_999):
                    print(psutil.Process().memory_info().data)
        print(run.id)
    """
    *sizes, run_id = finish(script(source, server.address), seconds=200)[0].split()
    first, full, late = map(int, sizes)
    print(f"grew by {(full - first) / 2**20:.0f} MiB, and then by {(late - full) / 2**20:.0f}")
    assert full - first < 200 << 20
    assert late - full < 32 << 20
    stored = sum(record["numel"] for record in client.records(run_id)) // 16
    assert stored + client.run(run_id)["dropped"]["sender too slow"] == 2 * 300_000
