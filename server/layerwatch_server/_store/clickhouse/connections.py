"""Clients of one database, lent to one thread at a time."""

import logging
import time
from collections import deque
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
# Too many queries, a timeout, the network, memory, a read-only table, too many parts, a shard
# that is down, no quorum, and Keeper. All may pass.
_PASSING_CODES = {202, 209, 210, 241, 242, 252, 279, 285, 286, 289, 319, 999}
# A replica that lags refuses to answer, and the next try may reach another.
_LAGGING, _PAUSES = 289, (0.05, 0.1, 0.2, 0.5, 1.0)
_PING_SECONDS, _ANSWER_SECONDS, _UPKEEP_SECONDS = 5, 60, 3600

# Their warnings would repeat, for each retry, what the server's log says once.
for _name in ("clickhouse_connect", "urllib3"):
    logging.getLogger(_name).setLevel(logging.ERROR)


class ConnectionPool:
    """Runs statements on one ClickHouse database. Any thread may use it."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._is_embedded = address.arguments["interface"] == "chdb"
        self._idle: dict[int, deque[Client]] = {
            seconds: deque() for seconds in (_PING_SECONDS, _ANSWER_SECONDS, _UPKEEP_SECONDS)
        }
        self._outage: str | None = None

    def table(self, name: str) -> str:
        return f"`{self.address.database}`.{name}"

    def ping(self) -> None:
        """After an outage, all else fails at once until this succeeds."""
        try:
            with self._client(_PING_SECONDS) as client:
                # This reaches every shard.
                client.command(f"SELECT count() FROM {self.table('about')}")
        except StoreError as error:
            self._outage = str(error)
            raise OutageError(self._outage) from error
        self._outage = None

    def command(self, statement: str) -> None:
        with self._client(_UPKEEP_SECONDS) as client:
            client.command(statement)

    def select(self, statement: str) -> pa.Table:
        with self._client(_ANSWER_SECONDS) as client:
            for pause in _PAUSES:
                try:
                    return _select(client, statement)
                except DatabaseError as error:
                    if error.code != _LAGGING:
                        raise
                time.sleep(pause)
            return _select(client, statement)

    def insert(self, table: str, rows: pa.Table) -> None:
        with self._client(_ANSWER_SECONDS) as client:
            client.insert_arrow(self.table(table), rows)

    def close(self) -> None:
        for idle in self._idle.values():
            while idle:
                idle.pop().close()

    @contextmanager
    def _client(self, seconds: int) -> Iterator[Client]:
        if self._outage is not None and seconds != _PING_SECONDS:
            raise OutageError(self._outage)
        try:
            client = self._borrow(seconds)
            try:
                yield client
            finally:
                self._idle[seconds].append(client)
        except (ClickHouseError, HTTPError, pa.ArrowException, OSError) as error:
            cause = f"{self.address.place}: {' '.join(str(error).split())[:400]}"
            raise (OutageError if _may_pass(error) else StoreError)(cause) from error

    def _borrow(self, seconds: int) -> Client:
        with suppress(IndexError):
            return self._idle[seconds].pop()
        arguments: dict[str, Any] = dict(self.address.arguments)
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


def _select(client: Client, statement: str) -> pa.Table:
    """On some servers, `query_arrow` would take histograms' bytes for text."""
    return pa.ipc.open_file(client.raw_query(statement, fmt="Arrow")).read_all()


def _may_pass(error: Exception) -> bool:
    if isinstance(error, OperationalError | HTTPError):
        return True
    # One without a code is not ClickHouse's, but a proxy's.
    return isinstance(error, DatabaseError) and error.code in (None, *_PASSING_CODES)
