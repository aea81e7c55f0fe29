import math
import socket
import sys
import threading
import time
import tracemalloc

import numpy as np
import pytest
import torch
import zmq
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import layerwatch
from layerwatch._local import history
from layerwatch_proto.parts import PART, Parts
from tests.support.ports import free_port
from tests.support.servers import wait_for
from tests.support.training import batch, finish, mlp, script, sgd, train

KEY = ("step", "phase", "layer", "kind", "tensor")


def by_key(records):
    return {tuple(record[name] for name in KEY): record for record in records}


def trained(start, steps=12, **options):
    model = mlp()
    optimizer = sgd(model)
    run = start(model, optimizer, **options)
    train(model, optimizer, steps, run)
    with torch.no_grad():
        model.eval()(batch())
    return run


def test_listeners_and_frames_have_the_records_that_the_server_has(watch, client):
    heard, threads = [], set()

    def listener(records):
        assert len({record["step"] for record in records}) == 1
        heard.extend(records)
        threads.add(threading.current_thread())

    run = trained(watch, listeners=listener)
    assert run.flush(30)
    stored, framed = by_key(client.records(run.id)), by_key(run.dataframe().to_dict("records"))
    assert len(heard) == len(stored) == len(framed) > 50
    for key, record in by_key(heard).items():
        assert record.pop("rank") == 0
        assert record == {name: stored[key][name] for name in record}
        numbers = {name: None if value != value else value for name, value in framed[key].items()}
        assert numbers == {name: record[name] for name in numbers}
    assert threading.current_thread() not in threads


def test_a_step_that_spans_batches_comes_whole(offline):
    model, heard = mlp(), []
    optimizer = sgd(model)
    run = offline(model, optimizer, listeners=heard.extend)
    for _ in range(3):
        model(batch()).sum().backward()
        run.dataframe()
    optimizer.step()
    train(model, optimizer, 1)
    wait_for(lambda: heard)
    assert [r["numel"] for r in heard if r["kind"] == "input"] == [3 * 48]
    assert run.summary(kind="input").steps.tolist() == [2]


def test_a_slow_or_failing_listener_holds_nothing_up(watch, client, notices):
    release, heard = threading.Event(), []
    listeners = [lambda _: release.wait(), sys.exit, heard.extend]
    run = trained(watch, listeners=listeners)
    assert run.flush(2)
    assert client.records(run.id)
    assert not heard
    release.set()
    run.close()
    assert len(heard) == len(client.records(run.id))
    assert len(notices.warnings) == 1
    assert "`exit` failed" in notices.warnings[0]


def test_what_listeners_cannot_keep_up_with_is_counted(offline, notices):
    model, release, heard = nn.Identity(), threading.Event(), []
    run = offline(model, every=1, queue_bytes=1, listeners=[lambda _: release.wait(), heard.extend])
    for _ in range(9):
        model(batch())
        run.flush(0.05)
    release.set()
    run.close()
    assert len(heard) < 18
    assert notices.warnings[-1].endswith(f"missed {18 - len(heard)} records")


def test_frames_do_not_wait_for_a_dead_server(notices):
    run = trained(layerwatch.watch, server=f"tcp://127.0.0.1:{free_port()}")
    assert len(run.dataframe(kind="metric")) == 12
    assert not notices.warnings
    run.close(0)


def test_without_a_server_no_socket_is_opened(offline, monkeypatch, tmp_path):
    monkeypatch.setattr(socket.socket, "__init__", None)
    monkeypatch.setattr(socket, "socketpair", None)
    monkeypatch.setattr(zmq, "Context", None)
    run = trained(offline, tensorboard=tmp_path, checks=layerwatch.checks.finite())
    run.close()
    assert len(run.dataframe(kind="metric")) == 12
    wait_for(lambda: not [t for t in threading.enumerate() if t.name == "layerwatch-reader"])


