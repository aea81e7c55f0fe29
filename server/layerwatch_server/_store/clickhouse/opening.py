"""Opens a database, once it is sure to be this data folder's."""

import secrets
from contextlib import ExitStack
from pathlib import Path

from layerwatch_server._errors import StartupError
from layerwatch_server._store.clickhouse import schema
from layerwatch_server._store.clickhouse.address import Address
from layerwatch_server._store.clickhouse.connections import ConnectionPool
from layerwatch_server._store.clickhouse.pairing import Pairing
from layerwatch_server._store.clickhouse.store import ClickHouseRecords
from layerwatch_server._store.control import ControlStore
from layerwatch_server._store.records import StoreError


def open_records(folder: Path, control: ControlStore, address: Address) -> ClickHouseRecords:
    pairing = Pairing.of(folder)
    if not (pairing and pairing.is_whole) and control.runs.numbers(None):
        raise StartupError(
            f"{folder} has runs in DuckDB: first run `layerwatch-server move` with the same "
            "--data and --store"
        )
    records, pairing = open_for(folder, control, address)
    Pairing(pairing.id, address.place, is_whole=True).save(folder)
    return records


def open_for(
    folder: Path, control: ControlStore, address: Address
) -> tuple[ClickHouseRecords, Pairing]:
    """The folder's own database, or an unused one if the folder has yet to depend on any."""
    pairing = Pairing.of(folder) or Pairing(secrets.token_hex(16), address.place, is_whole=False)
    with ExitStack() as stack:
        connections = ConnectionPool(address)
        stack.callback(connections.close)
        try:
            _pair(folder, pairing, connections)
            records = ClickHouseRecords(connections)
        except StoreError as error:
            raise StartupError(f"cannot use {error}") from None
        noted, last = control.runs.noted_batches(), control.runs.last_stream_number()
        for stream, commit in records.index.commits.items():
            if stream > last or commit.watermark.seq > noted.get(stream, commit.watermark.seq):
                raise StartupError(
                    f"{address.place} has records that {folder} has never seen, so one is an "
                    "older copy: use the folder and the database of one moment"
                )
        stack.pop_all()
    return records, pairing


def _pair(folder: Path, pairing: Pairing, connections: ConnectionPool) -> None:
    owners, place = schema.owners(connections), connections.address.place
    if owners.keys() - {pairing.id}:
        raise StartupError(f"{place} belongs to another data folder: each needs its own database")
    if not owners:
        if pairing.is_whole:
            raise StartupError(
                f"{place} is empty, and the records of {folder} are in {pairing.place}"
            )
        pairing.save(folder)
        schema.claim(connections, pairing.id)
    schema.migrate(connections, pairing.id, owners.get(pairing.id, 0))
