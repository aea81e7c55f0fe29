"""`layerwatch sync`: uploads the spool. The server stores a batch once, however often it comes."""

import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from msgspec.structs import replace
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from layerwatch._base import places
from layerwatch._base.notices import one_line
from layerwatch._transport import leftovers, local_server
from layerwatch._transport.backlog import Backlog
from layerwatch._transport.connection import Connection
from layerwatch._transport.leftovers import Leftover
from layerwatch._transport.link import Link
from layerwatch_proto.messages import Hello, Welcome

_NO_ANSWER_SECONDS, _NO_PROGRESS_SECONDS = 10.0, 120.0


class _UploadError(Exception):
    """A stream stays in the spool. The text is the reason."""


class _NoAnswerError(_UploadError):
    """The server does not answer, so its other streams need not be tried."""


def sync_all(server: str | None, token: str | None, folder: Path | None) -> bool:
    """Whether all of it is now stored."""
    folder = folder or places.spool_folder()
    # A job script's offline setting is not meant for the upload.
    server = None if (server or "").strip() in ("", places.OFFLINE) else server
    try:
        server = server and places.server(server.strip())
    except ValueError as error:
        print(f"layerwatch: {one_line(error)}", file=sys.stderr)
        sys.exit(2)
    found, is_whole = leftovers.find(folder), True
    silent: set[str] = set()
    if not found:
        print(f"Nothing to upload: {folder} holds no records.")
    for each in found:
        address = server or (each.server != places.OFFLINE and each.server) or places.DEFAULT_SERVER
        label = each.stream if each.hello is None else _label(each.hello)
        try:
            if each.fault is not None:
                raise _UploadError(each.fault)
            if address in silent:
                raise _NoAnswerError(f"{address} does not answer")
            if outcome := _upload_with_bar(each, label, address, places.token(token)):
                print(f"{label}: {outcome}")
        except (_UploadError, ValueError, RuntimeError) as error:
            silent |= {address} if isinstance(error, _NoAnswerError) else set()
            print(f"layerwatch: {label} stays in the spool: {one_line(error)}", file=sys.stderr)
            is_whole = False
    return is_whole


def _label(hello: Hello) -> str:
    rank = f", rank {hello.rank}" if hello.rank or hello.world_size > 1 else ""
    return one_line(f"{hello.project}/{hello.name} ({hello.run}{rank})")


def _upload_with_bar(leftover: Leftover, label: str, address: str, token: str | None) -> str | None:
    spool = leftover.spool
    if leftover.hello is None:
        # Its process died before it had written anything whole.
        spool.release(0)
        return None
    if places.server(address) == places.LOCAL:
        address, token = local_server.ingest_address(), None
    records, size = sum(file.records for file in spool.files), spool.bytes
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(escape(label), total=size)
        with closing(Connection(address, token)) as connection:
            hello = replace(leftover.hello, relayed=True)
            other_id = _upload(
                leftover, hello, connection, lambda: bar.update(task, completed=size - spool.bytes)
            )
    return (
        f"{records} records are stored at {address}"
        + (f", under the id {one_line(other_id)}" if other_id else "")
        + ("; its job may still be running" if spool.growing else "")
    )


def _upload(
    leftover: Leftover, hello: Hello, connection: Connection, on_progress: Callable[[], None]
) -> str | None:
    """The run's id, if the server has given it another."""

    def warn(topic: str, message: str, about: str) -> None:
        if topic == "refused batch":
            print(f"layerwatch: {message}", file=sys.stderr)

    backlog = Backlog(hello.stream, leftover.spool, leftover.last_seq)
    welcomes: list[Welcome] = []
    link = Link(connection, hello, leftover.series, backlog, warn, welcomes.append)
    acknowledged, progressed_at = 0, time.monotonic()
    while not link.has_been_welcomed or backlog.acknowledged < backlog.last_seq:
        connection.socket.poll(100, connection.awaited_events)
        connection.receive(now := time.monotonic())
        link.exchange(now)
        if link.refusal is not None:
            raise _UploadError(f"{connection.address} refuses it: {link.refusal}")
        if backlog.acknowledged > acknowledged:
            acknowledged, progressed_at = backlog.acknowledged, now
            on_progress()
        if now - progressed_at > (
            _NO_PROGRESS_SECONDS if link.has_been_welcomed else _NO_ANSWER_SECONDS
        ):
            raise _NoAnswerError(
                f"{connection.address} does not answer: is `layerwatch-server serve` running there?"
            )
    return welcomes[-1].run
