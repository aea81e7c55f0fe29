"""Runs ingest and the API in one process, until a signal stops them."""

import gc
import ipaddress
import logging
import os
import resource
import secrets
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import uvicorn

from layerwatch_proto import owner_token, tickets
from layerwatch_server import _config
from layerwatch_server._access import Owner, TokenVerifier
from layerwatch_server._alerting.rule_registry import RuleRegistry
from layerwatch_server._alerting.workers.pool import WorkerPool, usual_workers
from layerwatch_server._alerting.workers.starter import Starter
from layerwatch_server._api.app import create_app
from layerwatch_server._api.origins import Origins, host_name
from layerwatch_server._delivery.dispatcher import Dispatcher
from layerwatch_server._errors import StartupError, address_error
from layerwatch_server._health import HealthState
from layerwatch_server._ingest.worker import IngestWorker
from layerwatch_server._reading.digests import Digests
from layerwatch_server._services import Services
from layerwatch_server._settings import ServerSettings
from layerwatch_server._store.access import AccessStore
from layerwatch_server._store.clickhouse.address import Address
from layerwatch_server._store.folder import announce, open_folder
from layerwatch_server._store.permissions import make_private
from layerwatch_server._upkeep.first_steps import look_up_first_steps
from layerwatch_server._upkeep.rollup_worker import rolling_up
from layerwatch_server._upkeep.watchdog import watching
from layerwatch_server._upkeep.worker import UpkeepWorker

logger = logging.getLogger("layerwatch_server")

_REQUESTS_GRACE_SECONDS = 3
# A query gives the interpreter up at each array, and by default waits 5 ms to get it back.
_SWITCH_SECONDS = 0.0005
# More than a usual request makes, so that few of those grow old.
_YOUNG_OBJECTS = 20_000


@dataclass(frozen=True)
class Options:
    """The flags of `layerwatch-server serve`."""

    data: Path
    host: str
    port: int
    ingest_port: int
    config: Path | None
    # None if neither `--auth` nor `--no-auth` is given.
    auth: bool | None
    insecure: bool
    allowed_hosts: Sequence[str]
    store: Address | None = None
    workers: int | None = None

    @property
    def access(self) -> Literal["private", "tokens", "open"]:
        if self.auth:
            return "tokens"
        return "private" if self.auth is None and not self.insecure else "open"


def serve(options: Options) -> None:
    instance, operator = secrets.token_hex(8), secrets.token_hex(32)
    _prepare_process()
    with ExitStack() as stack:
        starter = stack.enter_context(closing(Starter()))
        starter.fork()
        address = _resolve(options.host)
        origins = _origins(options, ipaddress.ip_address(address).is_loopback)
        owner = _owner() if options.access == "private" else None
        stores = stack.enter_context(open_folder(options.data, options.store))
        access_store = stack.enter_context(closing(AccessStore(options.data)))
        make_private(options.data)
        verifier = TokenVerifier(access_store, options.access != "open", owner)
        http = stack.enter_context(_listen(address, options.port))
        alerting = (RuleRegistry(stores.control), Dispatcher(stores.control))
        port = http.getsockname()[1]
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        is_everywhere = ipaddress.ip_address(address).is_unspecified
        linked = f"http://{socket.gethostname()}:{port}" if is_everywhere else url
        services = Services(stores, verifier, *alerting, ServerSettings(), HealthState(), linked)
        stack.enter_context(_config.following(options.config, services))
        stack.enter_context(watching(stores.records, services.health))
        look_up_first_steps(stores)
        stack.enter_context(UpkeepWorker(services))
        stack.enter_context(rolling_up(stores, digests := Digests(stores)))
        pool = WorkerPool(starter, options.workers or usual_workers())
        ingest = stack.enter_context(IngestWorker(address, options.ingest_port, services, pool))
        app = create_app(services, ingest, digests, origins, instance, operator)
        config = uvicorn.Config(
            app,
            log_config=None,
            log_level="warning",
            timeout_graceful_shutdown=_REQUESTS_GRACE_SECONDS,
            # A ticket is checked against its connection, for which no header may stand in.
            proxy_headers=owner is None,
        )
        server = uvicorn.Server(config)
        app.state.is_stopping = lambda: server.should_exit
        # uvicorn raises a signal again once it has stopped, which would skip the last commit.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        note = {"pid": os.getpid(), "url": url, "ingest": ingest.address, "instance": instance}
        stack.enter_context(announce(options.data, note | {"operator": operator}))
        logger.info(
            "serving %s, ingesting on %s, with data in %s",
            *(url, ingest.address, options.data),
            extra={
                "auth": verifier.is_required,
                "store": options.store.place if options.store else "duckdb",
            },
        )
        if owner is not None:
            link = tickets.link(url, None, owner.token, sys.stderr)
            logger.info("private to %s: open %s or run `layerwatch open`", owner.name, link)
        if options.auth and all(token.revoked for token in verifier.store.all()):
            logger.warning("there is no token yet: make one with `layerwatch-server token create`")
        # A full collection would stop all threads to walk the libraries' objects, again and again.
        gc.freeze()
        server.run([http])
    logger.info("stopped")


def _owner() -> Owner:
    try:
        return Owner(owner_token.find_or_create())
    except OSError as error:
        raise StartupError(
            f"{error}: set LAYERWATCH_DIR to a folder of your own, or pass --auth or --no-auth"
        ) from None


def _prepare_process() -> None:
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.set_threshold(_YOUNG_OBJECTS)
    # Each rank holds a connection, and the usual limit is 1,024 files.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


def _origins(options: Options, is_loopback: bool) -> Origins:
    if not (is_loopback or options.auth or options.insecure):
        raise StartupError(
            f"--host {options.host!r} shares the server with the network: add --auth, "
            "or --insecure to let anyone there read and change every run"
        )
    if options.allowed_hosts and not (options.auth or options.insecure):
        raise StartupError(
            "--allowed-host shares the server with all who reach that name: add --auth, "
            "or --insecure to let them read and change every run"
        )
    for name in options.allowed_hosts:
        if not host_name(name):
            raise StartupError(f"--allowed-host takes a name such as lab.example.org, not {name!r}")
    public = frozenset(map(host_name, options.allowed_hosts))
    # A page that has rebound its name to a shared server still has no token.
    if options.auth and not is_loopback and not public:
        return Origins(public, None)
    own = ("localhost", options.host, socket.gethostname())
    return Origins(public, frozenset(filter(None, map(host_name, own))))


def _resolve(host: str) -> str:
    try:
        return str(socket.getaddrinfo(host, 0, _family(host), socket.SOCK_STREAM)[0][4][0])
    except (socket.gaierror, UnicodeError):
        raise StartupError(f"--host {host!r} is not an address or a known name") from None


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def _listen(host: str, port: int) -> socket.socket:
    try:
        listening = socket.create_server((host, port), family=_family(host), backlog=1024)
    except OSError as error:
        raise StartupError(address_error(host, port, "--port", error.errno)) from None
    # asyncio sets this only on sockets that it made. Without it, answers wait 40 ms for an ACK.
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listening
