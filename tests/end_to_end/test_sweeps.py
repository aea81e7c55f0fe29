"""Many runs in one process, none of them closed by the program."""

import sys
import threading

import psutil
import pytest

import layerwatch
from layerwatch._run.alerts import Inbox
from layerwatch._transport.sender import Sender
from layerwatch_proto.messages import AlertNote
from tests.support.ports import free_port
from tests.support.servers import wait_for
from tests.support.training import finish, mlp, script, sgd, train

TRIAL = """
import sys, torch, layerwatch
kept = []
def trial(name, keeps_model=False):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    layerwatch.watch(model, optimizer, server=sys.argv[1], project=sys.argv[2], name=name)
    kept.extend([model] * keeps_model)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
"""


def states(client, project):
    return {run["name"]: run["state"] for run in client.runs(project=project)}


@pytest.mark.parametrize("keeps_models", [False, True])
@pytest.mark.parametrize("has_server", [True, False])
def test_trials_hold_no_thread_or_descriptor_each(server, client, keeps_models, has_server):
    def trial():
        model = mlp()
        runs.append(
            layerwatch.watch(model, optimizer := sgd(model), server=has_server and server.address)
        )
        train(model, optimizer, 2, runs[-1])
        models.extend([model] * keeps_models)

    def held():
        return psutil.Process().num_fds(), psutil.Process().num_threads()

    runs, models = [], []
    try:
        trial()
        assert runs[0].flush()
        descriptors, threads = held()
        for _ in range(70):
            trial()
        assert all(run.flush() for run in runs)
        # Two more connections may be open, each with ZeroMQ's threads.
        wait_for(lambda: held()[0] - descriptors <= 24)
        assert held()[1] - threads <= 4
        if has_server:
            assert client.run(runs[0].id)["state"] == ("running" if keeps_models else "finished")
            runs[0].log(score=1)
            assert runs[0].flush()
            assert len(client.records(runs[0].id, tensor="score")) == 1
    finally:
        for run in runs:
            run.close()
    wait_for(lambda: "layerwatch-sender" not in [each.name for each in threading.enumerate()])


def test_a_crash_fails_only_the_trial_that_was_under_way(server, client):
    source = "trial('gone'); trial('kept', True); trial('last', True); 1 / 0"
    finish(script(TRIAL + source, server.address, "crashing sweep"), 1)
    assert states(client, "crashing sweep") == {
        "gone": "finished",
        "kept": "finished",
        "last": "failed",
    }


def test_a_crash_fails_all_runs_that_train_side_by_side(server, client):
    source = "trial('a', True); trial('b', True); kept[0](torch.ones(2)); 1 / 0"
    finish(script(TRIAL + source, server.address, "side by side"), 1)
    assert states(client, "side by side") == {"a": "failed", "b": "failed"}


def test_a_pools_finished_trials_are_not_preempted(server, client):
    source = """
import multiprocessing
with multiprocessing.get_context("fork").Pool(2) as pool:
    pool.starmap(trial, [(str(number), True) for number in range(4)], chunksize=1)
"""
    finish(script(TRIAL + source, server.address, "pool"))
    assert states(client, "pool") == dict.fromkeys("0123", "finished")


def test_sigterm_in_the_middle_of_a_workers_exit_loses_nothing(server, client):
    source = """
import multiprocessing, os, signal
from layerwatch._run.capture import Capture
def interrupted(capture, seal=Capture.seal):
    os.kill(os.getpid(), signal.SIGTERM)
    return seal(capture)
Capture.seal = interrupted
pool = multiprocessing.get_context("fork").Pool(1)
pool.starmap(trial, [("a", True), ("b", True)])
pool.close()
pool.join()
"""
    finish(script(TRIAL + source, server.address, "exiting pool"))
    assert states(client, "exiting pool") == {"a": "finished", "b": "finished"}


def test_open_runs_share_one_wait_for_a_dead_server(monkeypatch, notices):
    """Each would otherwise wait for its own few seconds."""
    from layerwatch._run import lifecycle

    models, waits = [mlp() for _ in range(5)], []
    runs = [layerwatch.watch(model, server=f"tcp://127.0.0.1:{free_port()}") for model in models]
    wait_for_end = Sender.wait_for_end

    def noted(sender, flush, deadline):
        waits.append((deadline, sum(run._is_closed for run in runs)))
        return wait_for_end(sender, flush, flush.asked_at)

    monkeypatch.setattr(Sender, "wait_for_end", noted)
    lifecycle._end_at_exit()
    for run in runs:
        run.close()
    assert len(waits) >= 5
    assert set(waits) == {(waits[0][0], 5)}
    assert sum("`layerwatch sync` uploads them" in each for each in notices.warnings) == 5


def test_sys_exit_is_wrapped_only_while_a_run_is_open(watch):
    original = sys.exit
    with watch(mlp()), pytest.raises(SystemExit, match="4"):
        sys.exit(4)
    assert sys.exit is original


def test_an_alert_that_arrives_resolved_stops_nothing():
    sampled = []
    inbox = Inbox(None, [], "critical", lambda: sampled.append(True))
    inbox.receive(AlertNote(1, "run_lost", "critical", "resolved", 3, None, "It went silent."))
    assert (inbox.should_stop, sampled) == (False, [])
    inbox.receive(AlertNote(1, "run_lost", "critical", "firing", 9, None, "It went silent."))
    assert (inbox.should_stop, sampled) == (True, [True])
