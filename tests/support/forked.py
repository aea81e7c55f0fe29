"""Runs `layerwatch-server` in a process that is forked with the server's imports already done.

Those imports take over a second, which is most of a start, and the tests start the server and its
commands hundreds of times. The process is otherwise a real one, with its own signals and limits.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
from contextlib import suppress
from unittest import mock

# A system's libraries may not survive a fork elsewhere.
_CONTEXT = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
# Each child imports the main module again, which is pytest's.
_CONTEXT.set_forkserver_preload(
    [
        "layerwatch_server._cli",
        "layerwatch_server._serve",
        "clickhouse_connect",
        "pytest",
        "unittest.mock",
    ]
)


class ServerProcess:
    """As much of `subprocess.Popen` as the tests use. It appends its output to two files.

    `constants` replaces some of the server's, by their dotted paths, as to shorten its intervals.
    """

    def __init__(self, arguments, stdout, stderr, constants=()):
        self.args = ["layerwatch-server", *map(str, arguments)]
        stdout.touch()
        stderr.touch()
        facts = (self.args, dict(os.environ), stdout, stderr, dict(constants))
        self._process = _CONTEXT.Process(target=_main, args=facts, daemon=True)
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _main(arguments, environment, stdout, stderr, constants):
    from layerwatch_server._cli import main

    for descriptor, path in ((1, stdout), (2, stderr)):
        with path.open("ab") as file:
            os.dup2(file.fileno(), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    for path, value in constants.items():
        mock.patch(f"layerwatch_server.{path}", value).start()
    sys.argv = arguments
    main()
