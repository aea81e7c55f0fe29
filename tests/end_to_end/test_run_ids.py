"""Trials, jobs, tasks and workers that share an id. None hides another."""

import math
import os
import secrets
import time

import pytest
import torch

import layerwatch
from tests.support.servers import command, wait_for
from tests.support.training import batch, finish, mlp, script, sgd, steps_of, train
from tests.support.wire import part


@pytest.fixture
def job(monkeypatch):
    monkeypatch.setenv("LAYERWATCH_RUN_ID", job_id := f"job-{secrets.token_hex(4)}")
    return job_id


@pytest.fixture
def trial(watch):
    """Trains for some steps, logs `value` at each, and gives the run's id."""

    def run_trial(steps, value=0.0, **options):
        model = mlp()
        optimizer = sgd(model)
        with watch(model, optimizer, **options) as run:
            for _ in range(steps):
                train(model, optimizer, 1)
                run.log(value=value)
        return run.id

    return run_trial


def values(client, run_id, **filters):
    return [record["mean"] for record in client.records(run_id, tensor="value", **filters)]


def test_a_sweeps_trials_are_runs_which_a_requeue_finds_again(job, trial, client, notices):
    sweep = [{"config": {"lr": 1, "b": 0}}, {"config": {"lr": 2, "b": 0}}, {"name": "third"}]
    ids = [trial(4, n, **options) for n, options in enumerate(sweep)]
    assert (ids[0], len(set(ids))) == (job, 3)
    assert [values(client, each) for each in ids] == [[0] * 4, [1] * 4, [2] * 4]
    assert client.run(ids[1]).items() >= {"asked_id": job, "id_reason": "trial"}.items()
    # In another order, from the start or from a checkpoint.
    assert trial(1, 7, name="third") == ids[2]
    assert trial(2, 8, config={"b": 0, "lr": 2}, start_step=3) == ids[1]
    assert trial(1, 9, config={"lr": 1, "b": 0, "resume": "last.pt"}, start_step=4) == ids[0]
    assert [values(client, each) for each in ids] == [[0, 0, 0, 0, 9], [1, 1, 1, 8, 8], [7]]
    # An explicit id resumes that very run, whatever the config.
    assert trial(1, 5, id=job, **sweep[1]) == job
    assert trial(1, 6, id=ids[2], start_step=1) == ids[2]
    assert not notices.warnings


def test_an_offline_sweep_knows_its_ids(job, trial, server, client):
    ids = [trial(2, lr, config={"lr": lr}, server="offline") for lr in (1, 2, 3)]
    command("layerwatch", "sync", "--server", server.address)
    assert [values(client, each) for each in ids] == [[1, 1], [2, 2], [3, 3]]


def test_a_trial_that_goes_back_stays_one_run(job, trial, watch, client):
    trial(3, config={"lr": 1})
    model = mlp()
    with watch(model, optimizer := sgd(model), config={"lr": 2}) as run:
        train(model, optimizer, 3)
        run.set_step(1)
        train(model, optimizer, 1)
    assert [each["attempt"] for each in client.runs(id_prefix=job)] == [1, 0]


def test_a_resume_by_set_step_keeps_the_steps_before(job, trial, watch, client):
    trial(6, 1)
    model = mlp()
    with watch(model, optimizer := sgd(model)) as run:
        run.set_step(4)
        train(model, optimizer, 1)
        run.log(value=2)
    assert values(client, job) == [1, 1, 1, 1, 2]


@pytest.mark.parametrize("prelude", ["a metric", "a validation", "a first pass"])
@pytest.mark.parametrize("goes_on", [True, False])
def test_what_comes_before_the_first_step_hides_nothing(
    job, trial, watch, client, prelude, goes_on
):
    trial(6, 1)
    with watch(model := mlp(), optimizer := sgd(model)) as run:
        if prelude == "a metric":
            run.log(parameters=212)
        else:
            with torch.set_grad_enabled(prelude == "a first pass"):
                model.train(prelude == "a first pass")(batch())
        if goes_on:
            run.set_step(4)
            train(model.train(), optimizer, 1)
            run.log(value=2)
    assert values(client, job) == ([1, 1, 1, 1, 2] if goes_on else [1] * 6)
    hides = [(each["first_step"], each["last_step"]) for each in client.attempts(job)[1]["hides"]]
    assert hides == [(4, 5)] * goes_on


def test_trials_from_one_checkpoint_are_runs(job, trial, client):
    ids = [trial(2, lr, config={"lr": lr}, start_step=50) for lr in (1, 2, 3)]
    assert [values(client, each) for each in ids] == [[1, 1], [2, 2], [3, 3]]


