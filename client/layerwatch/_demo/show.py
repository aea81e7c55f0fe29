"""Starts a server, trains, and prints what comes back over HTTP."""

import contextlib
import os
import signal
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

import layerwatch
from layerwatch import _local_server
from layerwatch._demo.training import FAULT_STEP, RUNS, STEPS, Trained, train

# Each column's heading, and the kind, tensor and field that it shows.
_COLUMNS = {
    "out mean": ("output", "0", "mean"),
    "out std": ("output", "0", "std"),
    "zeros": ("output", "0", "zeros"),
    "NaN": ("output", "0", "nans"),
    "inf": ("output", "0", "infs"),
    "grad l2": ("grad_output", "0", "l2"),
    "update ratio": ("update", "weight", "ratio"),
}


def run_demo() -> None:
    console = Console(highlight=False)
    # These would make the runs one, and the server must stop however the demo does.
    os.environ.pop("LAYERWATCH_RUN_ID", None)
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="layerwatch-demo-") as folder:
        process, server = _local_server.start(Path(folder, "data"), Path(folder, "server.log"))
        try:
            console.print(f"Started a server at {server.url}")
            runs = _train_all(console, server.ingest)
            with layerwatch.Client(server.url) as client:
                _report(console, client, runs)
            if sys.stdout.isatty():
                console.print("The server stays up until you press Ctrl-C.")
                with contextlib.suppress(KeyboardInterrupt):
                    process.wait()
            else:
                console.print(
                    "The server has stopped. On a terminal, it stays up for you to query."
                )
        finally:
            process.terminate()
            process.wait()


def _train_all(console: Console, address: str) -> dict[str, Trained]:
    runs = {}
    with Progress(console=console) as progress:
        for name in RUNS:
            task = progress.add_task(f"Training the {name} network", total=STEPS)
            runs[name] = train(name, address, partial(progress.advance, task))
    return runs


def _report(console: Console, client: layerwatch.Client, runs: dict[str, Trained]) -> None:
    for name, run in runs.items():
        if RUNS[name]:
            console.print(f"\nIn the {name} run, {RUNS[name]} at step {FAULT_STEP}.")
        title = f"{name}, at step {FAULT_STEP} (final held-out accuracy {run.accuracy:.1%})"
        console.print("", _layer_table(client, run.run_id, title))
        alerts = client.alerts(run.run_id)
        for alert in alerts:
            origin = {"": ", input", None: ""}.get(alert["layer"], f", layer {alert['layer']}")
            heading = f"ALERT {alert['severity']}, {alert['rule']}{origin}: "
            console.print(Text.assemble((heading, "bold red"), alert["message"]))
        if not alerts:
            console.print("No alerts.", style="green")
    query = f"{client.url}/api/v1/runs/{runs['faulty'].run_id}/records?layer=compress&kind=output"
    console.print(f"\nTry:\n  curl '{query}&histograms=false'\n", soft_wrap=True)


def _layer_table(client: layerwatch.Client, run_id: str, title: str) -> Table:
    records = client.records(run_id, phase="train", min_step=FAULT_STEP, max_step=FAULT_STEP)
    by_series = {(record["layer"], record["kind"], record["tensor"]): record for record in records}
    table = Table("layer", title=title, title_justify="left", box=None, pad_edge=False)
    for heading in _COLUMNS:
        table.add_column(heading, justify="right")
    for layer in client.layers(run_id)[1:]:
        cells = []
        for kind, tensor, field in _COLUMNS.values():
            record = by_series.get((layer["name"], kind, tensor))
            cells.append("" if record is None else _cell(record, field))
        table.add_row(layer["name"], *cells)
    return table


def _cell(record: dict[str, Any], field: str) -> str:
    if field in ("zeros", "nans", "infs"):
        return f"{record[field] / record['numel']:.0%}"
    return "NaN" if record["nans"] or record[field] is None else f"{record[field]:.3g}"
