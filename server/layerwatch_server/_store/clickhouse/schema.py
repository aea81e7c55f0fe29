"""The tables, on one server or replicated and sharded by run, and their migrations."""

from typing import NamedTuple

import pyarrow as pa

from layerwatch_server._errors import StartupError
from layerwatch_server._store.clickhouse.connections import ConnectionPool
from layerwatch_server._store.migrations import pending


class _Table(NamedTuple):
    """The definition of one table, for a single server or for a cluster."""

    name: str
    columns: str
    order: str
    sharding: str
    # Of rows with one key, the one with the greatest value here stays.
    version: str = ""
    partition: str = "tuple()"


_PLACE = """run Int32 CODEC(Delta, ZSTD), stream Int32 CODEC(ZSTD), seq Int64 CODEC(Delta, ZSTD),
    position Int32 CODEC(Delta, ZSTD), epoch Int32 CODEC(ZSTD), series UInt32 CODEC(Delta, ZSTD),
    step Int64 CODEC(Delta, ZSTD)"""
_BY_SEQ = "INDEX by_seq seq TYPE minmax GRANULARITY 8"
# Runs are numbered as they begin, so thinning old ones does not rewrite the parts of new ones.
_OLD_APART = "intDiv(run, 256)"

_TABLES = [
    _Table(
        "parts",
        f"""{_PLACE}, shard Int32 CODEC(ZSTD), shards Int32 CODEC(ZSTD),
            may_be_split Bool CODEC(ZSTD), time Float64 CODEC(Delta, ZSTD),
            numel Int64 CODEC(ZSTD), zeros Int64 CODEC(T64, ZSTD), nans Int64 CODEC(ZSTD),
            infs Int64 CODEC(ZSTD), mean Float64, spread Float64, min Float64 CODEC(ZSTD),
            max Float64 CODEC(ZSTD), abs_mean Float64, weight_l2 Float64,
            histogram String CODEC(ZSTD), {_BY_SEQ}""",
        "run, series, step, stream, seq, position, epoch",
        "run",
        partition=_OLD_APART,
    ),
    _Table(
        "sketches",
        f"{_PLACE}, sketch String CODEC(ZSTD), {_BY_SEQ}",
        "run, stream, step, seq, position, epoch",
        "run",
        partition=_OLD_APART,
    ),
    _Table("ledger", "stream Int32, version Int64, entry String", "stream", "stream", "version"),
]
_ABOUT = _Table("about", "owner String, version Int64", "owner", "cityHash64(owner)", "version")
# ClickHouse syncs nothing by default. An insert's part is one file, and so few syncs. Merged parts
# are synced too, so those that they replace can soon go.
_SETTINGS = """index_granularity = 1024, min_bytes_for_wide_part = 100000000,
    fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1,
    old_parts_lifetime = 10, cleanup_delay_period = 10, max_cleanup_delay_period = 30"""


def owners(connections: ConnectionPool) -> dict[str, int]:
    """The id of the data folder that the database belongs to, with its schema's version."""
    database, about = connections.address.database, connections.table("about")
    # A user may have rights in a database, and none to make one.
    known = connections.select(f"SELECT 1 FROM system.databases WHERE name = '{database}'")
    if not len(known):
        connections.command(
            f"CREATE DATABASE IF NOT EXISTS `{database}` {_on_cluster(connections)}"
        )
    engines = connections.select(_existing(database, "about"))["engine"].to_pylist()
    if not engines:
        _create(connections, _ABOUT)
    elif (is_sharded := engines == [b"Distributed"]) != bool(connections.address.cluster):
        advice = (
            "in a cluster: add `?cluster=NAME` to"
            if is_sharded
            else "on one server: take `cluster` out of"
        )
        raise StartupError(f"{connections.address.place} was made {advice} --store")
    rows = connections.select(f"SELECT owner, max(version) AS latest FROM {about} GROUP BY owner")
    return {row["owner"].decode(): row["latest"] for row in rows.to_pylist()}


def migrate(connections: ConnectionPool, owner: str, version: int) -> None:
    """Each step may run again, since ClickHouse has no transaction to hold them together."""
    steps = [_create, _keep_empty_parts]
    for reached, step in pending(steps, version, connections.address.place):
        for table in _TABLES:
            step(connections, table)
        connections.insert("about", pa.table({"owner": [owner], "version": [reached]}))


def claim(connections: ConnectionPool, owner: str) -> None:
    # `IF NOT EXISTS` would adopt another program's table.
    address = connections.address
    for table in _TABLES:
        if len(connections.select(_existing(address.database, table.name))):
            raise StartupError(
                f"{address.place} has a table `{table.name}`: choose another database"
            )
    connections.insert("about", pa.table({"owner": [owner], "version": [0]}))


def holder(connections: ConnectionPool, table: str) -> str:
    """How a statement that changes stored rows names the table."""
    if connections.address.cluster is None:
        return connections.table(table)
    return f"{connections.table(f'{table}_local')} {_on_cluster(connections)}"


def _existing(database: str, table: str) -> str:
    return f"SELECT engine FROM system.tables WHERE database = '{database}' AND name = '{table}'"


def _on_cluster(connections: ConnectionPool) -> str:
    cluster = connections.address.cluster
    return f"ON CLUSTER `{cluster}`" if cluster else ""


def _keep_empty_parts(connections: ConnectionPool, table: _Table) -> None:
    """No replica answers once the part of a partition's last quorum insert has been removed."""
    if connections.address.cluster:
        connections.command(
            f"ALTER TABLE {holder(connections, table.name)} MODIFY SETTING remove_empty_parts = 0"
        )


def _create(connections: ConnectionPool, table: _Table) -> None:
    database, cluster = connections.address.database, connections.address.cluster
    path = f"/clickhouse/tables/{{shard}}/{database}/{table.name}"
    replication = [f"'{path}'", "'{replica}'"] if cluster else []
    arguments = ", ".join(filter(None, [*replication, table.version]))
    connections.command(
        f"""CREATE TABLE IF NOT EXISTS {holder(connections, table.name)} ({table.columns})
        ENGINE = {"Replicated" if cluster else ""}ReplacingMergeTree({arguments})
        PARTITION BY {table.partition} ORDER BY ({table.order}) SETTINGS {_SETTINGS}"""
    )
    if cluster:
        local = f"{table.name}_local"
        connections.command(
            f"""CREATE TABLE IF NOT EXISTS {connections.table(table.name)}
            {_on_cluster(connections)} AS {connections.table(local)}
            ENGINE = Distributed('{cluster}', '{database}', '{local}', {table.sharding})"""
        )
