"""Real server processes."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

import layerwatch
from layerwatch_proto import owner_token
from layerwatch_server._store.access import AccessStore
from tests.support.forked import ServerProcess
from tests.support.ports import free_port

# How often the server looks for a changed file, for runs to thin, and for an outage of its store.
_SHORT_INTERVALS = {
    "_config._POLL_SECONDS": 0.1,
    "_upkeep.worker._RETENTION_SECONDS": 0.5,
    "_upkeep.watchdog._SECONDS": 0.25,
}


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def serve_arguments(data, port=0, ingest_port=0):
    return ["serve", "--data", data, "--port", port, "--ingest-port", ingest_port]


def command(program, *arguments, code=0, **options):
    """Run `layerwatch` or `layerwatch_server`."""
    if program == "layerwatch_server" and not options:
        result = _run_forked(arguments)
    else:
        words = [sys.executable, "-m", program, *map(str, arguments)]
        result = subprocess.run(words, capture_output=True, text=True, timeout=200, **options)
    assert result.returncode == code, result.stdout + result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return result


def refusal_to_start(data, *flags, **ports):
    """The one line with which `serve` exits."""
    result = command("layerwatch_server", *serve_arguments(data, **ports), *flags, code=1)
    (line,) = result.stderr.splitlines()
    return line


def _run_forked(arguments):
    with tempfile.TemporaryDirectory() as folder:
        outputs = Path(folder, "stdout"), Path(folder, "stderr")
        process = ServerProcess(arguments, *outputs)
        try:
            code = process.wait(200)
        finally:
            process.kill()
        return subprocess.CompletedProcess(process.args, code, *(f.read_text() for f in outputs))


def require(is_there, what):
    """A user's machine may lack it. CI may not."""
    if not is_there:
        assert not os.environ.get("CI"), f"CI needs {what}"
        pytest.skip(f"needs {what}")


def require_program(name):
    path = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    require(path, name)
    return path


def shared_server(data, **options):
    """For a fixture that many tests use. Afterwards it must have met no error."""
    shared = Server(data, **options).start()
    yield shared
    health = shared.client.health()
    assert shared.stop() == 0
    assert (health["store_error"], health["rule_errors"]) == (None, {})
    assert not re.search("Traceback|Warning", shared.log.read_text())


class Server:
    """A server process, which keeps its ports over a restart.

    It has `--no-auth`, so that plain sockets reach it, unless it has `--auth` or `is_private`.
    """

    def __init__(self, data, config=None, flags=(), is_private=False):
        self.is_private = is_private
        self.flags = list(flags)
        self.constants = dict(_SHORT_INTERVALS)
        self.config = config
        self.data = data
        self.log = data.with_suffix(".log")
        self.port, self.ingest_port = free_port(), free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.address = f"tcp://127.0.0.1:{self.ingest_port}"
        self.client = layerwatch.Client(self.url)
        self.process = None

    def start(self):
        arguments = serve_arguments(self.data, self.port, self.ingest_port)
        arguments += ["--config", self.config] if self.config else []
        arguments += [] if self.is_private or "--auth" in self.flags else ["--no-auth"]
        self.process = ServerProcess(arguments + self.flags, self.log, self.log, self.constants)
        wait_for(self._is_up)
        return self

    def stop(self, how=signal.SIGTERM):
        if self.process is not None and self.process.poll() is None:
            self.process.send_signal(how)
            self.process.send_signal(signal.SIGCONT)
        return self.process and self.process.wait(30)

    def sql_processes(self):
        found = []
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.Error):
                found += [child] * ("layerwatch_server._store.sql.child" in child.cmdline())
        return found

    def configure(self, text):
        """Before the start. Later calls take a moment to apply."""
        self.config = self.data.with_suffix(".toml")
        # In one step, so that the server never reads it half written.
        (draft := self.data.with_suffix(".draft")).write_text(text)
        draft.replace(self.config)
        return self

    def reconfigure(self, text):
        """Change a running server's file, and wait until that is in force."""
        before = self.log.read_text().count(" applied ")
        self.configure(text)
        wait_for(lambda: self.log.read_text().count(" applied ") > before)

    def token(self, role, *projects, user=None):
        with closing(AccessStore(self.data)) as store:
            return store.create(projects, role, user, time.time())[0]

    @property
    def owner_token(self):
        return owner_token.find_or_create() if self.is_private else None

    def _is_up(self):
        assert self.process.poll() is None, self.log.read_text()
        note = self.data / "server.json"
        is_ours = note.exists() and json.loads(note.read_text())["pid"] == self.process.pid
        return is_ours and self.client.health()
