"""State, time, ranks and failures of the alert engine."""

import math
import random
import signal

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.detection.cases import Case
from layerwatch_proto.columns import from_columns
from layerwatch_proto.messages import End, LayerInfo, ParameterInfo
from layerwatch_proto.parts import Parts
from layerwatch_server._alerting.detector import Context, Detector, Settings
from layerwatch_server._alerting.detectors import DETECTORS
from layerwatch_server._alerting.layout import Layout
from layerwatch_server._alerting.monitor import Monitor
from layerwatch_server._alerting.peers import Peers
from layerwatch_server._alerting.policy import Policy
from layerwatch_server._store.folder import open_folder
from layerwatch_server._store.records import StoredParts
from layerwatch_server._store.rows import SeriesName
from tests.support.marks import full, full_rows
from tests.support.servers import Server, wait_for
from tests.support.wire import columns, falling_loss, part

LOSS = SeriesName("train", "", "metric", "loss")


def new_monitor(series, layers=(), errors=None, saved=None):
    layout = Layout(series, {layer.name: layer for layer in layers})
    monitor = Monitor(Context(layout, Peers()), {} if errors is None else errors, saved)
    monitor.use(Policy().for_run("default", "", "", []))
    return monitor


def stored(rows):
    return StoredParts(Parts(rows), rows[:0])


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """A run with many findings: its series, layers, rows and sketches, live alerts and backtest."""
    server = Server(tmp_path_factory.mktemp("recorded") / "data").start()
    run_id = Case("mlp/digits", "inputs rescaled", 0, 255, 213).train(server.address)
    alerts = server.client.alerts(run_id), server.client.backtest(run_id)
    server.stop()
    with open_folder(server.data) as stores:
        run, structure = stores.control.runs.find(run_id).number, stores.control.structure
        batches = list(stores.records.replay(run, stores.control.runs.streams(run)[0].number, 0))
        rows = np.concatenate([each.parts.rows for _, each, _ in batches], dtype=Parts().rows.dtype)
        sketches = [sketch for *_, each in batches for sketch in each]
        return structure.series(run), structure.layers(run, 0), rows, sketches, alerts


def replayed(recorded, edges, restarts):
    series, layers, rows, sketches, _ = recorded
    errors, changes = {}, []
    monitor = new_monitor(series, layers, errors)
    for seq, (first, last) in enumerate(zip([0, *edges], [*edges, math.inf], strict=True)):
        own = [sketch for sketch in sketches if first <= sketch.step < last]
        end = End("finished") if last == math.inf else None
        monitor.feed(seq, stored(rows[(rows["step"] >= first) & (rows["step"] < last)]), own, end)
        changes += monitor.take_changes()
        if restarts:
            monitor = new_monitor(series, layers, errors, monitor.save())
    assert errors == {}
    return sorted(map(msgspec.json.encode, changes)), len(monitor.save())


@pytest.mark.parametrize(
    ("count", "restarts"), [(5, True), (150, False), *full_rows((5, False), (150, True))]
)
def test_findings_depend_on_neither_batching_nor_restarts(recorded, count, restarts):
    edges = sorted(random.Random(count).sample(range(1, 313), count))
    expected, _ = replayed(recorded, [], False)
    assert len(expected) > 3
    assert replayed(recorded, edges, restarts)[0] == expected


def test_a_backtest_gives_the_live_alerts(recorded):
    (live,), (backtested,) = recorded[-1]
    assert backtested.items() <= live.items()


def test_state_does_not_grow_with_a_run(recorded):
    series, layers, rows, sketches, _ = recorded
    monitor, sizes = new_monitor(series, layers), []
    for lap in range(12):
        again = rows[rows["step"] < 300].copy()
        again["step"] += 300 * lap
        moved = [msgspec.structs.replace(s, step=s.step + 300 * lap) for s in sketches[:300]]
        monitor.feed(lap, stored(again), moved, None)
        sizes.append(len(monitor.save()))
    assert max(sizes[6:]) < 1.1 * max(sizes[:6])


