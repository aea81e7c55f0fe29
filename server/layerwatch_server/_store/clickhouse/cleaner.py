"""Removes the rows that no longer count, and returns their disk space."""

import time
from collections.abc import Collection, Mapping

from layerwatch_server._store.clickhouse.commit_index import StreamCommit
from layerwatch_server._store.clickhouse.connections import ConnectionPool
from layerwatch_server._store.clickhouse.schema import holder
from layerwatch_server._store.row_range import SCHEMAS

# A deletion only masks rows. Rewriting the parts that hold them can serve many deletions at once.
_REWRITE_AFTER_SECONDS = 600.0
# ClickHouse remembers the order, so upkeep need not wait for it, nor for a replica that is down.
_LATER = """SETTINGS lightweight_deletes_sync = 0, distributed_ddl_task_timeout = 5,
    distributed_ddl_output_mode = 'null_status_on_timeout'"""


class RowCleaner:
    """Deletes the rows that no commit covers, and has ClickHouse return their space."""

    def __init__(self, connections: ConnectionPool) -> None:
        self._connections = connections
        # The last server may have left some masked.
        self._masked_at: float | None = time.monotonic()

    def remove(self, commits: Mapping[int, StreamCommit]) -> None:
        by_run: dict[int | None, dict[int, StreamCommit]] = {}
        for stream, commit in commits.items():
            by_run.setdefault(commit.run, {})[stream] = commit
        for run, own in by_run.items():
            if any(commit.is_deleted for commit in own.values()):
                self._delete(f"run = {run}")
                continue
            streams, seqs = list(own), [commit.thinned_seq for commit in own.values()]
            epochs = [commit.epoch for commit in own.values()]
            # Epochs only rise, so this spares later ones, however late a shard gets to it.
            self._delete(
                f"""run = {run} AND seq <= transform(stream, {streams}, {seqs}, toInt64(0))
                AND epoch < transform(stream, {streams}, {epochs}, toInt64(0))"""
            )

    def remove_commits(self, streams: Collection[int]) -> None:
        ledger = holder(self._connections, "ledger")
        listed = ", ".join(map(str, streams))
        self._connections.command(f"DELETE FROM {ledger} WHERE stream IN ({listed}) {_LATER}")
        self._masked_at = self._masked_at or time.monotonic()

    def stored_runs(self) -> set[int]:
        """Also those whose rows have never counted."""
        statements = (f"SELECT DISTINCT run FROM {self._connections.table(t)}" for t in SCHEMAS)
        return {run for s in statements for run in self._connections.select(s)["run"].to_pylist()}

    def remove_run_if_any(self, run: int, at_once: bool) -> None:
        tables = map(self._connections.table, SCHEMAS)
        select = self._connections.select
        if any(len(select(f"SELECT 1 FROM {each} WHERE run = {run} LIMIT 1")) for each in tables):
            self._delete(f"run = {run}", at_once)

    def return_space(self, at_once: bool) -> None:
        masked_at = self._masked_at
        if masked_at is None or not (
            at_once or time.monotonic() > masked_at + _REWRITE_AFTER_SECONDS
        ):
            return
        for table in (*SCHEMAS, "ledger"):
            self._connections.command(
                f"ALTER TABLE {holder(self._connections, table)} APPLY DELETED MASK "
                + ("SETTINGS mutations_sync = 2" if at_once else _LATER)
            )
        self._masked_at = None

    def _delete(self, condition: str, at_once: bool = False) -> None:
        for table in SCHEMAS:
            self._connections.command(
                f"DELETE FROM {holder(self._connections, table)} WHERE {condition} "
                + ("" if at_once else _LATER)
            )
        self._masked_at = self._masked_at or time.monotonic()
