"""One run of many ranks: what its plots cost, and whether the server keeps up with it.

    python -m benchmarks.ranks matrix [--ranks 512] [--store chdb]
    python -m benchmarks.ranks live [--ranks 1024] [--seconds 120] [--every-replica]

`matrix` sends 100 samples of 100 layers from each rank, and times the merged matrix while the run
is live and once it is compacted, beside a run of one rank. `live` replays a real transformer of
2,000 series from each rank, one sample every 10 seconds.
"""

import argparse
import statistics
import sys
import time
from dataclasses import replace
from functools import partial

import numpy as np
import psutil

import layerwatch
from benchmarks import load
from layerwatch_proto.messages import REPLICA, Series
from layerwatch_proto.parts import PART, Parts

_LAYERS, _SAMPLES, _EVERY = 100, 100, 10
_REPEATS, _SENDERS, _PERIOD = 9, 1, 10.0
_READS_BEFORE_KILL = 10
_OF_WEIGHTS = ("param", "param_grad", "update")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=("matrix", "live"))
    parser.add_argument("--json", action="store_true", help="print one object")
    parser.add_argument("--ranks", type=int)
    parser.add_argument("--seconds", type=int, default=120)
    parser.add_argument("--every-replica", action="store_true", help="all ranks send all weights")
    parser.add_argument("--kill", action="store_true", help="kill a worker after a minute")
    load.add_store_option(parser)
    options = parser.parse_args()
    if options.what == "matrix":
        result = _matrix(options.ranks or 512, options.store)
    else:
        how = (options.every_replica, options.kill, options.store)
        result = _live(options.ranks or 1024, options.seconds, *how)
    load.report(result, options.json)


def _matrix(ranks: int, store: str) -> dict[str, float]:
    from benchmarks.harness import live_server

    series = [Series("train", f"layers.{n}", "output", "0") for n in range(_LAYERS)]
    rows = np.zeros(_LAYERS, PART)
    rows["series"], rows["numel"], rows["min"] = range(_LAYERS), 4096, -4
    rows["spread"] = rows["abs_mean"] = rows["max"] = rows["time"] = 1
    samples = [Parts(rows.copy()) for _ in range(load.CYCLE_SAMPLES)]
    for number, sample in enumerate(samples):
        sample.rows["step"] = number * _EVERY
    recording = load.Recording(series, [], [(each, []) for each in samples], _EVERY)
    with live_server(store) as (server, _), load.processes(1) as pool:
        client = layerwatch.Client(server.url)
        load.drive(recording, server.ingest, [0], _SAMPLES, _SAMPLES)
        sending = pool.submit(
            load.drive_ranks, [recording], server.ingest, range(ranks), ranks, _SAMPLES, 0
        )
        live, read = [], partial(client.matrix, load.MANY_RANKS, "rms")
        while not sending.done():
            time.sleep(1)
            if client.runs(name=load.MANY_RANKS):
                live.append(load.seconds_of(read))
        sending.result()
        client.compact()
        if np.shape(read()["values"]) != (_LAYERS, _SAMPLES):
            sys.exit("the matrix lacks records")
        pairs = [
            (load.seconds_of(read), load.seconds_of(partial(client.matrix, "run-0", "rms")))
            for _ in range(_REPEATS)
        ]
    many, one = map(statistics.median, zip(*pairs, strict=True))
    result = {"ranks": ranks, "compacted_ms": 1000 * many, "one_rank_ms": 1000 * one}
    result |= {"against_one_rank": many / one, "live_median_ms": 1000 * statistics.median(live)}
    return result | {"live_slowest_ms": 1000 * max(live), "live_queries": len(live)}


def _live(
    ranks: int, seconds: int, every_replica: bool, kills: bool, store: str
) -> dict[str, float]:
    from benchmarks.harness import live_server
    from benchmarks.recording import record

    first = record()
    recordings = [first] if every_replica else [first, _of_replica(first)]
    with live_server(store) as (server, process), load.processes(_SENDERS) as pool:
        client, samples = layerwatch.Client(server.url), round(seconds / _PERIOD) + 1
        job = (recordings, server.ingest, range(ranks), ranks, samples, _PERIOD)
        sending, reads, peak = pool.submit(load.drive_ranks, *job), [], 0.0
        while not sending.done():
            time.sleep(5)
            if kills and len(reads) == _READS_BEFORE_KILL:
                psutil.Process(process.pid).children()[0].children()[0].kill()
            peak = max(peak, load.peak_megabytes(process.pid))
            if client.runs():
                reads.append(load.seconds_of(partial(client.matrix, load.MANY_RANKS, "rms")))
        outcome, health = sending.result(), client.health()
        if health["parts_stored"] != outcome.records or health["rule_errors"]:
            sys.exit(f"{outcome.records} records were acknowledged, and the server says: {health}")
        cores = load.cpu_seconds(process.pid) / (outcome.ended - outcome.started)
    last = max(outcome.delays[samples - 2 :: samples - 1])
    median, p95, worst = np.percentile(outcome.delays, [50, 95, 100])
    result = {"ranks": ranks, "series": len(first.series), "records": outcome.records}
    result |= {"median_delay_s": median, "p95_delay_s": p95, "worst_delay_s": worst}
    result |= {"matrix_median_s": statistics.median(reads), "matrix_slowest_s": max(reads)}
    return result | {"server_peak_mb": peak, "server_cores": cores, "last_delay_s": last}


def _of_replica(recording: load.Recording) -> load.Recording:
    """As a later rank of DDP sends it: a tenth of the weights in turn, and no changes."""
    kinds = np.array([each.kind for each in recording.series])
    turns, samples = np.cumsum(kinds == "param") % len(recording.samples), []
    for turn, (parts, sketches) in enumerate(recording.samples):
        is_sent = ~np.isin(kinds, _OF_WEIGHTS) | ((kinds == "param") & (turns == turn))
        fact = np.zeros(1, PART)
        fact["series"], fact["numel"] = len(kinds), 1
        fact["step"], fact["time"] = parts.rows["step"].min(), parts.rows["time"].min()
        own = parts.take(np.flatnonzero(is_sent[parts.rows["series"]]))
        samples.append((Parts.concatenate([Parts(fact), own]), sketches))
    series = [*recording.series, Series("train", "", "state", REPLICA)]
    return replace(recording, series=series, samples=samples)


if __name__ == "__main__":
    main()
