"""Columns and channels: which one broke, how, and what is left alone."""

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.inputs import tables
from layerwatch._transport.outbox import Outbox
from layerwatch_proto.messages import Profile, Sketch
from layerwatch_proto.profiles import Distribution
from tests.support.servers import command
from tests.support.training import sgd

WEATHER = tables.table("weather")
TEMP, HUMID, ORIGIN = map(WEATHER.names.index, ("temp", "humid", "origin"))


def drawn(count, seed=0):
    return WEATHER.drawn(count, np.random.default_rng(seed))


def serve(model, rows, size=8):
    with torch.inference_mode():
        for request in torch.as_tensor(rows).split(size):
            model(request)


def warnings_of(client, run):
    assert run.flush()
    assert not client.health()["rule_errors"]
    return [each for each in client.alerts(run.id) if each["severity"] != "info"]


def broken(column, change, every=1, seed=0):
    rows = drawn(3000, seed)
    rows[2000::every, column] = change(rows[2000::every])
    return rows


@pytest.fixture
def service(watch):
    torch.manual_seed(0)
    model = tables.network(WEATHER.rows)
    options = {"mode": "serve", "feature_names": WEATHER.names}
    return lambda **more: (model, watch(model, **options | more))


@pytest.mark.parametrize(
    ("column", "change", "every", "words"),
    [
        (TEMP, lambda x: x[:, TEMP] / 1000, 1, "times smaller"),
        (HUMID, lambda x: 55, 1, "is frozen at 55"),
        (HUMID, lambda x: -1, 10, "is -1 in"),
        (HUMID, lambda x: np.nan, 10, "is missing in"),
        (ORIGIN, lambda x: 3, 10, "has a new category: it is 3"),
        (ORIGIN, lambda x: x[:, ORIGIN] // 2, 1, "another mix of categories"),
        ([TEMP, 2], lambda x: x[:, [2, TEMP]], 1, "seems swapped with"),
    ],
)
def test_the_column_is_named(service, client, column, change, every, words):
    told = []
    model, run = service(on_alert=told.append)
    serve(model, broken(column, change, every))
    (alert,) = warnings_of(client, run)
    names = {WEATHER.names[at] for at in np.ravel(column)}
    assert {each["name"] for each in alert["features"]} == names
    assert words in alert["message"]
    assert all(f"`{name}`" in alert["message"] for name in names)
    assert "blur" not in alert["message"]
    assert {each["name"] for one in told for each in one.features} == names
    run.close()
    assert alert["features"] in [each["features"] for each in client.backtest(run.id)]
    own = next(each for each in client.tables(run.id) if each["kind"] == "columns")
    assert own["features"][0]["name"] in names


def test_a_small_column_among_4096(watch, client):
    torch.manual_seed(0)
    rows = torch.randn(1500, 4096) * torch.logspace(-6, 6, 4096)
    rows[600:, 17] = 0
    run = watch(model := nn.Identity(), mode="serve")
    serve(model, rows, 32)
    (alert,) = warnings_of(client, run)
    assert [(each["index"], each["name"]) for each in alert["features"]] == [(17, None)]
    assert "column 17 of `input`" in alert["message"]


class Keyed(nn.Module):
    def forward(self, batch):
        return sum(each.float() for each in batch.values())


def test_a_dict_of_numbers_codes_and_flags(watch, client):
    torch.manual_seed(0)
    run = watch(model := Keyed(), mode="serve")
    for call in range(400):
        batch = {"age": 40 + 9 * torch.randn(8), "city": torch.randint(5, (8,))}
        batch["member"] = torch.rand(8) < (0.3 if call < 260 else 0)
        model(batch if call % 2 else dict(reversed(batch.items())))
    assert [[x["name"] for x in each["features"]] for each in warnings_of(client, run)] == [
        ["member"]
    ]


@pytest.mark.parametrize(("shape", "axis"), [((8, 20, 3), 2), ((8, 3, 20), 1), ((8, 3, 6, 6), 1)])
def test_a_channel_is_named(watch, client, shape, axis):
    torch.manual_seed(0)
    run = watch(model := nn.Identity(), mode="serve", feature_names=["x", "y", "z"])
    for call in range(300):
        request = torch.randn(shape)
        request.select(axis, 1).mul_(1 if call < 170 else 0)
        model(request)
    (alert,) = warnings_of(client, run)
    assert [each["name"] for each in alert["features"]] == ["y"]
    assert "the channel `y` is frozen at 0" in alert["message"]


def trained(watch, rows):
    torch.manual_seed(0)
    model = tables.network(WEATHER.rows).train()
    with watch(model, optimizer := sgd(model), feature_names=WEATHER.names) as run:
        for batch in torch.as_tensor(rows).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch), batch[:, ORIGIN].long()).backward()
            optimizer.step()
    return run


