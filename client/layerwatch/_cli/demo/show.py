"""Starts a server, fills it, says what it saw, and opens its dashboard."""

import contextlib
import os
import signal
import sys
import tempfile
from functools import partial
from pathlib import Path

from layerwatch._cli import dashboard, output
from layerwatch._cli.alerts import print_alert
from layerwatch._cli.demo import runs, table
from layerwatch._cli.show import show
from layerwatch._query.client import Client
from layerwatch._transport import local_server


def run_demo(stays: bool, is_compiled: bool) -> None:
    # These would make the runs one, and the server must stop however the demo does.
    os.environ.pop("LAYERWATCH_RUN_ID", None)
    os.environ.pop("LAYERWATCH_TOKEN", None)
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="layerwatch-demo-") as folder:
        process, server = local_server.start(Path(folder, "data"), Path(folder, "server.log"))
        try:
            output.say(f"Started a server at {server.url}")
            ids = fill(server.ingest, is_compiled)
            with Client(server.url) as client:
                _report(client, ids)
            if stays:
                _open_dashboard(client)
                with contextlib.suppress(KeyboardInterrupt):
                    process.wait()
            else:
                output.say("The server has stopped. `--stay` keeps its dashboard up.")
        finally:
            process.terminate()
            process.wait()


def fill(address: str, is_compiled: bool = False) -> dict[str, str]:
    """The runs' ids, by their names."""
    trained = {}
    with output.progress() as bar:
        for name in runs.TRAININGS:
            task = bar.add_task(f"Training the {name} network", total=runs.STEPS)
            trained[name] = runs.train(name, address, partial(bar.advance, task), is_compiled)
        task = bar.add_task("Serving the healthy one", total=runs.REQUESTS)
        service = runs.serve(trained["healthy"], address, partial(bar.advance, task))
        task = bar.add_task("Serving a table", total=table.REQUESTS)
        services = {"service": service, "table": table.serve(address, partial(bar.advance, task))}
    return {name: each.run_id for name, each in trained.items()} | services


def _report(client: Client, ids: dict[str, str]) -> None:
    stories = {
        name: story if step is None else f"{story} at step {step}"
        for name, (story, step) in runs.TRAININGS.items()
    }
    stories["service"] = " and ".join(f"request {n} {how}" for n, how in runs.ODD_REQUESTS.items())
    stories["table"] = f"`{table.COLUMN}` comes in grams from request {table.FAULT_REQUEST} on"
    for name in ("jolted", *(each for each in stories if each != "jolted")):
        output.say()
        output.say(output.styled(f"In the {name} run, {stories[name]}.", "bold"))
        if name == "jolted":
            show(client, ids[name], (), None, is_json=False)
        elif alerts := client.alerts(ids[name]):
            for alert in alerts:
                print_alert(alert)
        else:
            output.say("No alerts.")
    output.say()


def _open_dashboard(client: Client) -> None:
    output.say(f"Try: layerwatch diff healthy jolted --url {client.url}")
    link = output.styled(dashboard.link(client), "bold")
    output.say("The dashboard is at ", link, " until you press Ctrl-C.")
    dashboard.open_in_browser(client)
