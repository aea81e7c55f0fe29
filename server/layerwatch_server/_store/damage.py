"""Makes damage known: in the log, in the run's gaps, and in words for `/health` and commands."""

import logging
import threading
from collections.abc import Collection, Iterator
from contextlib import suppress

from layerwatch_server._store.control import ControlStore
from layerwatch_server._store.control_runs import DeletedError
from layerwatch_server._store.records import Damage, DamageError, RecordStore
from layerwatch_server._store.rows import GapRow

logger = logging.getLogger("layerwatch_server")

# The reason of a gap whose records were in a file that has been given up.
GIVEN_UP = "damaged on the server"


class DamageReport:
    """Describes the record store's damage with the runs' ids. Any thread may use it."""

    def __init__(self, records: RecordStore, control: ControlStore) -> None:
        self._records, self._control = records, control
        self._lock = threading.Lock()
        self._logged: set[Damage] = set()
        self._shown: set[Damage] | None = None

    def lines(self, runs: Collection[int] | None = None) -> list[str]:
        """Of these runs, or with None, of all."""
        found = self._found().items()
        return [f"run {name!r}: {each}" for each, name in found if runs is None or each.run in runs]

    def require_readable(self, run: int, first_step: int, last_step: int | None) -> None:
        """As far as is known. For an answer that cannot fail in words once it has begun."""
        for damage in self._records.damage():
            first, last = damage.spans["first_step"].min(), damage.spans["last_step"].max()
            is_touched = last >= first_step and (last_step is None or first <= last_step)
            if (damage.run, damage.table) == (run, "parts") and is_touched:
                raise DamageError(str(damage))

    def publish(self) -> None:
        """Log what is new, and bring the runs' gaps up to date."""
        with self._lock:
            found = self._found()
            for damage in found.keys() - self._logged:
                facts = {"run": found[damage], "file": damage.place, "detail": str(damage)}
                logger.error("stored records are damaged", extra=facts)
            self._logged = set(found)
            if self._logged != self._shown:
                gaps = [g for d in found for g in _gaps(d, f"{GIVEN_UP}: {d.place} {d.fault}")]
                self._control.notes.show_damage(gaps)
                self._shown = self._logged

    def give_up(self) -> None:
        """What is damaged becomes a gap for good."""
        for damage in self._found():
            # The gap comes first, so that a crash between the two leaves nothing unsaid.
            for gap in _gaps(damage, GIVEN_UP):
                self._control.notes.add_gap(gap)
            self._records.give_up(damage)
        self._control.notes.show_damage([])

    def _found(self) -> dict[Damage, str]:
        """Each with its run's id."""
        found, ids = self._records.damage(), {}
        for run in {damage.run for damage in found}:
            with suppress(DeletedError):
                ids[run] = self._control.runs.numbered(run).id
        return {damage: ids[damage.run] for damage in found if damage.run in ids}


def _gaps(damage: Damage, reason: str) -> Iterator[GapRow]:
    """Sketches are no records, and are counted apart."""
    reason = reason if damage.table == "parts" else f"sketches: {reason}"
    for span in damage.spans[["stream", "first_step", "last_step", "rows"]].tolist():
        yield GapRow(span[0], reason, *span[1:])