def test_of_two_equal_jobs_each_resumes_its_own_run(connect):
    first, second, resumed = connect(), connect(), connect()
    first.open(**hello_now())
    first.store(part(0))
    asked, own = first.run, second.open(**hello_now(run=first.run))["run"]
    second.store(part(29)), second.finish()
    first.store(part(99)), first.finish()
    assert resumed.open(**hello_now(run=asked, start_step=30))["run"] == own


def test_two_live_jobs_keep_their_records_and_alerts(job, watch, client, notices):
    models = mlp(), mlp()
    first = watch(models[0], optimizer := sgd(models[0]), every=1)
    train(models[0], optimizer, 3)
    assert first.flush()
    second = watch(models[1], other := sgd(models[1]), every=1)
    train(models[1], other, 2)
    assert second.flush()
    train(models[0], optimizer, 1, inputs=lambda step: batch() * math.nan)
    assert first.flush()
    assert first.id == job != second.id
    assert [steps_of(client.records(run.id)) for run in (first, second)] == [[0, 1, 2, 3], [0, 1]]
    assert [alert["state"] for alert in client.alerts(job)] == ["firing"]
    assert (first.should_stop, second.should_stop) == (True, False)
    (warning,) = notices.warnings
    assert f"another job is running under the id {job!r}, so this run's is {second.id!r}" in warning


def hello_now(**fields):
    return {"started": time.time(), "sent": time.time(), "trial": "the-same"} | fields


def test_a_resume_waits_to_hear_whether_the_last_job_lives(connect):
    first, second = connect(), connect()
    first.open(**hello_now())
    first.store(part(0))
    resume = hello_now(run=first.run, name="x", start_step=1)
    assert second.ask("hello", **resume)["code"] == "too_fast"

    # A sign of life counts only if it is later than the start by more than a hello takes to arrive.
    def greet_again():
        first.store(part(1))
        answer = second.ask("hello", **resume | {"sent": time.time()})
        return answer.get("code") != "too_fast" and answer

    welcome = wait_for(greet_again)
    assert (welcome["id_reason"], welcome["attempt"]) == ("running", 0)


def test_a_job_is_not_replaced_before_it_has_greeted_a_restarted_server(own_server, connect):
    own_server.constants["_ingest.newcomer._RECONNECT_SECONDS"] = 3600
    first, hello = connect(own_server.start()), hello_now()
    first.open(**hello)
    own_server.stop()
    second, rival = connect(own_server.start()), hello_now(run=first.run, name="x")
    assert second.ask("hello", **rival)["code"] == "too_fast"
    first.open(**hello)
    assert second.ask("hello", **rival)["id_reason"] == "running"


def test_a_killed_job_is_resumed_at_once(connect):
    first, second = connect(), connect()
    first.open(**hello_now())
    first.store(part(0))
    first.socket.close()
    resume = hello_now(run=first.run, name="x", start_step=1)
    assert wait_for(lambda: second.ask("hello", **resume).get("attempt"), seconds=10) == 1


@pytest.mark.parametrize(("is_alive", "state"), [(True, "firing"), (False, "resolved")])
def test_a_job_that_was_only_cut_off_keeps_live_alerts(connect, client, is_alive, state):
    first, second, again = connect(), connect(), connect()
    first.open(**(hello := hello_now()))
    first.store(part(0, time=(before := time.time())))
    first.socket.close()
    resume = hello_now(run=first.run, name="x", start_step=1)
    wait_for(lambda: second.ask("hello", **resume).get("attempt"), seconds=10)
    again.stream, again.seq = first.stream, first.seq
    again.open(run=first.run, **hello)
    again.store(part(1, nans=1, time=time.time() if is_alive else before))
    assert [(each["attempt"], each["state"]) for each in client.alerts(first.run)] == [(0, state)]


def test_jobs_that_ran_side_by_side_offline_are_two_runs(job, server, client):
    models = mlp(), mlp()
    runs = [layerwatch.watch(model, server="offline") for model in models]
    for value, (model, run) in enumerate(zip(models, runs, strict=True)):
        model(batch())
        run.log(value=value)
    for run in runs:
        run.close()
    assert "under the id" in command("layerwatch", "sync", "--server", server.address).stdout
    assert [values(client, run["id"]) for run in client.runs(id_prefix=job)] == [[1], [0]]


