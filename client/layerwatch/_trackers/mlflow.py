"""MLflow, through a process of its own.

Its client retries for minutes, and draws the pauses from Python's global generator, which would
change the training's random numbers.
"""

import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from layerwatch._trackers.summary import Summary
from layerwatch._trackers.tracker import OnError, OnLink
from layerwatch_proto.messages import AlertNote

_PROGRAM = Path(__file__).with_name("mlflow_process.py")
_IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2", "MLFLOW_HTTP_REQUEST_TIMEOUT": "20"}
# MLflow refuses a longer tag.
_TAG_CHARS = 5000


class RunInfo(NamedTuple):
    """Which of MLflow's runs is meant."""

    run_id: str
    experiment_id: str


class Mlflow:
    """A `Tracker` for one MLflow run, by default the active one."""

    def __init__(self, run: RunInfo | None = None, uri: str | None = None) -> None:
        self._run, self._uri = run or _active(), uri
        self._process: subprocess.Popen[str] | None = None
        self._reader: threading.Thread | None = None

    def open(self, on_link: OnLink, on_error: OnError) -> bool:
        if (run := self._run or _active()) is None:
            return False
        uri = self._uri or sys.modules["mlflow"].get_tracking_uri()
        on_link(_link(uri, run))
        pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", _PROGRAM],
            env=os.environ | _IMPATIENT,
            stderr=subprocess.DEVNULL,
            encoding="utf-8",
            start_new_session=True,
            **pipes,
        )
        # Not among its arguments, which others can read: the address may hold a password.
        self._send(run_id=run.run_id, uri=uri)
        arguments = (process, on_error)
        self._reader = threading.Thread(None, _read, "layerwatch-mlflow", arguments, daemon=True)
        self._reader.start()
        return True

    def link(self, run_id: str, url: str | None) -> None:
        self._send(tags={"run_id": run_id} | ({"url": url} if url else {}))

    def alert(self, note: AlertNote) -> None:
        text = f"{note.severity} {note.rule}: {note.message}"
        self._send(tags={f"alert.{note.id}": text[:_TAG_CHARS]})

    def summarize(self, summary: Summary) -> None:
        self._send(tags=summary.layers, metrics=summary.numbers, step=summary.step)

    def close(self) -> None:
        if self._reader is not None:
            # A forked child may hold the pipe open, so closing it would not do.
            self._send()
            self._reader.join()

    def _send(self, **message: object) -> None:
        if self._process is not None and self._process.stdin is not None:
            print(json.dumps(message), file=self._process.stdin, flush=True)


def _read(process: subprocess.Popen[str], on_error: OnError) -> None:
    for line in process.stdout or ():
        on_error(json.loads(line))
    with suppress(OSError), process:
        if process.wait():
            on_error("the process that speaks to it has failed")


def _link(uri: str, run: RunInfo) -> str:
    """A run in a local store has no page, but only its id."""
    url = urlsplit(uri)
    if url.scheme not in ("http", "https"):
        return run.run_id
    server = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path.rstrip('/')}"
    return f"{server}/#/experiments/{run.experiment_id}/runs/{run.run_id}"


def _active() -> RunInfo | None:
    """MLflow keeps an active run for each thread, and publishes only the caller's."""
    if (fluent := sys.modules.get("mlflow.tracking.fluent")) is None:
        return None
    run = fluent.active_run() or vars(fluent).get("_get_latest_active_run", lambda: None)()
    return None if run is None else RunInfo(run.info.run_id, run.info.experiment_id)
