"""Trains real models, with planted faults and without, and scores a real server's alerts."""

import argparse
import multiprocessing
import pickle
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from logging import getLogger
from pathlib import Path

import torch
from rich.progress import track

import layerwatch
from benchmarks.detection import one_step, report, serving, thresholds
from benchmarks.detection.cases import OTHER_TASKS, Case, cases
from benchmarks.detection.subjects import HELD_OUT, TUNING
from layerwatch._transport import local_server
from layerwatch_server._store.folder import open_folder

_SETS = {"tuning": [*TUNING], "held out": [*HELD_OUT], OTHER_TASKS: [OTHER_TASKS]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="*", choices=_SETS, default=list(_SETS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plain", action="store_true", help="only each fault's first size")
    parser.add_argument("--healthy", action="store_true", help="no faults, for false alarms")
    parser.add_argument("--requests", type=int, default=3_000_000, help="0 leaves serving out")
    parser.add_argument("--one-step", type=int, default=3, help="runs of each such fault, or 0")
    parser.add_argument("--eager", action="store_true", help="no compiled one-step faults")
    parser.add_argument("--text", type=Path, help="to train on, instead of Python's help pages")
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--keep", type=Path, help="a folder for the server's data, to backtest on")
    options = parser.parse_args()
    _quieten()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(exist_ok=True)
        process, server = local_server.start(folder / "data", folder / "log", ports=(0, 0))
        try:
            client = layerwatch.Client(server.url)
            runs = {name: _train(name, server.ingest, options) for name in options.sets}
            (folder / "runs.pickle").write_bytes(pickle.dumps(runs))
            ours = {name: _alarms(client, own) for name, own in runs.items()}
            if options.one_step:
                _one_step_faults(server.ingest, client, options)
            if options.requests:
                _serve(serving.Service(server.ingest, client, options.seed), options.requests)
            assert not client.health()["rule_errors"], client.health()
        finally:
            process.terminate()
            process.wait()
        with open_folder(folder / "data") as stores:
            fixed = {
                f"fixed thresholds, {name}": {
                    c: thresholds.alarms(stores, run) for c, run in own.items()
                }
                for name, own in runs.items()
            }
    if ours:
        print("", *report.summary(ours | fixed), "", sep="\n")
    if faulty := {n: own for n, own in ours.items() if any(c.onset is not None for c in own)}:
        print(*report.smallest_caught(faulty), "", sep="\n")
    for results in ours.values():
        print(*report.mistakes(results), sep="\n")


def _quieten() -> None:
    torch.set_num_threads(1)
    getLogger("layerwatch").setLevel("ERROR")


def _train(name: str, server: str, options: argparse.Namespace) -> dict[Case, str]:
    chosen = list(cases(_SETS[name], options.seed, not options.plain))
    chosen = [case for case in chosen if case.onset is None or not options.healthy]
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(options.processes, context) as pool:
        runs = pool.map(partial(Case.train, server=server, text=options.text), chosen)
        done = zip(chosen, track(runs, name, len(chosen)), strict=True)
        return {case: run for case, run in done if run is not None}


def _one_step_faults(server: str, client: layerwatch.Client, options: argparse.Namespace) -> None:
    compiled = [False] if options.eager else [False, True]
    chosen = list(one_step.cases(options.seed, options.one_step, compiled))
    chosen = [case for case in chosen if case.fault is None or not options.healthy]
    with ProcessPoolExecutor(options.processes, multiprocessing.get_context("fork")) as pool:
        runs = pool.map(partial(one_step.OneStep.train, server=server, text=options.text), chosen)
        done = zip(chosen, track(runs, "one step", len(chosen)), strict=True)
        outcomes = {c: one_step.outcome(client.alerts(run[0]), *run[1:]) for c, run in done if run}
    print(*one_step.summary(outcomes, report.share), "", sep="\n", flush=True)


def _alarms(client: layerwatch.Client, runs: dict[Case, str]) -> report.Results:
    return {
        case: [(a["step"], a["layer"]) for a in client.alerts(run) if a["severity"] != "info"]
        for case, run in runs.items()
    }


def _serve(service: serving.Service, requests: int) -> None:
    print("| fault in serving | own baseline | reference run |\n|---|---|---|")
    for name in serving.FAULTS:
        results = [service.catches(name, baseline) for baseline in (None, service.training)]
        cells = [f"names request {miss:+d}" if caught else "missed" for caught, miss in results]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    delays = service.delays(20)
    print(f"record to alert: {statistics.median(delays):.3f} s median, {max(delays):.3f} s at most")
    alarms = service.false_alarms(requests)
    print(f"{len(alarms)} false alarms in {requests:,} healthy, augmented requests", flush=True)
    for alert in alarms:
        print(" ", alert["message"])


if __name__ == "__main__":
    main()
