"""Decides what becomes of segment files that the database does not list.

A crash leaves files that it never listed, or no longer does. But after a torn log, or beside an
older copy of the database, such a file may be the only place that has its rows.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from layerwatch_server._store.embedded.database import RecordDatabase
from layerwatch_server._store.embedded.duckdb_file import FILE_NAME, LOG_NAME, RecordsFileError
from layerwatch_server._store.embedded.manifest import Segment
from layerwatch_server._store.embedded.verifier import described, hold_the_same, unlisted_files
from layerwatch_server._store.records import Watermark
from layerwatch_server._store.row_range import RunTable


def settle(
    folder: Path, database: RecordDatabase, deleted_among: Callable[[set[int]], set[int]]
) -> None:
    """It changes nothing unless it can account for every file."""
    unlisted: dict[RunTable, list[Segment]] = defaultdict(list)
    for file in unlisted_files(folder, database.manifest.all_segments()):
        unlisted[file.table, file.run].append(file)
    deleted = deleted_among({run for _, run in unlisted})
    spare: list[Segment] = []
    exchanges = []
    for run_table, files in unlisted.items():
        if run_table[1] in deleted:
            spare += files
            continue
        whole = [found for file in files if (found := described(folder, file))]
        listed = database.manifest.segments.get(run_table, ())
        missing = [each for each in listed if not (folder / each.path).exists()]
        if whole and missing and hold_the_same(whole, missing):
            # The list and the files are from the two sides of a join.
            exchanges.append((whole, missing))
            continue
        for file in whole:
            if _has_later_rows(file, database) or (missing and file.number > database.last_segment):
                raise RecordsFileError(
                    f"{folder / FILE_NAME} does not know {file.path}, so it is an older copy, "
                    f"is another folder's, or has lost some of {LOG_NAME}"
                )
        if not missing:
            spare += files
    for new, old in exchanges:
        database.exchange(new, old)
    for file in spare:
        (folder / file.path).unlink()
        with suppress(OSError):
            (folder / file.path).parent.rmdir()


def _has_later_rows(file: Segment, database: RecordDatabase) -> bool:
    lasts = file.spans[["stream", "last_seq"]].tolist()
    return not all(database.watermarks.get(n, Watermark()).covers(seq) for n, seq in lasts)
