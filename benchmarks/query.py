"""How long reads take over HTTP, among many records and beside live runs.

    python -m benchmarks.query [--records 1e8] [--store chdb] [--json]

The real server takes in 100 runs over ZeroMQ, ten at a time. The last ten stay live, each sampled
every second, while the queries run. Nothing is compacted for the occasion.
"""

import argparse
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import layerwatch
from benchmarks import load

_LIVE = 10


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--json", action="store_true", help="print one object")
    parser.add_argument("--records", type=float, default=1e8)
    parser.add_argument("--runs", type=int, default=100, help="a multiple of ten")
    parser.add_argument("--seconds", type=int, default=120, help="how long the live runs go on")
    load.add_store_option(parser)
    options = parser.parse_args()
    # Here, so that the sending process does not import torch.
    from benchmarks.harness import start_server
    from benchmarks.recording import record

    recording = record()
    samples = max(round(options.records / recording.records_per_sample / options.runs), 1)
    with tempfile.TemporaryDirectory() as name, load.processes(1) as pool:
        data = Path(name, "data")
        process, server = start_server(Path(name), options.store)
        try:
            client, started = layerwatch.Client(server.url, timeout=600), time.monotonic()
            *finished, live = np.arange(options.runs).reshape(-1, _LIVE).tolist()
            for runs in finished:
                pool.submit(load.drive, recording, server.ingest, runs, samples, samples).result()
                print(f"loaded {runs[-1] + 1} runs", file=sys.stderr)
            job = pool.submit(
                load.drive, recording, server.ingest, live, samples + options.seconds, samples
            )
            while sum((run["last_step"] or 0) >= 10 * samples for run in client.runs()) < _LIVE:
                time.sleep(0.5)
            records = client.health()["parts_stored"]
            result = {"records": records, "loaded_per_s": records / (time.monotonic() - started)}
            result |= _measure(client, recording, options.runs, 0.8 * options.seconds)
            result["worst_delay_of_live_runs_s"] = max(job.result().delays)
            result |= _measure_once(client, Path(name))
            result["server_peak_mb"] = load.peak_megabytes(process.pid)
            records = client.health()["parts_stored"]
        finally:
            process.terminate()
            process.wait()
        if "://" not in options.store:
            result["bytes_per_record"] = load.folder_bytes(data) / records
    load.report(result, options.json)


def _measure(
    client: layerwatch.Client, recording: load.Recording, runs: int, seconds: float
) -> dict[str, float]:
    chance = random.Random(0)
    series = [each for each in recording.series if each.kind != "state"]

    def one_series() -> dict[str, str]:
        chosen = chance.choice(series)
        return {"layer": chosen.layer, "kind": chosen.kind, "tensor": chosen.tensor}

    def matrix(run: str) -> list[object]:
        kind = chance.choice(["output", "grad_output", "param", "param_grad", "update"])
        return client.matrix(run, kind=kind)["steps"]

    queries: dict[str, Callable[[str], object]] = {
        "series": lambda run: client.series(run, "l2", **one_series()),
        "records": lambda run: client.records(run, histograms=False, **one_series()),
        "matrix": matrix,
    }
    times: dict[str, list[float]] = {}
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        for name, query in queries.items():
            for label, first in ((name, 0), (f"live_{name}", runs - _LIVE)):
                run = f"run-{chance.randrange(first, runs)}"
                times.setdefault(label, []).append(_milliseconds(query, run))
    result = {"queries_of_each": len(times["series"])}
    for label, own in times.items():
        result[f"{label}_median_ms"], result[f"{label}_p95_ms"] = np.percentile(own, [50, 95])
    return result


def _measure_once(client: layerwatch.Client, folder: Path) -> dict[str, float]:
    runs = [run["id"] for run in client.runs()]
    largest = "SELECT layer, max(l2) FROM records GROUP BY layer"
    queries: dict[str, Callable[[str], object]] = {
        "list_of_runs": lambda run: client.runs(sort="-last_step"),
        "loss_of_all_runs": lambda run: client.series(runs, tensor="loss"),
        "top_layers": lambda run: client.top(run),
        "diff": lambda run: client.diff(run, "run-1"),
        "export_of_a_run": lambda run: client.export(run, folder / "run.parquet") or True,
        "sql_on_one_run": lambda run: client.sql(largest, runs=run)["rows"],
    }
    return {f"{name}_ms": _milliseconds(query, "run-0") for name, query in queries.items()}


def _milliseconds(query: Callable[[str], object], run: str) -> float:
    started = time.perf_counter()
    if not query(run):
        sys.exit(f"a query of {run} found nothing")
    return 1000 * (time.perf_counter() - started)


if __name__ == "__main__":
    main()
