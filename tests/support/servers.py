"""Real server processes."""

import json
import signal
import socket
import subprocess
import sys
import time

import layerwatch


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def serve_command(data, port=0, ingest_port=0):
    flags = ["--data", data, "--port", port, "--ingest-port", ingest_port]
    return [sys.executable, "-m", "layerwatch_server", "serve", *map(str, flags)]


class Server:
    """It keeps its ports over a restart."""

    def __init__(self, data, config=None):
        self.config = config
        self.data = data
        self.log = data.with_suffix(".log")
        self.port, self.ingest_port = free_port(), free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.address = f"tcp://127.0.0.1:{self.ingest_port}"
        self.client = layerwatch.Client(self.url)
        self.process = None

    def start(self, **options):
        with self.log.open("ab") as log:
            command = serve_command(self.data, self.port, self.ingest_port)
            command += ["--config", str(self.config)] if self.config else []
            self.process = subprocess.Popen(command, stdout=log, stderr=log, **options)
        wait_for(self._is_up)
        return self

    def stop(self, how=signal.SIGTERM):
        if self.process is not None and self.process.poll() is None:
            self.process.send_signal(how)
            self.process.send_signal(signal.SIGCONT)
        return self.process and self.process.wait(30)

    def _is_up(self):
        assert self.process.poll() is None, self.log.read_text()
        note = self.data / "server.json"
        is_ours = note.exists() and json.loads(note.read_text())["pid"] == self.process.pid
        return is_ours and self.client.health()
