"""Clients of one database, lent to one thread at a time."""

import logging
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import clickhouse_connect
import pyarrow as pa
from clickhouse_connect.driver.client import Client
from clickhouse_connect.driver.exceptions import ClickHouseError, DatabaseError, OperationalError
from urllib3.exceptions import HTTPError

from layerwatch_server._store.clickhouse.address import Address
from layerwatch_server._store.records import OutageError, StoreError

_SETTINGS = {
    # An insert is on disk when it returns. One that is repeated is left to the reads, since a
    # server that took it for a duplicate would also drop rows that were deleted and come again.
    "async_insert": 0,
    "insert_deduplicate": 0,
    "optimize_on_insert": 0,
    "max_partitions_per_insert_block": 0,
    "output_format_arrow_string_as_string": 0,
    # The key does the filtering, and a second round of reading only adds time.
    "optimize_move_to_prewhere": 0,
    # A list of all of a run's series.
    "max_query_size": 4 << 20,
}
_IN_A_CLUSTER = {
    # A majority of a shard's replicas has each insert, and no other replica answers a read.
    "distributed_foreground_insert": 1,
    "insert_quorum": "auto",
    "insert_quorum_parallel": 0,
    "select_sequential_consistency": 1,
}
# The transfer is in memory.
_EMBEDDED = {"output_format_arrow_compression_method": "none"}
# These may all pass.
_PASSING_CODES = {
    32: "ATTEMPT_TO_READ_AFTER_EOF",
    159: "TIMEOUT_EXCEEDED",
    164: "READONLY",
    202: "TOO_MANY_SIMULTANEOUS_QUERIES",
    209: "SOCKET_TIMEOUT",
    210: "NETWORK_ERROR",
    236: "ABORTED",
    241: "MEMORY_LIMIT_EXCEEDED",
    242: "TABLE_IS_READ_ONLY",
    243: "NOT_ENOUGH_SPACE",
    252: "TOO_MANY_PARTS",
    279: "ALL_CONNECTION_TRIES_FAILED",
    285: "TOO_FEW_LIVE_REPLICAS",
    286: "UNSATISFIED_QUORUM_FOR_PREVIOUS_WRITE",
    289: "REPLICA_IS_NOT_IN_QUORUM",
    319: "UNKNOWN_STATUS_OF_INSERT",
    394: "QUERY_WAS_CANCELLED",
    667: "NOT_INITIALIZED",
    999: "KEEPER_EXCEPTION",
}
# A replica that lags refuses to answer, and the next try may reach another.
_LAGGING, _PAUSES = 289, (0.05, 0.1, 0.2, 0.5, 1.0)
_ANY_REPLICA = {"prefer_localhost_replica": 0, "load_balancing": "random"}
_PING_SECONDS, _ANSWER_SECONDS, _UPKEEP_SECONDS = 5, 60, 3600

# Their warnings would repeat, for each retry, what the server's log says once.
for _name in ("clickhouse_connect", "urllib3"):
    logging.getLogger(_name).setLevel(logging.ERROR)


class ConnectionPool:
    """Runs statements on one ClickHouse database. Any thread may use it."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._is_embedded = address.arguments["interface"] == "chdb"
        # By the host's place in the address, and by how long an answer may take.
        self._idle: defaultdict[tuple[int, int], deque[Client]] = defaultdict(deque)
        self._host = 0
        self._outage: str | None = None

    def table(self, name: str) -> str:
        return f"`{self.address.database}`.{name}"

    def ping(self) -> None:
        """After an outage, all else fails at once until this succeeds."""
        for left in reversed(range(len(self.address.hosts))):
            try:
                with self._client(_PING_SECONDS) as client:
                    # This reaches every shard.
                    client.command(f"SELECT count() FROM {self.table('about')}")
                break
            except StoreError as error:
                if not left:
                    self._outage = str(error)
                    raise OutageError(self._outage) from error
        self._outage = None

    def command(self, statement: str) -> None:
        with self._client(_UPKEEP_SECONDS) as client:
            client.command(statement)

    def select(self, statement: str) -> pa.Table:
        with self._client(_ANSWER_SECONDS) as client:
            settings: dict[str, Any] = {}
            for pause in _PAUSES:
                try:
                    return _select(client, statement, settings)
                except DatabaseError as error:
                    if error.code != _LAGGING:
                        raise
                time.sleep(pause)
                settings = _ANY_REPLICA
            return _select(client, statement, settings)

    def insert(self, table: str, rows: pa.Table) -> None:
        with self._client(_ANSWER_SECONDS) as client:
            client.insert_arrow(self.table(table), rows)

    def close(self) -> None:
        for idle in list(self._idle.values()):
            while idle:
                idle.pop().close()

    @contextmanager
    def _client(self, seconds: int) -> Iterator[Client]:
        if self._outage is not None and seconds != _PING_SECONDS:
            raise OutageError(self._outage)
        host = self._host
        try:
            host, client = self._borrow(seconds)
            try:
                yield client
            finally:
                self._idle[host, seconds].append(client)
        except (ClickHouseError, HTTPError, pa.ArrowException, OSError) as error:
            if _may_pass(error) and host == self._host:
                self._host = (host + 1) % len(self.address.hosts)
            cause = f"{self.address.place}: {' '.join(str(error).split())[:400]}"
            raise (OutageError if _may_pass(error) else StoreError)(cause) from error

    def _borrow(self, seconds: int) -> tuple[int, Client]:
        """From the host in use, or else the next that answers."""
        count = len(self.address.hosts)
        *firsts, last = [(self._host + each) % count for each in range(count)]
        for host in firsts:
            with suppress(OperationalError, HTTPError):
                client, self._host = self._connect(host, seconds), host
                return host, client
        client, self._host = self._connect(last, seconds), last
        return last, client

    def _connect(self, host: int, seconds: int) -> Client:
        with suppress(IndexError):
            return self._idle[host, seconds].pop()
        arguments: dict[str, Any] = self.address.arguments | self.address.hosts[host]
        settings = _SETTINGS | (_IN_A_CLUSTER if self.address.cluster else {})
        if self._is_embedded:
            settings |= _EMBEDDED
            # Merges share the server's cores, and can wait. This takes CAP_SYS_NICE to have effect.
            arguments["chdb_options"] = {"os_threads_nice_value_merge_mutate": 10}
        else:
            arguments |= {"connect_timeout": _PING_SECONDS, "send_receive_timeout": seconds}
            arguments |= {"autogenerate_session_id": False, "query_retries": 0}
        client = clickhouse_connect.get_client(settings=settings, **arguments)
        # From 26.2 on, this outranks `insert_deduplicate`.
        if "deduplicate_insert" in client.server_settings:
            client.set_client_setting("deduplicate_insert", "disable")
        return client


def _select(client: Client, statement: str, settings: dict[str, Any]) -> pa.Table:
    """On some servers, `query_arrow` would take histograms' bytes for text."""
    return pa.ipc.open_file(client.raw_query(statement, settings=settings, fmt="Arrow")).read_all()


def _may_pass(error: Exception) -> bool:
    if isinstance(error, OperationalError | HTTPError):
        return True
    # One without a code is not ClickHouse's, but a proxy's.
    return isinstance(error, DatabaseError) and error.code in (None, *_PASSING_CODES)