def test_an_id_that_another_project_has(job, trial, watch, client, notices, spool):
    trial(2, 1, project="theirs")
    other = trial(3, 2, project="mine")
    assert (client.run(other)["project"], values(client, other)) == ("mine", [2, 2, 2])
    assert f"has the id {job!r}, so this run's is {other!r}" in notices.warnings[0]
    assert trial(1, 3, project="mine", id=job, start_step=3, config={"new": 1}) == other
    # Nor does a service replace a training.
    assert watch(mlp(), mode="serve", project="theirs", id=job).id not in (job, other)
    assert values(client, job) == [1, 1]


def test_slurm_tasks_are_ranks(job, trial, client, monkeypatch):
    for task in (2, 0, 1):
        monkeypatch.setenv("SLURM_PROCID", str(task))
        assert trial(2, task, config={"lr": 1, "rank": task}, every=1) == job
    assert client.run(job).items() >= {"attempt": 0, "world_size": 3}.items()
    assert [values(client, job, rank=task) for task in range(3)] == [[0, 0], [1, 1], [2, 2]]
    merged = {
        r["kind"]: r for r in client.records(job, layer="0", max_step=0) if r["tensor"] != "bias"
    }
    assert (merged["output"]["numel"], merged["param"]["numel"]) == (3 * 6 * 16, 8 * 16)
    assert all(record["complete"] for record in merged.values())
    # A requeue is the next attempt, and a task with a config of its own is another run.
    assert trial(1, config={"lr": 1, "rank": 1}) == job != trial(1, config={"lr": 2, "rank": 1})
    assert client.run(job)["attempt"] == 1


def test_ranks_whose_configs_differ_are_one_run(job, trial, client, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        assert trial(1, config={"seed": 40 + rank}) == job
    assert client.run(job).items() >= {"attempt": 0, "config": {"seed": 40}}.items()


def calls_of(client, run_id):
    return sum(record["numel"] for record in client.records(run_id, kind="input")) // 8


def test_a_services_workers_are_ranks(job, server, client):
    source = """
        import os, sys, torch, layerwatch
        model = torch.nn.Linear(8, 2)
        for _ in range(3):
            if not os.fork():
                with layerwatch.watch(model, mode="serve", server=sys.argv[1]), torch.no_grad():
                    for _ in range(100):
                        model(torch.randn(1, 8))
                os._exit(0)
        assert [os.wait()[1] for _ in range(3)] == [0, 0, 0]
    """
    finish(script(source, server.address, env=os.environ))
    (run,) = client.runs(id_prefix=job)
    assert (run["attempt"], run["state"], calls_of(client, job)) == (0, "finished", 300)
    assert len(client.run(job)["streams"]) == 3


def test_a_service_that_starts_again_goes_on_after_its_last_window(job, watch, client):
    for version in (1, 2):
        model = mlp()
        with watch(model, mode="serve", id=job, config={"v": version}) as run, torch.no_grad():
            with run.label(f"odd-{version}"):
                model(batch(shape=(1, 8)) * math.nan)
            model(batch(shape=(1, 8)))
    assert calls_of(client, job) == 4
    first, second = client.attempts(job)
    assert (second["first_step"] > first["last_step"], second["hides"]) == (True, [])
    odd = client.calls(job, reason="non-finite")
    assert [call["step"] for call in odd] == [first["first_step"], second["first_step"]]


def test_a_late_worker_joins_at_the_present_window(connect, client):
    now, series = time.time(), [("eval", "", "input", "0")]
    first, late = connect(), connect()
    first.open(series, mode="serve", started=now - 50, sent=now)
    late.open(series, run=first.run, mode="serve", started=now, sent=now)
    first.store(part(0), part(5))
    late.store(part(0), end={"outcome": "failed"})
    assert [alert["rank"] for alert in client.alerts(first.run)] == [1]
    assert [(r["step"], r["numel"]) for r in client.records(first.run)] == [(0, 1), (5, 2)]
    assert client.run(first.run).items() >= {"state": "running", "world_size": 2}.items()


def test_no_secret_reaches_the_spool(spool):
    config = {"hf_token": "hunter2x", "data": {"url": "s3://me:hunter2x@bucket"}, "lr": 0.125}
    with (
        pytest.raises(OSError, match="hunter2x"),
        layerwatch.watch(mlp(), server="offline", config=config),
    ):
        raise OSError("cannot reach postgres://me:hunter2x@db")
    spooled = b"".join(path.read_bytes() for path in spool.iterdir())
    assert (b"hunter2x" in spooled, b"0.125" in spooled, b"me:***@db" in spooled) == (
        False,
        True,
        True,
    )