def test_a_column_that_breaks_in_training(watch, client):
    rows = drawn(64 * 140)
    rows[64 * 100 :, WEATHER.names.index("wind_speed")] = 0
    (alert,) = warnings_of(client, trained(watch, rows))
    assert (alert["rule"], alert["features"][0]["name"]) == ("input_shift", "wind_speed")
    assert abs(alert["since"] - 100) <= 4


@pytest.mark.parametrize(("factor", "expected"), [(1, []), (1.8, [["temp"]])])
def test_a_service_against_its_training(watch, service, client, factor, expected):
    model, run = service(baseline=trained(watch, drawn(64 * 100)).id)
    rows = drawn(1000, 1)
    rows[:, TEMP] *= factor
    serve(model, rows)
    assert [[x["name"] for x in each["features"]] for each in warnings_of(client, run)] == expected


def test_one_request_far_out_of_range(service, client):
    model, run = service()
    rows = drawn(1200)
    rows[500, HUMID] = 1e6
    for number, row in enumerate(rows):
        with run.label(f"r{number}"):
            serve(model, row[None])
    (alert,) = warnings_of(client, run)
    assert (alert["rule"], alert["label"], alert["state"]) == ("odd_input", "r500", "resolved")
    assert [each["name"] for each in alert["features"]] == ["humid"]


@pytest.mark.parametrize("stream", tables.HEALTHY)
def test_a_healthy_stream(watch, client, stream):
    torch.manual_seed(0)
    rows = tables.HEALTHY[stream](12_000, np.random.default_rng(0))
    run = watch(model := tables.network(rows), mode="serve")
    serve(model, rows, 4)
    assert warnings_of(client, run) == []


def test_a_shift_is_not_learnt_and_ends(service, client):
    model, run = service()
    rows = drawn(9000)
    rows[2000:, HUMID] = 0
    serve(model, rows)
    assert [each["state"] for each in warnings_of(client, run)] == ["firing"]
    serve(model, drawn(4000, 1))
    assert [each["state"] for each in warnings_of(client, run)] == ["resolved"]


def test_accepting_a_shift(service, client, server):
    model, run = service()
    serve(model, rows := broken(TEMP, lambda x: x[:, TEMP] + 100))
    assert [each["state"] for each in warnings_of(client, run)] == ["firing"]
    command("layerwatch", "accept", run.id, "--url", server.url)
    assert [each["state"] for each in client.alerts(run.id)] == ["resolved"]
    serve(model, rows[2000:2008])
    assert run.flush()
    rows = drawn(2500, 1)
    rows[:, TEMP] += 100
    serve(model, rows)
    assert [each["state"] for each in warnings_of(client, run)] == ["resolved"]
    assert run.score() < 3
    serve(model, drawn(1200, 2))
    assert warnings_of(client, run)[-1]["state"] == "firing"
    run.close()
    assert len(client.backtest(run.id)) == len(client.alerts(run.id))
    with pytest.raises(Exception, match="no live process"):
        client.accept_shift(run.id)


