"""Runs ingest and the API in one process, until a signal stops them."""

import logging
import os
import secrets
import signal
import socket
from contextlib import ExitStack
from pathlib import Path

import uvicorn

from layerwatch_server import _config
from layerwatch_server._alerting.rulebook import Rulebook
from layerwatch_server._api.app import create_app
from layerwatch_server._delivery.dispatch import Dispatch
from layerwatch_server._errors import StartupError, address_error
from layerwatch_server._ingest.health import IngestHealth
from layerwatch_server._ingest.listener import Listener
from layerwatch_server._store.folder import announce, open_folder

logger = logging.getLogger("layerwatch_server")

_REQUESTS_GRACE_SECONDS = 3


def serve(data: Path, host: str, port: int, ingest_port: int, config_file: Path | None) -> None:
    health, instance = IngestHealth(), secrets.token_hex(8)
    with ExitStack() as stack:
        stores = stack.enter_context(open_folder(data))
        http = stack.enter_context(_listen(host, port))
        address, port = http.getsockname()[:2]
        rulebook, dispatch = Rulebook(stores.control), Dispatch(stores.control)
        stack.enter_context(_config.following(config_file, rulebook, dispatch, health))
        app = create_app(stores, rulebook, dispatch, health, instance)
        config = uvicorn.Config(
            app,
            log_level="warning",
            timeout_graceful_shutdown=_REQUESTS_GRACE_SECONDS,
        )
        server = uvicorn.Server(config)
        app.state.is_stopping = lambda: server.should_exit
        # uvicorn raises a signal again once it has stopped, which would skip the last commit.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        listener = stack.enter_context(Listener(address, ingest_port, stores, rulebook, health))
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        note = {"pid": os.getpid(), "url": url, "ingest": listener.address, "instance": instance}
        stack.enter_context(announce(data, note))
        logger.info("serving %s, ingesting on %s, with data in %s", url, listener.address, data)
        server.run([http])
    logger.info("stopped")


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        address = socket.getaddrinfo(host, port, family, socket.SOCK_STREAM)[0][4]
        listening = socket.create_server(address, family=family, backlog=1024)
    except (socket.gaierror, UnicodeError):
        raise StartupError(f"--host {host!r} is not an address or a known name") from None
    except OSError as error:
        raise StartupError(address_error(host, port, "--port", error.errno)) from None
    # asyncio sets this only on sockets that it made. Without it, answers wait 40 ms for an ACK.
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listening
