"""Thousands of small runs: ranking them, and SQL over all of them during ingest and sealing.

    python -m benchmarks.runs [--runs 5000] [--store chdb] [--json]

Each run has 100 steps of two metrics. While the queries run, the server seals those, and ten more
runs keep sending.
"""

import argparse
import statistics
import sys
from functools import partial

import httpx
import numpy as np

import layerwatch
from benchmarks import load
from layerwatch_proto.messages import Series
from layerwatch_proto.parts import PART, Parts

_STEPS, _AT_ONCE, _LIVE, _SECONDS = 100, 100, 10, 40
_QUERY = "SELECT run_id, min(value) FROM metrics WHERE name = 'loss' GROUP BY 1"


def main() -> None:
    from benchmarks.harness import live_server

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--json", action="store_true", help="print one object")
    parser.add_argument("--runs", type=int, default=5000)
    load.add_store_option(parser)
    options = parser.parse_args()
    recording, runs = _recording(), options.runs
    with live_server(options.store) as (server, _), load.processes(1) as pool:
        client = layerwatch.Client(server.url)
        for first in range(0, runs, _AT_ONCE):
            load.drive(recording, server.ingest, range(runs)[first : first + _AT_ONCE], 1, 1)
        live = range(runs, runs + _LIVE)
        sending = pool.submit(load.drive, recording, server.ingest, live, _SECONDS, 1)
        query = {"sort": "best.loss", "details": "true", "limit": "100"}
        session = httpx.Client(auth=client._http.auth, timeout=300, trust_env=False)
        rank = partial(session.get, f"{server.url}/api/v1/runs", params=query)
        with session, load.processes(1) as other:
            first_ranking, of_sql, of_ranking = load.seconds_of(rank), [], []
            sealing = other.submit(_compact, server.url)
            while not sending.done():
                of_sql.append(load.seconds_of(partial(client.sql, _QUERY)))
                of_ranking.append(load.seconds_of(lambda: rank().raise_for_status()))
            result = {"runs": runs, "sealing_s": sealing.result(), "queries": len(of_sql)}
        if len(client.sql(_QUERY)["rows"]) != runs + _LIVE:
            sys.exit("SQL has left runs out")
    result |= {"sql_median_s": statistics.median(of_sql), "sql_slowest_s": max(of_sql)}
    result |= {"first_ranking_s": first_ranking, "ranking_median_s": statistics.median(of_ranking)}
    load.report(result, options.json)


def _compact(url: str) -> float:
    return load.seconds_of(layerwatch.Client(url, timeout=3600).compact)


def _recording() -> load.Recording:
    series = [Series("train", "", "metric", name) for name in ("loss", "accuracy")]
    rows = np.zeros(2 * _STEPS, PART)
    rows["step"], rows["series"] = np.divmod(np.arange(len(rows)), 2)
    rows["numel"] = rows["time"] = 1
    rows["mean"] = rows["abs_mean"] = rows["min"] = rows["max"] = 1 + 1 / (1 + rows["step"])
    return load.Recording(series, [], [(Parts(rows), [])], _STEPS // load.CYCLE_SAMPLES)


if __name__ == "__main__":
    main()
