"""How many records a second the server acknowledges, beside raw inserts in the same run.

    python -m benchmarks.ingest [--json] [--mlflow] [--store chdb]
    python -m benchmarks.ingest --live 100 --seconds 300

The server is real, with its default rules. Other processes send to it over ZeroMQ.
"""

import argparse
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path

import httpx
import numpy as np
import pyarrow as pa

import layerwatch
from benchmarks import load
from layerwatch_proto.fields import MEASURES, measure
from layerwatch_proto.parts import COUNTS, Parts

_RUNS, _SENDERS = 20, 2
_FIELDS = [name for name in (*COUNTS, *MEASURES) if name != "ratio"]
_BOOKKEEPING = ["stream", "seq", "position", "shard", "shards", "may_be_split"]
_MLFLOW_SECONDS, _MLFLOW_BATCH = 20.0, 1000


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--json", action="store_true", help="print one object")
    parser.add_argument("--records", type=float, default=5e6)
    parser.add_argument("--mlflow", action="store_true", help="add the `mlflow` on PATH as a peer")
    parser.add_argument(
        "--live", type=int, help="instead, this many runs, each sampled every second"
    )
    parser.add_argument("--seconds", type=int, default=300, help="how long those last")
    parser.add_argument("--every", type=int, default=10, choices=(1, 10), help="steps to a sample")
    load.add_store_option(parser)
    options = parser.parse_args()
    if options.mlflow and not shutil.which("mlflow"):
        parser.error("--mlflow needs the `mlflow` command: pip install mlflow")
    # Here, so that the sending processes do not import torch.
    from benchmarks.recording import record

    recording = record(options.every)
    result: dict[str, float] = {"series": len(recording.series)}
    if options.live:
        result |= _through_server(
            recording, options.store, options.live, options.seconds + 1, at_once=1
        )
    else:
        samples = max(round(options.records / recording.records_per_sample / _RUNS), 1)
        result |= _through_server(recording, options.store, _RUNS, samples, at_once=samples)
        raw = {"raw_duckdb": _raw_duckdb(recording, samples, is_tuned=False)}
        if options.store == "duckdb":
            raw["tuned_duckdb"] = _raw_duckdb(recording, samples, is_tuned=True)
        else:
            raw["raw_clickhouse"] = _raw_clickhouse(recording, samples, options.store)
        if options.store == "chdb":
            raw["tuned_clickhouse"] = _store_alone(recording, samples)
        for name, rate in raw.items():
            result[f"{name}_records_per_s"] = rate
            result[f"share_of_{name}"] = result["records_per_s"] / rate
    if options.mlflow:
        result["mlflow_values_per_s"] = _mlflow(recording)
        values_per_s = result["records_per_s"] * len(_FIELDS)
        result["times_mlflow"] = values_per_s / result["mlflow_values_per_s"]
    load.report(result, options.json)


def _through_server(
    recording: load.Recording, store: str, runs: int, samples: int, at_once: int
) -> dict[str, float]:
    from benchmarks.harness import live_server

    with live_server(store) as (server, process), load.processes(_SENDERS) as pool:
        idle_seconds = load.cpu_seconds(process.pid)
        shares = [range(first, runs, _SENDERS) for first in range(min(_SENDERS, runs))]
        jobs = [
            pool.submit(load.drive, recording, server.ingest, s, samples, at_once) for s in shares
        ]
        outcomes = [job.result() for job in jobs]
        records = sum(each.records for each in outcomes)
        with layerwatch.Client(server.url) as client:
            health, alerts = client.health(), client.alerts()
        if health["parts_stored"] != records or health["rule_errors"]:
            sys.exit(f"{records} records were acknowledged, and the server says: {health}")
        seconds = max(each.ended for each in outcomes) - min(each.started for each in outcomes)
        result = {"records": records, "records_per_s": records / seconds, "alerts": len(alerts)}
        spent = load.cpu_seconds(process.pid) - idle_seconds
        result["server_cpu_ms_a_sample"] = 1000 * spent / (runs * samples)
        result["server_peak_mb"] = load.peak_megabytes(process.pid)
    if delays := [delay for each in outcomes for delay in each.delays]:
        median, p95, worst = np.percentile(delays, [50, 95, 100])
        result |= {"median_delay_s": median, "p95_delay_s": p95, "worst_delay_s": worst}
    return result


def _raw_duckdb(recording: load.Recording, samples: int, is_tuned: bool) -> float:
    """Only the inserts are timed. The table has DuckDB's defaults, or the server's settings."""
    import duckdb

    from layerwatch_server._store.embedded.database import RecordDatabase

    seconds = records = 0
    with tempfile.TemporaryDirectory() as folder:
        database = (
            RecordDatabase(Path(folder)).file._connection
            if is_tuned
            else duckdb.connect(f"{folder}/raw")
        )
        with closing(database):
            for table in islice(_tables(recording), samples):
                table = table if is_tuned else table.drop_columns(_BOOKKEEPING)
                if not (is_tuned or records):
                    database.from_arrow(table[:0]).create("parts_1")
                started = time.perf_counter()
                database.from_arrow(table).insert_into("parts_1")
                seconds, records = seconds + time.perf_counter() - started, records + len(table)
    return records / seconds