def test_a_detector_that_fails_keeps_its_error_and_stops_no_other(monkeypatch):
    class Broken(Detector[Settings]):
        name, defaults = "broken", Settings()

        def on_step(self, step):
            raise ValueError("planted")

    monkeypatch.setitem(DETECTORS, "broken", Broken)
    monitor = new_monitor([LOSS], errors=(errors := {}))
    monitor.feed(1, stored(from_columns(columns(*falling_loss(range(120), 100))).rows), [], None)
    assert errors == {"broken": "ValueError: planted"}
    assert [change.rule for change in monitor.take_changes()] == ["loss_spike"]


KINDS = {"output": "0", "grad_output": "0", "param": "w", "param_grad": "w", "update": "w"}
FACTS = ("lr.0", "loss_scale", "skipped", "carried_grad.0")
LAYER_FACTS = ("dead_units", "detached", "no_grad.w", "unoptimized.w", "finite_inputs")
ANY_SERIES = [
    LOSS,
    SeriesName("train", "", "input", "x"),
    *(SeriesName("train", "", "metric", name) for name in ("val/loss", "grad_norm", "kl_loss")),
    *(SeriesName("train", "", "state", fact) for fact in FACTS),
    *(SeriesName("train", a, "state", fact) for a in "ab" for fact in LAYER_FACTS),
    *(SeriesName("train", a, kind, name) for a in ("", *"abc") for kind, name in KINDS.items()),
]
WEIGHT = ParameterInfo("w", "float32", [4, 4], True, True, group=0)
ANY_LAYERS = [
    LayerInfo("", "Model", 0, root=True, order=2),
    LayerInfo("a", "Linear", 1, order=0, parameters=[WEIGHT], role="tanh"),
    LayerInfo("b", "Linear", 2, order=1, parameters=[WEIGHT], role="rectifier"),
]


def check_arbitrary_records(seed):
    """Each series keeps a level for a while, since detectors wait for a fault to last."""
    draw = random.Random(seed)
    sizes = [0, 1, 1, 1, -1, 0.5, 1e-3, 1e3, 1e-30, 1e30, 1e-300, 1e300, -1e300]
    presence, change = draw.choice([0.3, 0.8, 1]), draw.choice([0.005, 0.03, 0.3])
    levels, parts = {}, []
    for step in range(0, 120 * (stride := draw.choice([1, 10])), stride):
        for series in range(len(ANY_SERIES)):
            if series not in levels or draw.random() < change:
                fields = {"numel": draw.choice([1, 64, 64]), "spread": abs(draw.choice(sizes))}
                fields[draw.choice(["nans", "infs", *["zeros"] * 100])] = draw.choice([0, 1])
                levels[series] = draw.random() < presence, draw.choice(sizes), fields
            is_present, level, fields = levels[series]
            parts += [part(step, level * draw.uniform(1, 1.1), series, **fields)] * is_present
    rows = from_columns(columns(*parts)).rows
    rows["weight_l2"] = draw.choice([0, 1, 1e3])
    monitor = new_monitor(ANY_SERIES, draw.choice([[], ANY_LAYERS, ANY_LAYERS]), errors := {})
    monitor.feed(1, stored(rows), [], End("finished"))
    assert errors == {}
    new_monitor(ANY_SERIES, saved=monitor.save())


@settings(max_examples=12)
@given(st.integers())
def test_no_records_break_a_detector(seed):
    check_arbitrary_records(seed)


@pytest.mark.timeout(900)
@pytest.mark.full
def test_no_records_break_a_detector_at_length():
    for seed in range(500):
        check_arbitrary_records(seed)


def test_late_and_resent_batches_raise_no_second_alert(raw, client):
    parts = falling_loss(range(200), spike_at=100)
    raw.store(*parts)
    assert raw.ask("batch", seq=1, parts=columns(*parts))["seq"] == 1
    raw.store(*falling_loss(range(200, 600)))
    raw.store(parts[100], part(100, 0.0, nans=0))
    raw.store(*falling_loss(range(600, 610)))
    assert [(a["step"], a["state"]) for a in client.alerts(raw.run)] == [(100, "resolved")]


