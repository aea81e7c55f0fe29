"""Starts a server as a separate process, and finds the one that `server="local"` shares."""

import json
import os
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import suppress
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from urllib.parse import urlsplit

import filelock

from layerwatch._base.notices import one_line
from layerwatch._base.places import LOCAL, named_server, state_folder
from layerwatch_proto import extras, limits, loopback, owner_token, tickets

_START_SECONDS = 60.0
_SHARED = "server"
# They are meant for a shared server, and would open this one or lock its user out.
_SHARING = ("LAYERWATCH_AUTH", "LAYERWATCH_INSECURE", "LAYERWATCH_ALLOWED_HOST")
_announced: set[int] = set()


@dataclass(frozen=True)
class LocalServer:
    """Where this user's running server listens."""

    pid: int
    url: str
    ingest: str
    # One that an earlier release started, or its user with `--no-auth`, serves everyone.
    is_open: bool


def _ensure() -> LocalServer:
    folder = state_folder()
    folder.mkdir(0o700, parents=True, exist_ok=True)
    data = folder / _SHARED
    with filelock.FileLock(folder / "server.lock", mode=0o600):
        server = find(data)
        if server is None:
            process, server = start(data, folder / "server.log", detached=True)
            # Otherwise a stopped server would linger as a zombie for as long as the caller runs.
            threading.Thread(target=process.wait, name="layerwatch-reaper", daemon=True).start()
            # For a job that shares this folder and not the home folder, as in a container.
            with suppress(OSError):
                owner_token.save(folder, owner_token.find_or_create())
    return server


def ensure_quietly() -> LocalServer:
    """For a caller that tells the user itself."""
    server = _ensure()
    _announced.add(server.pid)
    return server


def ingest_address() -> str:
    """The address of this user's server, which is started if need be and outlives the caller."""
    server, data = _ensure(), state_folder() / _SHARED
    if server.pid not in _announced:
        _announced.add(server.pid)
        # The last is the copy in this folder, which is the server's in any home.
        token = None if server.is_open else next(reversed(owner_token.find_all()), None)
        reach = "Every user of this machine can use it until it is stopped. " * server.is_open
        print(
            f"layerwatch: local server at {tickets.link(server.url, None, token, sys.stderr)} "
            f"(ingest {server.ingest}), with data in {data}. {reach}"
            f"It keeps running; stop it with: kill {server.pid}",
            file=sys.stderr,
        )
    return server.ingest


def is_in_use() -> bool:
    """Whether this process's runs go there."""
    return bool(_announced) or named_server() == LOCAL


def find_shared() -> LocalServer | None:
    # A container's user may have no home.
    with suppress(RuntimeError):
        return find(state_folder() / _SHARED)
    return None


def find(data: Path) -> LocalServer | None:
    """The server that is running on this data folder. Its note may be stale, so it is asked."""
    try:
        note = json.loads((data / "server.json").read_bytes())
        # Not `Client`: a training process is better off without httpx and what that imports.
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{note['url']}/api/v1/health", timeout=10) as response:
            health = json.load(response)
        url = urlsplit(note["url"])
        # Anyone could have read the instance, and may have taken the port since.
        is_own = loopback.is_own_listener(url.hostname, url.port) is not False
        if is_own and health["instance"] == note["instance"]:
            return LocalServer(note["pid"], note["url"], note["ingest"], not health["auth"])
    except (OSError, ValueError, KeyError, HTTPException):
        pass
    return None


def start(
    data: Path,
    log: Path,
    *,
    detached: bool = False,
    ports: tuple[int, int] | None = None,
    store: str = "duckdb",
) -> tuple[subprocess.Popen[bytes], LocalServer]:
    """By default on the usual ports, or on free ones if those are taken, as on a shared machine."""
    extras.require("server", "a local server")
    usual = (limits.DEFAULT_HTTP_PORT, limits.DEFAULT_INGEST_PORT)
    deadline = time.monotonic() + _START_SECONDS
    environment = {name: value for name, value in os.environ.items() if name not in _SHARING}
    log.touch(0o600)
    log.chmod(0o600)
    # A port that looks free can be taken while the server loads, so the server itself tries it.
    for http, ingest in [ports] if ports else [usual, (0, 0)]:
        command = [sys.executable, "-P", "-m", "layerwatch_server", "serve", "--data", str(data)]
        command += ["--host", "127.0.0.1", "--port", str(http), "--ingest-port", str(ingest)]
        command += ["--store", store]
        with log.open("wb") as output:
            process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=detached,
            )
        if server := _once_up(process, data, deadline):
            return process, server
        if time.monotonic() >= deadline:
            break
    last_lines = log.read_text(errors="replace").splitlines()[-1:]
    raise RuntimeError(f"the local server did not start: {one_line(''.join(last_lines))} ({log})")


def _once_up(process: subprocess.Popen[bytes], data: Path, deadline: float) -> LocalServer | None:
    """None if it ended by itself, or was killed at the deadline."""
    while process.poll() is None and time.monotonic() < deadline:
        if server := find(data):
            return server
        time.sleep(0.05)
    process.kill()
    process.wait()
    return None