def _raw_clickhouse(recording: load.Recording, samples: int, store: str) -> float:
    """Likewise, into a plain MergeTree with ClickHouse's defaults, which sync nothing."""
    from layerwatch_server._store.clickhouse import address
    from layerwatch_server._store.clickhouse.connections import ConnectionPool

    types = {"double": "Float64", "large_binary": "String", "uint32": "UInt32", "int32": "Int32"}
    seconds = records = 0
    with tempfile.TemporaryDirectory() as folder:
        place = address.parse(f"chdb://{folder}" if store == "chdb" else store)
        with closing(ConnectionPool(place)) as connections:
            name = connections.table("raw_benchmark")
            for table in islice(_tables(recording), samples):
                table = table.drop_columns(_BOOKKEEPING)
                if not records:
                    columns = [f"{c.name} {types.get(str(c.type), 'Int64')}" for c in table.schema]
                    connections.command(f"CREATE DATABASE IF NOT EXISTS `{place.database}`")
                    connections.command(
                        f"""CREATE TABLE {name} ({", ".join(columns)})
                        ENGINE = MergeTree ORDER BY (run, series, step)"""
                    )
                started = time.perf_counter()
                connections.insert("raw_benchmark", table)
                seconds, records = seconds + time.perf_counter() - started, records + len(table)
            connections.command(f"DROP TABLE {name} SYNC")
    return records / seconds


def _store_alone(recording: load.Recording, samples: int) -> float:
    """The server's own commits to the embedded engine: synced, compressed, and with watermarks."""
    from layerwatch_server._store.clickhouse import address
    from layerwatch_server._store.folder import open_folder
    from layerwatch_server._store.records import Watermark

    seconds = records = 0
    with (
        tempfile.TemporaryDirectory() as folder,
        open_folder(Path(folder), address.parse(f"chdb://{folder}/chdb")) as stores,
    ):
        for seq, table in enumerate(islice(_tables(recording), samples)):
            started = time.perf_counter()
            stores.records.append({"parts": table}, dict.fromkeys(range(_RUNS), Watermark(seq)))
            seconds, records = seconds + time.perf_counter() - started, records + len(table)
    return records / seconds


def _tables(recording: load.Recording) -> Iterator[pa.Table]:
    """Each holds one sample of every run."""
    from layerwatch_server._store import arrow
    from layerwatch_server._store.records import ORIGIN, StoredParts

    for seq, samples in enumerate(zip(*map(recording.replayed, range(_RUNS)), strict=True)):
        parts = Parts.concatenate([parts for parts, _ in samples])
        origins = np.zeros(len(parts), ORIGIN)
        origins["run"], origins["position"] = np.divmod(np.arange(len(parts)), len(samples[0][0]))
        origins["stream"], origins["seq"], origins["shards"] = origins["run"], seq, 1
        yield arrow.to_table(StoredParts(parts, origins))


def _mlflow(recording: load.Recording) -> float:
    """Each statistic is a metric, in the largest batches that its REST API takes."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        command = ["mlflow", "server", "--port", str(port), "--workers", "1"]
        command += ["--backend-store-uri", f"sqlite:///{folder}/mlflow.db"]
        quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        output = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = subprocess.Popen(
            command, cwd=folder, env=os.environ | quiet, start_new_session=True, **output
        )
        try:
            base = f"http://127.0.0.1:{port}/api/2.0/mlflow/runs"
            with httpx.Client(base_url=base, timeout=120, trust_env=False) as client:
                return _log_to_mlflow(client, process, recording)
        finally:
            os.killpg(process.pid, signal.SIGTERM)
            process.wait()


def _log_to_mlflow(
    client: httpx.Client, process: subprocess.Popen[bytes], recording: load.Recording
) -> float:
    run = None
    while run is None and process.poll() is None:
        time.sleep(1)
        with suppress(httpx.TransportError):
            run = client.post("/create", json={"experiment_id": "0"}).raise_for_status().json()
    if run is None:
        sys.exit("the MLflow server did not start")
    metrics = (
        {"key": f"{series}/{field}", "value": value, "step": step, "timestamp": 0}
        for parts, _ in recording.replayed(0)
        for field in _FIELDS
        for series, step, value in zip(
            parts.rows["series"].tolist(),
            parts.rows["step"].tolist(),
            np.nan_to_num(measure(parts.rows, field)).tolist(),
            strict=True,
        )
    )
    seconds = values = 0
    while seconds < _MLFLOW_SECONDS:
        body = {
            "run_id": run["run"]["info"]["run_id"],
            "metrics": list(islice(metrics, _MLFLOW_BATCH)),
        }
        started = time.perf_counter()
        client.post("/log-batch", json=body).raise_for_status()
        seconds, values = seconds + time.perf_counter() - started, values + _MLFLOW_BATCH
    return values / seconds


if __name__ == "__main__":
    main()
