"""Series, matrices, histograms, rankings and diffs."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import layerwatch
from layerwatch_proto.parts import PART
from layerwatch_server._reading import matrix, series
from layerwatch_server._reading.values import of_rows
from tests.support.training import Residual, batch, mlp, sgd, train, without_signals
from tests.support.wire import part

NAN = {"nans": 1, "mean": 0, "min": 0, "max": 0, "abs_mean": 0}


def stretches(steps, table, cuts):
    """`table` has a row for each series, and NaN for a record that holds one."""
    for chosen in np.split(np.arange(len(steps)), sorted(cuts)):
        rows = np.zeros(len(table) * len(chosen), PART)
        values = table[:, chosen].ravel()
        rows["series"] = np.repeat(np.arange(len(table)), len(chosen))
        rows["step"] = np.tile(steps[chosen], len(table))
        rows["numel"], rows["nans"], rows["mean"] = 1, np.isnan(values), np.nan_to_num(values)
        if len(rows):
            yield of_rows(rows, "mean")


@st.composite
def histories(draw):
    chance = np.random.default_rng(draw(st.integers(0, 2**32)))
    gaps = chance.choice(
        draw(st.sampled_from([[1], [10], [1, 7, 10**12]])), draw(st.integers(1, 400))
    )
    table = chance.standard_cauchy((2, len(gaps))) * draw(st.sampled_from([1, 1e300]))
    table[chance.random(table.shape) < draw(st.sampled_from([0, 0.02]))] = np.nan
    return gaps.cumsum(), table, draw(st.lists(st.integers(0, len(gaps)), max_size=4))


@given(histories(), st.integers(5, 100))
def test_downsampling_keeps_real_points_the_ends_the_extremes_and_the_first_nan(history, most):
    steps, table, cuts = history
    lines = series.lines(stretches(steps, table, cuts), most)
    for values, line in zip(table, lines.values(), strict=True):
        kept = steps.searchsorted(line.points["step"])
        np.testing.assert_array_equal(line.points["value"], values[kept])
        assert len(kept) == len(steps) if len(steps) <= most else len(kept) <= most
        notable = {0, len(steps) - 1, *np.flatnonzero(np.isnan(values))[:1]}
        if not np.isnan(values).all():
            notable |= {np.nanargmax(values), np.nanargmin(values)}
        assert notable <= set(kept)


@given(histories(), st.integers(1, 50), st.sampled_from(["max", "min", "mean", "extreme"]))
def test_a_matrix_cell_reduces_its_columns_records(history, most, how):
    steps, table, cuts = history
    found = matrix.cells(matrix.filled(stretches(steps, table, cuts), [1, 0], how, most), how)
    assert len(found["steps"]) == len(steps) if len(steps) <= most else len(found["steps"]) <= most
    columns = np.split(table[::-1], steps.searchsorted(found["steps"][1:]), axis=1)
    assert found["last_steps"] == steps[np.cumsum([c.shape[1] for c in columns]) - 1].tolist()
    reduce = {"max": max, "min": min, "mean": np.mean, "extreme": lambda v: max(v, key=abs)}[how]
    for row in range(2):
        cells = [column[row] for column in columns]
        expected = [reduce(v) if len(v := cell[~np.isnan(cell)]) else np.nan for cell in cells]
        np.testing.assert_allclose(found["values"][row], expected, rtol=1e-9)
        assert found["nonfinite"][row] == [
            n for n, cell in enumerate(cells) if np.isnan(cell).any()
        ]


def test_series_of_many_runs_keep_their_spikes(connect, client):
    runs = [connect() for _ in range(3)]
    for number, raw in enumerate(runs):
        raw.open()
        special = {1234 + number: {"mean": 50.0}, 2345: {"mean": -50.0}, 3456: NAN}
        raw.store(*(part(step, np.sin(step)) | special.get(step, {}) for step in range(5000)))
    found = client.series([raw.run for raw in runs], tensor="loss", points=40)
    for number, (raw, line) in enumerate(zip(runs, found, strict=True)):
        points = dict(zip(line["steps"], line["values"], strict=True))
        assert (line["run_id"], line["records"], 10 < len(points) <= 40) == (raw.run, 5000, True)
        assert points.items() >= {1234 + number: 50, 2345: -50, 3456: None}.items()
        assert [line["steps"][n] for n in line["nonfinite"]] == [3456]
    zoomed = client.frames.series(runs[0].run, min_step=3455, max_step=3457)
    assert zoomed[["step", "nonfinite"]].to_numpy().tolist() == [
        [3455, False],
        [3456, True],
        [3457, False],
    ]
    assert zoomed["mean"].isna().tolist() == [False, True, False]


def test_ranks_are_read_merged_singly_or_side_by_side(connect, client):
    run = connect().run
    for rank in range(2):
        raw = connect()
        shard = [("train", "a", "output", "0", rank, 2)]
        raw.open(shard, run=run, rank=rank, world_size=2, launch="one-launch")
        raw.store(part(0, 1.0 + 2 * rank))

    def read(**options):
        return [(each["rank"], each["values"]) for each in client.series(run, **options)]

    assert (read(), read(rank=1)) == ([(None, [2])], [(1, [3])])
    assert read(by_rank=True) == [(0, [1]), (1, [3])]
    assert client.matrix(run, "mean", rank=1)["values"] == [[3]]
    assert client.top(run, "max", rank=0)[0]["value"] == 1
    assert client.frames.records(run, rank=1)[["rank", "mean"]].to_numpy().tolist() == [[1, 3]]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_missing_shard_is_flagged_and_is_no_difference(connect, client, ranks):
    whole, lagging = connect().run, connect().run
    for run, rank, steps in [(whole, 0, 2), (whole, 1, 2), (lagging, 0, 2), (lagging, 1, 1)][
        : 2 + ranks
    ]:
        raw = connect()
        raw.open(
            [("train", "a", "output", "0", rank, 2)],
            run=run,
            rank=rank,
            world_size=2,
            launch="one-launch",
        )
        raw.store(*map(part, range(steps)))
    lacking = [0, 1][ranks - 1 :]
    assert [line["incomplete"] for line in client.series([whole, lagging])] == [[], lacking]
    assert client.matrix(lagging)["incomplete"] == [lacking]
    assert client.top(lagging)[0]["incomplete"] == len(lacking)
    assert client.series(lagging, rank=0)[0]["incomplete"] == []
    found = client.diff(whole, lagging)
    assert (found["first_difference"], found["compared"]) == (None, ranks - 1)


class Backwards(torch.nn.Module):
    """Its layers run in the opposite order of their definition."""

    def __init__(self):
        super().__init__()
        self.last, self.first = torch.nn.Linear(8, 4), torch.nn.Linear(8, 8)

    def forward(self, x):
        return self.last(self.first(x))


@pytest.fixture
def trained(watch):
    model = Backwards()
    with watch(model, optimizer := sgd(model), every=1, histograms_every=2) as run:
        train(model, optimizer, 12, run)
    return run.id


@pytest.mark.parametrize("kind", ["grad_output", "param_grad"])
def test_a_matrix_has_the_layers_in_the_order_of_execution(client, trained, kind):
    frame = client.frames.matrix(trained, "std", kind=kind)
    assert list(dict.fromkeys(layer for layer, _ in frame.index))[:2] == ["first", "last"]
    records = client.records(trained, kind=kind)
    assert frame.size == len(records)
    assert all(frame.loc[(r["layer"], r["tensor"]), r["step"]] == r["std"] for r in records)
    assert client.frames.matrix(trained, layer="none such").empty


def test_a_matrix_of_rounded_root_mean_squares(client, trained):
    records = client.records(trained, layer="first", kind="output")
    exact = [record["l2"] / record["numel"] ** 0.5 for record in records]
    (row,) = client.matrix(trained, "rms", layer="first", digits=2)["values"]
    assert row == [float(f"{value:.2g}") for value in exact]


def test_names_are_listed_in_the_order_of_execution(client, trained):
    names = [(each["layer"], each["tensor"]) for each in client.names(trained, kind="update")]
    assert names == [(layer, own) for layer in ("first", "last") for own in ("weight", "bias")]


def test_histograms_over_time(client, trained):
    name = {"layer": "first", "kind": "param", "tensor": "weight"}
    frame = client.frames.histograms(trained, **name)
    assert list(frame.index) == list(range(0, 12, 2))
    for record in client.records(trained, **name)[::2]:
        own, row = record["histogram"], frame.loc[record["step"]]
        assert row[row > 0].to_dict() == dict(
            zip(zip(own["lower"], own["upper"], strict=True), own["counts"], strict=True)
        )
    joined = client.histograms(trained, columns=1, **name)
    assert joined["counts"] == [frame.sum().tolist()]
    with pytest.raises(layerwatch.QueryError, match=r"2 series match.*'weight'"):
        client.histograms(trained, layer="first", kind="param")


@pytest.mark.parametrize("field", ["l2", "min", "zeros", "ratio"])
@pytest.mark.parametrize("reduce", ["max", "min", "mean", "last"])
def test_top_layers(client, trained, field, reduce):
    records = (
        client.frames.records(trained)
        .query("kind not in ('metric', 'signal')")
        .dropna(subset=field)
    )
    expected = records.groupby(["layer", "kind", "tensor"])[field].agg(reduce)
    for order in ("asc", "desc"):
        found = client.top(trained, field, reduce=reduce, order=order, limit=3)
        assert [each["value"] for each in found] == pytest.approx(
            sorted(expected, reverse=order == "desc")[:3]
        )
        for each in found if reduce != "mean" else ():
            name = {key: each[key] for key in ("layer", "kind", "tensor")}
            assert client.records(trained, min_step=each["step"], **name)[0][field] == each["value"]


def test_a_misspelt_filter_is_refused(client, trained):
    with pytest.raises(TypeError, match="the nearest are 'layer'"):
        client.series(trained, layers="first")


def scale_output(model, optimizer):
    model.blocks[1].fc.register_forward_hook(lambda m, i, output: output * 2, prepend=True)


def scale_gradient(model, optimizer):
    model.blocks[1].fc.register_forward_pre_hook(lambda m, i: (2 * i[0] - i[0].detach(),))


def change_weight(model, optimizer):
    model.blocks[1].fc.weight.data[0, 0] += 1


def change_rate(model, optimizer):
    optimizer.param_groups[0]["lr"] *= 1.1


@pytest.mark.parametrize(
    ("change", "kind", "layer"),
    [
        (None, None, None),
        (scale_output, "output", "blocks.1.fc"),
        (scale_gradient, "grad_output", "blocks.1.norm"),
        (change_weight, "param", "blocks.1.fc"),
        (change_rate, "update", None),
    ],
)
def test_a_diff_finds_the_step_and_the_layer_where_runs_part(watch, client, change, kind, layer):
    original, runs = Residual(), []
    for own in (None, change):
        model = copy.deepcopy(original)
        with watch(model, optimizer := sgd(model), every=1) as run:
            train(model, optimizer, 5, run)
            if own:
                own(model, optimizer)
            train(model, optimizer, 3, run)
        runs.append(run.id)
    found = client.diff(*runs)
    assert found["last_agreed_step"] == (4 if change else 7)
    if change is None:
        assert (found["first_difference"], found["compared"]) == (
            None,
            len(without_signals(client.records(runs[0]))),
        )
    else:
        first = found["first_difference"]
        assert (first["step"], first["kind"], first["layer"]) == (5, kind, layer or first["layer"])
        assert first["a"] != first["b"]
        assert client.diff(*runs, max_step=4)["first_difference"] is None


def test_a_diff_of_other_configs_models_and_intervals(watch, client):
    configs = [
        {"lr": 1, "opt": {"beta": 0.9, "x": None}, "on": True},
        {"lr": 1.0, "opt": {"beta": 0.5}, "on": 1},
    ]
    original, runs = mlp(), []
    for config, every in zip(configs, (2, 3), strict=True):
        model = copy.deepcopy(original).extend([torch.nn.Identity()] * (every - 2))
        with watch(model, optimizer := sgd(model), every=every, config=config) as run:
            train(model, optimizer, 7, run, lambda step, n=every: batch(step) + (step == 5) * n)
        runs.append(run.id)
    found = client.diff(*runs)
    assert [tuple(each.values()) for each in found["config"]] == [
        ("on", True, 1, None),
        ("opt.beta", 0.9, 0.5, None),
        ("opt.x", None, None, "a"),
    ]
    assert (found["layers_only_in_a"], found["layers_only_in_b"]) == ([], ["3"])
    assert found["first_difference"].items() >= {"step": 5, "layer": "", "kind": "input"}.items()