def test_the_frame_is_a_bounded_uniform_sample_and_the_summary_is_of_all_steps(offline):
    model = nn.Identity()
    run = offline(model, every=1, kept_steps=400)
    assert run.dataframe().empty
    assert run.summary().empty
    for step in range(4000):
        model(torch.tensor([step, math.nan if step == 7 else step + 2.0]))
        if step % 13 == 0:
            run.flush()
    frame = run.dataframe(kind="input")
    assert frame.step.is_monotonic_increasing
    assert len(frame) == frame.step.nunique() == 400
    assert (frame["min"] == frame.step).all()
    for groups in (frame.step // 1000, frame.step % 4):
        assert groups.value_counts().between(70, 130).all()
    (row,) = run.summary(kind="input").to_dict("records")
    assert (row["steps"], row["nans"], row["min"], row["max"]) == (4000, 1, 0, 4001)
    assert (row["mean"], row["std"]) == pytest.approx((2000.5 - 1 / 4000, 2**0.5), rel=1e-6)


@given(st.lists(st.integers(0, 300), max_size=12))
def test_the_sample_is_bounded_in_rows_and_does_not_depend_on_batching(cuts):
    rows = np.zeros(300, PART)
    rows["step"], rows["series"], rows["numel"] = np.arange(300) // 6, np.arange(300) % 3, 1
    whole, split = history.History(20), history.History(20)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(history, "_MOST_ROWS", 32)
        whole.add(Parts(rows))
        for piece in np.split(rows, sorted(cuts)):
            split.add(Parts(piece))
        assert split.sample().tolist() == whole.sample().tolist()
        assert split.sample()["numel"].tolist() == [2] * 30


def test_a_small_sample_holds_little_memory_however_many_steps_pass():
    rows = np.zeros(2000, PART)
    rows["series"], rows["numel"] = np.arange(2000) % 4, 1
    kept = history.History(100)
    tracemalloc.start()
    try:
        for turn in range(100):
            rows["step"] = turn * 500 + np.arange(2000) // 4
            kept.add(Parts(rows))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4 << 20
    assert len(kept.sample()) == 400


@pytest.mark.parametrize(
    ("filters", "said"), [({"layer": "00"}, "'0'"), ({"kind": "in"}, "'input'")]
)
def test_a_misspelt_filter_is_refused(offline, filters, said):
    with pytest.raises(ValueError, match=f"nearest are {said}"):
        trained(offline, 1).summary(**filters)


def board(folder):
    return EventAccumulator(str(folder), {"scalars": 0, "histograms": 0}).Reload()


def scalars(events):
    tags = events.Tags()["scalars"]
    return {tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in tags}


def test_tensorboard_live_and_exported_show_the_records(watch, client, tmp_path):
    run = trained(watch, tensorboard=tmp_path / "live", statistics=torch.median)
    assert run.flush()
    assert client.to_tensorboard(run.id, tmp_path / "stored") == len(client.records(run.id))
    live, stored = board(tmp_path / "live"), board(tmp_path / "stored")
    assert scalars(live) == scalars(stored)
    for tag, field, filters in [
        ("loss", "mean", {"kind": "metric"}),
        ("output.std/0/0", "std", {"layer": "0", "kind": "output", "phase": "train"}),
        ("eval.input.max/input", "max", {"kind": "input", "phase": "eval"}),
        ("update.ratio/2/bias", "ratio", {"layer": "2", "kind": "update", "tensor": "bias"}),
        ("median/1/output/0", "mean", {"layer": "1", "kind": "statistic", "phase": "train"}),
    ]:
        expected = [(r["step"], np.float32(r[field])) for r in client.records(run.id, **filters)]
        assert scalars(live)[tag] == expected != []
    for events in (live, stored):
        (event,) = events.Histograms("input/input")
        found, values = event.histogram_value, batch(0).flatten().numpy()
        assert (found.num, found.min, found.max) == (48, values.min(), values.max())
        assert found.sum == pytest.approx(values.sum(), abs=1e-4)
        below = [(values <= limit).sum() for limit in found.bucket_limit]
        assert np.cumsum(found.bucket).tolist() == pytest.approx(below)


def test_tensorboard_shows_non_finite_and_huge_values(offline, tmp_path):
    model = nn.Identity()
    with offline(model, tensorboard=tmp_path) as run:
        for value in (1e300, math.nan, 1.0):
            model(torch.tensor([value], dtype=torch.float64))
            run.log(loss=value)
    found = scalars(board(tmp_path))
    assert found["input.nonfinite/input"] == [(1, 1), (2, 0)]
    assert str([value for _, value in found["loss"]]) == "[inf, nan, 1.0]"


def test_a_resumed_run_replaces_its_later_steps_in_tensorboard(offline, tmp_path):
    trained(offline, tensorboard=tmp_path).close()
    # TensorBoard orders files by the second in their names.
    time.sleep(1)
    trained(offline, 2, tensorboard=tmp_path, start_step=5).close()
    assert [step for step, _ in scalars(board(tmp_path))["loss"]] == list(range(7))


def test_exporting_an_unknown_run_or_layer_makes_no_file(watch, client, tmp_path):
    (run := trained(watch, 1)).close()
    with pytest.raises(ValueError, match="nearest are '0'"):
        client.to_tensorboard(run.id, tmp_path / "board", layer="00")
    with pytest.raises(layerwatch.QueryError):
        client.to_tensorboard("nowhere", tmp_path / "board")
    assert not (tmp_path / "board").exists()


def test_a_program_that_never_closes_loses_nothing_and_draws_no_random_number(tmp_path):
    source = """
        import random, sys, numpy, torch, layerwatch
        model, watch = torch.nn.Identity(), layerwatch.watch
        before = random.getstate(), repr(numpy.random.get_state())
        show = lambda records: print(records[0]["step"])
        run = watch(model, server=False, tensorboard=sys.argv[1], listeners=show)
        run.summary()
        assert before == (random.getstate(), repr(numpy.random.get_state()))
        for _ in range(3):
            model(torch.ones(2))
    """
    assert finish(script(source, tmp_path))[0].split() == ["0", "1", "2"]
    assert len(scalars(board(tmp_path))["input.mean/input"]) == 3
