"""Runs that hold every hard case, and all that the API can say of them."""

import json
import random
import shutil
from unittest import mock

import torch

import layerwatch
from tests.support.servers import command
from tests.support.training import batch, mlp, sgd, train
from tests.support.wire import RawClient, part

# What depends on the wall clock, or on how a store packs its rows.
UNSTEADY = {"created", "last_seen", "fired", "resolved", "thinned", "bytes", "url"}
SHARDS = [("train", f"layer.{n}", "output", "0") for n in range(4)]


def spool_real_run(folder, steps=60):
    """A training run with histograms, sketches, validation, and a NaN that raises an alert."""
    torch.manual_seed(0)
    model = mlp()
    with (
        mock.patch.dict("os.environ", LAYERWATCH_DIR=str(folder)),
        layerwatch.watch(
            model, optimizer := sgd(model), id="real", name="real", server="offline",
            histograms_every=20, config={"lr": 0.1}, tags="first",
        ) as run,
    ):  # fmt: skip
        train(model, optimizer, steps, run, lambda step: batch(step) / (step != steps - 5))
        with torch.no_grad():
            model.eval()(batch())


def sync(folder, address, copy):
    """It leaves the spool as it was."""
    shutil.copytree(folder, copy)
    with mock.patch.dict("os.environ", LAYERWATCH_DIR=str(copy)):
        command("layerwatch", "sync", "--server", address)


def random_part(chance, step, series):
    scale, offset = [(1, 0), (1e300, 0), (1e-300, 0), (1, 1e6)][series]
    low, high = sorted(offset + scale * chance.gauss(0, 1) for _ in range(2))
    if chance.random() < 0.1:
        return part(step, 0.0, series, nans=1)
    moments = {"mean": low / 2 + high / 2, "spread": high / 2 - low / 2, "min": low, "max": high}
    sizes = {"abs_mean": abs(low) / 2 + abs(high) / 2, "weight_l2": scale * (series % 2)}
    return part(step, 0.0, series, numel=2) | moments | sizes


def send_made_up_runs(address, steps=600):
    chance = random.Random(0)

    def stream(run, series=SHARDS, **hello):
        raw = RawClient(address)
        raw.stream = f"{run}-{hello.get('rank')}-{hello.get('start_step')}".ljust(8, "-")
        raw.open(series, run=run, name=run, started=1e9 + hello.get("start_step", 0), **hello)
        return raw

    def finish(raw):
        raw.finish()
        raw.socket.close()

    # A second attempt hides the end of the first, and one of its ranks stops early.
    for start, lengths in ((0, (40, 40)), (25, (30, 20))):
        for rank, length in enumerate(lengths):
            shards = [(*name, rank, 2) for name in SHARDS]
            place = {
                "rank": rank,
                "world_size": 2,
                "start_step": start,
                "launch": f"launch-{start}",
            }
            raw = stream("ranks", shards, **place)
            for first in range(start, start + length, 10):
                # The last step goes on in the next batch, and some steps have two parts here.
                own = [*range(first, first + 11), first + 4]
                raw.store(*(random_part(chance, s, n) for s in own for n in range(4)))
            finish(raw)
    raw = stream("long", [("train", "", "metric", "value")])
    for first in range(0, steps, 100):
        raw.store(*(part(s, 99.0 if s == 333 else s % 7 / 7) for s in range(first, first + 100)))
    raw.store(part(10**12, 0.5))
    finish(raw)
    finish(stream("empty"))


def answers(client, scratch):
    """By question, as JSON would hold them."""
    found = {"projects": client.projects(), "alerts": client.alerts()}
    # Each query starts a process, so all runs share these two.
    records = client.sql("FROM records ORDER BY ALL", limit=1_000_000)
    metrics = client.sql("SELECT run_id, count(*), max(value) FROM metrics GROUP BY run_id")
    totals = {run: total for run, *total in metrics["rows"]}
    for run in sorted(each["id"] for each in client.runs()):
        client.export(run, exported := scratch / "export.jsonl", histograms=True)
        questions = {
            "run": client.run(run),
            "layers": client.layers(run),
            "records": client.records(run),
            "records of a stretch": client.records(run, min_step=24, max_step=31, rank=0),
            "records of the first attempt": client.records(
                run, attempt=0, min_step=35, max_step=50
            ),
            "no records": client.records(run, min_step=10**13),
            "steps": client.steps(run),
            "inputs": client.inputs(run),
            "series": client.series(run, "max", points=20),
            "series by rank": client.series(run, "std", by_rank=True, points=20),
            "matrix": client.matrix(run, "l2", columns=7),
            "top": client.top(run, "abs_mean"),
            "export": exported.read_text().count("\n"),
            "sql": records | {"rows": [row for row in records["rows"] if row[0] == run]},
            "sql of metrics": metrics
            | {"columns": metrics["columns"][1:], "rows": [totals.get(run, [0, None])]},
        }
        found |= {f"{run}: {question}": answer for question, answer in questions.items()}
    if "real: run" in found:
        found["histograms"] = client.histograms("real", layer="0", kind="param", tensor="weight")
        found["diff"] = client.diff("real", "real")
    return steady(json.loads(json.dumps(found)))


def steady(value):
    if isinstance(value, dict):
        return {key: steady(each) for key, each in value.items() if key not in UNSTEADY}
    if isinstance(value, float):
        # SQL may sum in any order.
        return float(f"{value:.9g}")
    return list(map(steady, value)) if isinstance(value, list) else value
