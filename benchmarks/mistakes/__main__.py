"""Trains other projects' models, rightly and wrongly, and scores a real server's alerts."""

import argparse
import logging
import multiprocessing
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import datasets
import torch
import transformers
from rich.progress import track

import layerwatch
from benchmarks.detection.report import share
from benchmarks.mistakes.catalogue import SETUPS, Setup, is_named, warnings_in
from layerwatch._transport import local_server


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the set-ups' names")
    parser.add_argument("--tuning", action="store_true", help="leave out those that are held out")
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--keep", type=Path, help="a folder for the server's data, to backtest on")
    parser.add_argument("--verbose", action="store_true", help="print every alert")
    options = parser.parse_args()
    names = [
        name
        for name, setup in SETUPS.items()
        if any(part in name for part in options.only) and not (options.tuning and setup.is_held_out)
    ]
    _quieten()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(exist_ok=True)
        process, server = local_server.start(folder / "data", folder / "log", ports=(0, 0))
        try:
            with ProcessPoolExecutor(
                options.processes, multiprocessing.get_context("fork")
            ) as pool:
                runs = pool.map(partial(_train, seed=options.seed, server=server.ingest), names)
                done = list(zip(names, track(runs, "Training", len(names)), strict=True))
            client = layerwatch.Client(server.url)
            results = {SETUPS[name]: client.alerts(run) for name, run in done}
            assert not client.health()["rule_errors"], client.health()
        finally:
            process.terminate()
            process.wait()
    _report(results, options.verbose)


def _quieten() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.disable(logging.WARNING)


def _train(name: str, seed: int, server: str) -> str:
    return SETUPS[name].run(seed, server=server)


def _report(results: dict[Setup, list[dict]], is_verbose: bool) -> None:
    print("| | tuning stacks | held-out stacks | all |\n|---|---|---|---|")
    named = {s: is_named(s, alerts) for s, alerts in results.items() if s.rule}
    leads = {s: any(a["rule"] == s.rule for a in warnings_in(results[s])) for s in named}
    warned = {s: bool(warnings_in(alerts)) for s, alerts in results.items() if not s.rule}
    rows = {
        "mistakes with a warning that names the cause": named,
        "the same, as the alert's first finding": leads,
        "healthy set-ups with a warning": warned,
    }
    for title, own in rows.items():
        groups = (
            [x for s, x in own.items() if s.is_held_out in held]
            for held in ([False], [True], [False, True])
        )
        print(f"| {title} | {' | '.join(map(share, groups))} |")
    for setup, alerts in results.items():
        is_wrong = warned.get(setup) or not leads.get(setup, True)
        if is_wrong or (is_verbose and alerts):
            print(f"\n{setup}{' (WRONG)' if is_wrong else ''}")
            for alert in alerts:
                print(
                    f"  {alert['severity']} {alert['rule']} at {alert['step']}: {alert['message']}"
                )


if __name__ == "__main__":
    main()