@pytest.mark.parametrize("how", [signal.SIGKILL, *full(signal.SIGTERM)])
def test_a_baseline_and_an_incident_outlive_the_server(own_server, connect, how):
    raw = connect(own_server.start())
    for steps in (range(100), range(100, 104), range(104, 110), range(110, 200)):
        raw.open()
        raw.store(*falling_loss(steps, spike_at=102))
        if steps.stop in (100, 104):
            own_server.stop(how)
            own_server.start()
    (alert,) = own_server.client.alerts()
    assert (alert["rule"], alert["step"], alert["state"]) == ("loss_spike", 102, "resolved")


def states(client, run):
    return [(alert["rule"], alert["state"]) for alert in client.alerts(run)]


def test_a_run_that_goes_silent_and_comes_back(connect, client):
    client.tune("run_lost", project="silent", seconds=1)
    (raw := connect()).open(project="silent")
    raw.store(part(0))
    assert wait_for(lambda: states(client, raw.run)) == [("run_lost", "firing")]
    raw.store(part(1), end={"outcome": "finished"})
    assert states(client, raw.run) == [("run_lost", "resolved")]


def test_a_run_that_lives_and_takes_no_step(connect, client):
    client.tune("run_stalled", project="stuck", seconds=1)
    (raw := connect()).open(project="stuck")
    raw.store(part(0), part(1))
    assert wait_for(lambda: states(client, raw.run)) == [("run_stalled", "firing")]
    raw.store(part(2), end={"outcome": "finished"})
    assert states(client, raw.run) == [("run_stalled", "resolved")]


@pytest.mark.parametrize(
    ("weights", "inputs", "words"),
    [
        ([1, 1, 1], [1, 1.01, 1.02], None),
        ([1, 1, 1.01], [1, 1.01, 1.02], "weights of ranks 0 and 2 have differed"),
        ([1.01, 1, 1], [1, 1.01, 1.02], "weights of rank 0 have differed from those of the others"),
        ([1, 1, 1], [1, 255, 1.02], "on rank 1 has been 250 times larger"),
        ([1, 1, 1], [1, 1, 1], "All ranks have had the same batches"),
    ],
)
def test_a_rank_that_differs(connect, client, weights, inputs, words):
    ranks = [connect() for _ in range(3)]
    for rank, raw in enumerate(ranks):
        series = [("train", "fc", "param", "weight"), ("train", "", "input", "x", rank, 3)]
        raw.open(series, run=ranks[0].run, rank=rank, world_size=3)
    for step in range(0, 100, 10):
        for raw, weight, size in zip(ranks, weights, inputs, strict=True):
            raw.store(part(step, weight * (1 + step / 1e4)), part(step, size * (1 + step / 1e4), 1))
    alerts = client.alerts(ranks[0].run)
    assert [words in alert["message"] for alert in alerts] == [True] * bool(words)


def test_a_weight_that_a_replica_seldom_measures_may_have_drifted_earlier(connect, client):
    ranks = [connect() for _ in range(2)]
    for rank, raw in enumerate(ranks):
        series = [("train", layer, "param", "weight") for layer in ("a", "b")]
        raw.open(series, run=ranks[0].run, rank=rank, world_size=2)
    for step in range(0, 200, 10):
        ranks[0].store(part(step, 1.0), part(step, 1.0, 1))
        seldom = [part(step, 1.0 + (step > 60), 1)] if step % 100 == 40 else []
        ranks[1].store(part(step, 1.0), *seldom)
    (alert,) = client.alerts(ranks[0].run)
    assert alert["message"].count("since step 140, in `b.weight`, of 2 compared then.") == 1
    assert "last seen to agree at step 40." in alert["message"]