@pytest.mark.parametrize("is_pinned", [False, True])
def test_a_slow_change_is_a_shift_only_against_a_pinned_baseline(watch, client, is_pinned):
    run = watch(model := nn.Identity(), mode="serve", feature_names=WEATHER.names)
    serve(model, drawn(2000))
    assert run.flush()
    if is_pinned:
        client.pin_baseline(run.id)
    rows = drawn(12_000, 1)
    rows[:, TEMP] += np.linspace(0, 20, len(rows))
    serve(model, rows, 32)
    assert [each["features"][0]["name"] for each in warnings_of(client, run)] == [
        "temp"
    ] * is_pinned


def test_the_workers_profiles_merge(watch, client, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    rows = drawn(2560)
    rows[1280:, TEMP] += 1000
    for rank, own in enumerate(np.split(rows, 2)):
        monkeypatch.setenv("RANK", str(rank))
        run = watch(model := nn.Identity(), mode="serve", id="workers", name="workers")
        serve(model, own)
        assert run.flush()
    (whole,) = client.tables("workers", columns=1)
    (temp,) = [each for each in whole["features"] if each["index"] == TEMP]
    assert whole["rows"] == 2560
    assert temp["history"]["mean"] == [pytest.approx(rows[:, TEMP].mean())]
    assert temp["history"]["low"][0] < 100 < 1000 < temp["history"]["high"][0]
    assert client.tables("workers", rank=1)[0]["rows"] == 1280


@pytest.mark.parametrize(("calls", "different"), [(20, 20), (300, 300), (300, 3)])
def test_no_rows_values_leave_the_process(watch, monkeypatch, calls, different):
    details, add = [], Outbox.add
    monkeypatch.setattr(Outbox, "add", lambda self, x: (details.extend(x.details), add(self, x)))
    torch.manual_seed(0)
    rows = torch.randn(different, 1, 12)
    rows[..., 0], rows[..., 1] = -9, 9
    with watch(model := nn.Linear(12, 2), mode="serve") as run:
        for call in range(calls):
            model(rows[call % different])
            assert call % 7 or run.flush()
    own = [x for x in details if isinstance(x, Profile) and x.kind == "columns"]
    sent = [Distribution.of(each).points.ravel() for each in own]
    sent += [np.frombuffer(each.features, "<f4") for each in details if isinstance(each, Sketch)]
    assert len(own) == (2 if different == 300 else 0)
    assert not np.isin(rows[..., 2:], np.concatenate(sent)).any()


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"feature_names": "age"}, TypeError, "a list of names"),
        ({"feature_names": []}, ValueError, "1 to 4096 names"),
        ({"feature_layer": "0"}, ValueError, 'needs mode="serve"'),
        ({"feature_layer": "heed", "mode": "serve"}, ValueError, "no layer matches 'heed'"),
    ],
)
def test_wrong_arguments(watch, options, error, words):
    with pytest.raises(error, match=words):
        watch(tables.network(WEATHER.rows), **options)


def test_names_that_fit_no_input_are_explained(service, notices):
    model, run = service(feature_names=["a", "b"])
    serve(model, drawn(8))
    assert run.flush()
    assert ["has 2 names, and the inputs have 11 columns" in x for x in notices.warnings] == [True]


def test_a_row_that_comes_as_one_tensor_a_column_stays_in_the_process(watch, client):
    class Sum(torch.nn.Module):
        def forward(self, age, income):
            return torch.cat([age, income], 1).sum(1)

    model = Sum()
    run = watch(model, mode="serve", window=3600)

    def call(*ages):
        for age in ages:
            model(age=torch.tensor([[age]]), income=torch.tensor([[5.0]]))
        run.flush()
        return {r["tensor"]: (r["numel"], r["nans"]) for r in client.records(run.id, kind="input")}

    assert call(41.0, torch.nan) == {"age": (1, 1)}
    assert sum(client.run(run.id)["skipped"].values()) == 2
    assert call(*map(float, range(20, 30))) == {"age": (11, 1), "income": (10, 0)}
    kept = [r for each in client.calls(run.id) for r in each["tensors"] if r["kind"] == "input"]
    assert [(r["tensor"], r["nans"]) for r in kept] == [("age", 1)]
