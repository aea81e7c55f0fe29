"""DeepSpeed, FSDP1, ZeRO and pipelines in real processes on gloo, against one plain process."""

import json
from functools import cache

import pytest

from tests.end_to_end import sharded_training
from tests.end_to_end.sharded_training import ALONE, FAULTS, STEPS, WAYS
from tests.support.faults import STEP
from tests.support.launchers import torchrun
from tests.support.training import without_signals

FIELDS = ("mean", "std", "min", "max", "abs_mean", "l2")
# DeepSpeed's pipeline numbers the layers.
NUMBERED = ["stem", *(f"blocks.{n}" for n in range(4)), "neck", "head"]


@pytest.fixture(scope="module")
def runs(server, tmp_path_factory):
    path = tmp_path_factory.mktemp("sharded") / "runs.json"
    _, errors = torchrun(server, "--module", sharded_training.__name__, path)
    assert "layerwatch:" not in errors
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def alone(server):
    return cache(lambda name: sharded_training.train(ALONE[name](), server=server.address))


def named(layer):
    first, dot, rest = layer.partition(".")
    return NUMBERED[int(first)] + dot + rest if first.isdecimal() else layer


def by_key(client, run):
    records = without_signals(client.records(run))
    return {(r["step"], named(r["layer"]), r["kind"], r["tensor"]): r for r in records}


@pytest.mark.parametrize("way", WAYS)
def test_merged_records_equal_those_of_one_process(client, runs, alone, way):
    actual, expected = by_key(client, runs[way]), by_key(client, alone(WAYS[way][1]))
    if way == "DeepSpeed's pipeline":
        expected = {(*k[:3], k[3].replace("x", "forward_input")): r for k, r in expected.items()}
    assert sorted(actual) == sorted(expected)
    tolerance = 0.1 if "bfloat16" in way else 0.02 if "float16" in way else 1e-3
    for key, record in expected.items():
        # A rank's loss is the mean over its share of the batch, so its gradients are larger.
        factor = 2 if key[2] == "grad_output" and way != "DeepSpeed's pipeline" else 1
        assert (actual[key]["complete"], actual[key]["numel"]) == (True, record["numel"]), key
        slack = tolerance * factor * max(-record["min"], record["max"], record["l2"]) + 2e-7
        for field in (each for each in FIELDS if record[each] is not None):
            assert actual[key][field] == pytest.approx(record[field] * factor, abs=slack), key
    assert client.run(runs[way]).items() >= {"state": "finished", "skipped": {}}.items()


@pytest.mark.parametrize("way", [each for each in WAYS if "16" not in each])
def test_the_model_is_described_as_one_process_has_it(client, runs, alone, way):
    def described(run):
        layers = [each for each in client.layers(run) if each["name"] != "tied_modules"]
        ran = sorted((each["order"], each["name"]) for each in layers if each["order"] is not None)
        own = [(named(each["name"]), each["parameters"]) for each in layers if each["parameters"]]
        return own, [named(name) for _, name in ran]

    assert described(runs[way]) == described(alone(WAYS[way][1]))


@pytest.mark.parametrize("way", ["ZeRO 1", "ZeRO 3", "ZeRO 2 in float16"])
def test_an_engines_signals_are_those_of_one_process(client, runs, alone, way):
    for name in ("lr", "loss", "grad_norm"):
        actual, expected = (
            [r["mean"] for r in client.records(run, kind="signal", tensor=name)]
            for run in (runs[way], alone("tied"))
        )
        assert len(actual) == STEPS
        assert actual == pytest.approx(expected, rel=0.01), name


@pytest.mark.parametrize("optimizer", ["Adam", "SGD"])
def test_half_precision_without_zero_has_the_masters_recorded(client, runs, alone, optimizer):
    actual, expected = (
        {key: record["l2"] for key, record in by_key(client, run).items() if key[0] == 0}
        for run in (runs[f"half precision, {optimizer}"], alone("unclipped"))
    )
    assert actual.keys() == expected.keys()
    for key in (each for each in expected if each[2] in ("param", "param_grad")):
        assert actual[key] == pytest.approx(expected[key], rel=0.02), key
    assert actual[0, "head", "update", "weight"] > 0


@pytest.mark.parametrize("stage", [2, 3])
def test_steps_that_an_engine_skips_are_marked_and_raise_no_alert(client, runs, stage):
    run, skipped = runs[f"overflowing {stage}"]
    assert 1 < len(skipped) < 9
    head = {"layer": "head", "tensor": "weight"}
    assert [r["step"] for r in client.records(run, kind="param", **head)] == list(range(10))
    updated = [r["step"] for r in client.records(run, kind="update", **head)]
    assert updated == [step for step in range(10) if step not in skipped]
    assert client.run(run)["skipped_steps"] == len(skipped)
    assert [each for each in client.alerts(run) if each["severity"] != "info"] == []


@pytest.mark.parametrize("way", ["ZeRO 2", "ZeRO 3", "FSDP1, flat"])
def test_watching_adds_no_collective_and_changes_no_bit(runs, way):
    unwatched, watched = runs[f"unchanged {way}"]
    assert unwatched[0]
    assert watched == unwatched


def test_skipping_is_refused_under_deepspeed(runs):
    assert "skips a non-finite update by itself" in runs["refusal"]


@pytest.mark.parametrize("case", FAULTS, ids=str)
def test_the_flight_recorder_names_the_block(client, runs, case):
    way, _, factor, block = case
    (alert,) = [each for each in client.alerts(runs[str(case)]) if each["severity"] != "info"]
    rule, rank = (
        "non_finite" if factor == "nan" else "explosion",
        int(way != "pipeline" or block > 1),
    )
    told = (alert["rule"], alert["step"], alert["layer"], alert["rank"])
    assert told == (rule, STEP, f"blocks.{block}", rank), alert["message"]
