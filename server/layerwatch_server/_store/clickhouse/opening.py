"""Opens a database, once it is sure to be this data folder's."""

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from layerwatch_server._errors import StartupError
from layerwatch_server._store.agreement import Numbering
from layerwatch_server._store.clickhouse import schema
from layerwatch_server._store.clickhouse.address import Address
from layerwatch_server._store.clickhouse.connections import ConnectionPool
from layerwatch_server._store.clickhouse.pairing import FILE_NAME, Pairing
from layerwatch_server._store.clickhouse.store import ClickHouseRecords
from layerwatch_server._store.embedded.duckdb_file import FILE_NAME as RECORDS_FILE
from layerwatch_server._store.records import StoreError


def open_records(folder: Path, numbering: Numbering, address: Address) -> ClickHouseRecords:
    pairing = Pairing.of(folder)
    if not (pairing and pairing.is_whole) and numbering.runs:
        if not (folder / RECORDS_FILE).exists():
            return _reclaim(folder, numbering, address)
        raise StartupError(
            f"{folder} has runs in {RECORDS_FILE}, and no {FILE_NAME} that says they were moved: "
            "first run `layerwatch-server move` with the same --data and --store"
        )
    records, pairing = open_for(folder, numbering, address)
    if (whole := Pairing(pairing.id, address.place, is_whole=True)) != pairing:
        whole.save(folder)
    return records


def open_for(
    folder: Path, numbering: Numbering, address: Address
) -> tuple[ClickHouseRecords, Pairing]:
    """The folder's own database, or an unused one if the folder has yet to depend on any."""
    pairing = Pairing.of(folder) or Pairing(secrets.token_hex(16), address.place, is_whole=False)
    with _connected(address) as connections:
        _pair(folder, pairing, connections)
        records = ClickHouseRecords(connections)
        numbering.require_agreement(records, address.place)
    return records, pairing


def _reclaim(folder: Path, numbering: Numbering, address: Address) -> ClickHouseRecords:
    """The note is gone. The positions in the database can prove whose it is."""
    with _connected(address) as connections:
        for owner, version in schema.owners(connections).items():
            schema.migrate(connections, owner, version)
            records = ClickHouseRecords(connections)
            if any(records.positions().values()):
                numbering.require_agreement(records, address.place)
                Pairing(owner, address.place, is_whole=True).save(folder)
                return records
        raise StartupError(
            f"{folder} has neither {RECORDS_FILE} nor {FILE_NAME}, and nothing shows that "
            f"{address.place} is its database: put the file back, or restore a backup"
        )


@contextmanager
def _connected(address: Address) -> Iterator[ConnectionPool]:
    """The connections stay open unless the block fails."""
    with ExitStack() as stack:
        connections = ConnectionPool(address)
        stack.callback(connections.close)
        try:
            yield connections
        except StoreError as error:
            raise StartupError(f"cannot use {error}") from None
        stack.pop_all()


def _pair(folder: Path, pairing: Pairing, connections: ConnectionPool) -> None:
    owners, place = schema.owners(connections), connections.address.place
    if owners.keys() - {pairing.id}:
        raise StartupError(
            f"{place} belongs to another data folder, going by {folder / FILE_NAME}: "
            "each needs its own database"
        )
    if not owners:
        if pairing.is_whole:
            raise StartupError(
                f"{place} is empty, and the records of {folder} are in {pairing.place}"
            )
        pairing.save(folder)
        schema.claim(connections, pairing.id)
    schema.migrate(connections, pairing.id, owners.get(pairing.id, 0))
