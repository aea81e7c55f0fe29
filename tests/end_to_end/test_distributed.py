"""Real torchrun processes on gloo, against the same training in one process."""

import json
import os
import signal

import pytest

from tests.end_to_end import parallel_training
from tests.support.faults import told
from tests.support.launchers import torchrun
from tests.support.reference import assert_matches
from tests.support.servers import wait_for
from tests.support.training import finish, script, without_signals

FIELDS = ("numel", "zeros", "mean", "std", "min", "max", "abs_mean", "l2")


def launched(server, ranks):
    output, errors = torchrun(server, "--module", parallel_training.__name__, ranks=ranks)
    assert "layerwatch:" not in errors
    return json.loads(output[output.index("{") :])


@pytest.fixture(scope="module")
def runs(server):
    return launched(server, 2)


@pytest.fixture(scope="module")
def alone(server):
    return parallel_training.train(parallel_training.build(), server=server.address)


def by_key(records):
    return {(r["step"], r["layer"], r["kind"], r["tensor"]): r for r in records}


def assert_equals_one_process(client, run, alone, loss_shares):
    actual, expected = (by_key(without_signals(client.records(each))) for each in (run, alone))
    assert sorted(actual) == sorted(expected)
    for key, record in expected.items():
        # A rank's loss is the mean over its share of the batch, so its gradients are larger.
        factor = loss_shares if key[2] == "grad_output" else 1
        scaled = {name: record[name] and record[name] * factor for name in FIELDS[2:]}
        assert actual[key]["complete"], key
        assert_matches(actual[key], {name: record[name] for name in FIELDS} | scaled, 1e-3)
    assert client.run(run).items() >= {"state": "finished", "attempt": 0, "skipped": {}}.items()


@pytest.mark.parametrize(
    ("name", "loss_shares"),
    [
        ("ddp", 2),
        ("compiled ddp", 2),
        ("fsdp", 2),
        ("tensor parallel", 1),
        ("tensor parallel with DTensor outputs", 1),
    ],
)
def test_merged_records_equal_those_of_one_process(client, runs, alone, name, loss_shares):
    assert_equals_one_process(client, runs[name], alone, loss_shares)
    assert [stream["rank"] for stream in client.run(runs[name])["streams"]] == [0, 1]


@pytest.mark.full
def test_meshes_of_two_dimensions(server, client, alone):
    runs = launched(server, 4)
    assert_equals_one_process(client, runs["hybrid sharding"], alone, 4)
    assert client.records(runs["hybrid sharding"], rank=2, kind="update") == []
    assert_equals_one_process(client, runs["fsdp and tensor parallel"], alone, 2)


def test_watching_adds_no_collective(runs):
    unwatched, watched = runs["collectives"]
    assert unwatched
    assert watched == unwatched


def test_per_rank_reads_show_a_rank_that_differs(client, runs):
    weight = {"layer": "0", "kind": "param", "tensor": "weight", "max_step": 0}
    (first,), (second,) = (
        client.records(runs["a rank that differs"], rank=r, **weight) for r in (0, 1)
    )
    assert second["mean"] - first["mean"] == pytest.approx(1)


def test_a_replica_records_only_a_probe_of_its_weights(client, runs):
    def counts(case):
        kinds = ("param", "param_grad", "update")
        return [len(client.records(runs[case], rank=1, kind=kind)) for kind in kinds]

    assert counts("every replica") == [35 * 12] * 3
    assert counts("alike replicas") == [pytest.approx(12 + 34 * 1.2, abs=2), 0, 0]
    assert client.diff(runs["alike replicas"], runs["every replica"])["first_difference"] is None
    assert client.alerts(runs["alike replicas"]) == []


def test_a_replica_that_drifts_in_one_weight_is_caught(client, runs):
    (alert,) = client.alerts(runs["a drifting replica"])
    assert (alert["rule"], alert["layer"]) == ("rank_difference", "3.0")
    assert 30 <= alert["since"] <= 50


def test_a_nan_weight_is_named_though_a_replica_is_heard_first(client, runs):
    (alert,) = client.alerts(runs["a NaN weight"])
    assert (alert["since"], alert["layer"]) == (30, "3.0")
    assert "3.0.weight" in alert["message"]


def test_a_partial_tensor_is_skipped_with_a_reason(client, runs):
    assert client.records(runs["partial"]) == []
    assert list(client.run(runs["partial"])["skipped"]) == [
        "partial DTensor, whose values await a reduction"
    ]


def test_a_missing_shard_shows(client, runs):
    records = client.records(runs["one shard"], layer="0", kind="param", tensor="weight")
    assert {(record["numel"], record["complete"]) for record in records} == {(48, False)}


def test_a_preempted_and_requeued_job_is_one_run(server, client):
    source = """
        import sys, time, torch, layerwatch
        model, start = torch.nn.Linear(2, 2), int(sys.argv[2])
        run = layerwatch.watch(model, server=sys.argv[1], start_step=start)
        for _ in range(5):
            model(torch.ones(2))
            run.log(start=start)
        print(flush=True)
        time.sleep(0 if start else 60)
    """
    environment = os.environ | {"LAYERWATCH_RUN_ID": "requeued"}
    first = script(source, server.address, 0, env=environment)
    first.stdout.readline()
    first.terminate()
    finish(first, -signal.SIGTERM)
    wait_for(lambda: client.run("requeued")["state"] == "preempted")
    finish(script(source, server.address, 3, env=environment))
    assert [r["mean"] for r in client.records("requeued", kind="metric")] == [0] * 3 + [3] * 5
    assert [s["state"] for s in client.run("requeued")["streams"]] == ["preempted", "finished"]


@pytest.mark.parametrize(
    ("case", "rule", "is_skipped"),
    [
        ("a NaN on one rank", "non_finite", False),
        ("an explosion on one rank", "explosion", False),
        ("a skipped spike", "explosion", True),
        ("a skipped NaN, sharded", "non_finite", True),
    ],
)
def test_a_fault_on_one_rank_names_it_and_all_skip_alike(client, runs, case, rule, is_skipped):
    run, is_kept = runs[case]
    # The ranks have the same batches, which is an alert of its own.
    alerts = [each for each in client.alerts(run) if each["rule"] != "rank_difference"]
    (alert,) = [each for each in alerts if each["severity"] != "info"]
    assert (*told(alert), alert["rank"]) == (rule, 23, "blocks.1", ["0/5"], 1)
    assert is_kept == is_skipped == client.run(run)["skipped_steps"]


def test_skipping_on_one_rank_alone_does_not_hang_the_job(runs):
    assert runs["alone in skipping"]
