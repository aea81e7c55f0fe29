"""`layerwatch doctor`: whether a job on this machine would be seen."""

import time
from collections.abc import Iterator
from contextlib import closing
from importlib.util import find_spec
from itertools import islice
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

from layerwatch._base import places
from layerwatch._cli import output
from layerwatch._cli.runs import find_run
from layerwatch._cli.show import coverage_lines
from layerwatch._query.client import Client
from layerwatch._query.http import Json, QueryError
from layerwatch._transport import leftovers, local_server
from layerwatch._transport.connection import Connection

_STYLES = {"ok": "green", "note": "yellow", "problem": "bold red"}
_ANSWER_SECONDS = 5.0


class Finding(NamedTuple):
    """The result of one of the doctor's checks."""

    check: str
    status: Literal["ok", "note", "problem"]
    detail: str


def doctor(
    url: str | None, token: str | None, server: str | None, run: str | None, is_json: bool
) -> bool:
    """Whether it found no problem."""
    address = places.server(server) if server else None
    if address == places.LOCAL and (local := local_server.find_shared()):
        url, address, token = url or local.url, local.ingest, None
    with output.waiting("Checking"):
        found = [*_of_server(url, token, address, run), *_of_kernels(), _of_spool()]
    if is_json:
        output.print_json([each._asdict() for each in found])
    for check, status, detail in () if is_json else found:
        output.say(output.styled(f"{status:8}", _STYLES[status]), f"{check:8}", detail)
    return all(each.status != "problem" for each in found)


def _of_server(
    url: str | None, token: str | None, address: str | None, run: str | None
) -> Iterator[Finding]:
    if address == places.LOCAL or (address == places.OFFLINE and not url):
        does = "starts a local server" if address == places.LOCAL else "only writes to the spool"
        yield Finding("server", "note", f"none is in use: a job {does}")
        return
    health = None
    try:
        with Client(url, token, timeout=_ANSWER_SECONDS) as client:
            health = client.health()
            yield _of_health(client.url, health)
            yield _of_token(client, health)
            yield from _of_coverage(client, run)
    except (QueryError, ValueError) as error:
        yield Finding("token" if health else "server", "problem", str(error))
    if address == places.OFFLINE:
        yield Finding("ingest", "note", "jobs are offline, and only write to the spool")
    elif address is not None:
        yield _of_ingest(address, token)
    elif health is not None:
        # A machine that only queries need not reach it.
        host = urlsplit(client.url).hostname or ""
        address = f"tcp://{f'[{host}]' if ':' in host else host}:{health['ingest_port']}"
        found = _of_ingest(address, token)
        hint = f"{found.detail}; a job needs LAYERWATCH_SERVER to send there"
        yield found if address == places.DEFAULT_SERVER else Finding("ingest", "note", hint)


def _of_health(url: str, health: Json) -> Finding:
    if health["store_error"]:
        return Finding("server", "problem", f"{url} is storing nothing: {health['store_error']}")
    for damage in health.get("damage", ()):
        return Finding("server", "problem", f"{url} has damaged records: {damage}")
    for name in ("config_error", "upkeep_error"):
        if health[name]:
            return Finding("server", "note", f"{url} answers, with {name}: {health[name]}")
    return Finding("server", "ok", f"{url} answers, with version {health['version']}")


def _of_token(client: Client, health: Json) -> Finding:
    if not health["auth"]:
        return Finding("token", "ok", "the server needs none, and serves every user who reaches it")
    me = client.me()
    if me["token"] == "owner":
        return Finding("token", "ok", f"the server is private to you, {me['user']}")
    detail = f"the role {me['role']} in {', '.join(me['projects'])}"
    if me["role"] == "read":
        return Finding("token", "note", f"{detail}: a job needs the role write")
    return Finding("token", "ok", detail)


def _of_coverage(client: Client, wanted: str | None) -> Iterator[Finding]:
    """Of that run, or else of the newest."""
    try:
        runs = [find_run(client, wanted, None)] if wanted else islice(client._runs(limit=1), 1)
        lines = [(run, line) for run in runs for line in coverage_lines(client.coverage(run["id"]))]
    except (QueryError, output.CommandError) as error:
        yield Finding("run", "problem" if wanted else "note", str(error))
        return
    for run, (is_working, line) in lines:
        yield Finding("run", "ok" if is_working else "note", f"{run['name']}: {line}")


def _of_ingest(address: str, token: str | None) -> Finding:
    """It shakes hands, and sends nothing."""
    deadline = time.monotonic() + _ANSWER_SECONDS
    with closing(Connection(address, token)) as connection:
        while not connection.refusal and (now := time.monotonic()) < deadline:
            connection.receive(now)
            if connection.has_shaken_hands:
                return Finding("ingest", "ok", f"{address} takes connections")
            time.sleep(0.02)
    cause = f"refuses: {connection.refusal}" if connection.refusal else "does not answer"
    return Finding("ingest", "problem", f"{address} {cause}")


def _of_kernels() -> Iterator[Finding]:
    if find_spec("torch") is None:
        yield Finding("kernel", "note", "none: torch is not installed, so this only queries")
        return
    import torch

    from layerwatch._kernels.choice import FUSED

    devices = [torch.device("cpu"), *[torch.device("cuda", 0)] * torch.cuda.is_available()]
    for device in devices:
        try:
            kernel = FUSED[device.type](device)
            # A kernel that has failed its self-check refuses to answer.
            kernel.scan(torch.ones(1, device=device))
            kernel.collect().wait()
            facts = f"{kernel.name} on {device.type}, with torch {torch.__version__}"
            yield Finding("kernel", "ok", facts)
        except Exception as error:
            yield Finding("kernel", "note", f"slower, plain torch on {device.type}: {error}")


def _of_spool() -> Finding:
    folder = places.spool_folder()
    found = leftovers.find(folder)
    for each in found:
        if each.fault:
            return Finding("spool", "problem", each.fault)
    if not (records := sum(file.records for each in found for file in each.spool.files)):
        return Finding("spool", "ok", f"nothing waits in {folder}")
    size = sum(each.spool.bytes for each in found)
    waiting = f"{records} records ({size / 1e6:.1f} MB) wait in {folder}"
    return Finding("spool", "note", f"{waiting}: `layerwatch sync` uploads them")
