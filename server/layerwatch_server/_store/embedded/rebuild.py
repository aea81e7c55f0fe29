"""Makes the DuckDB file anew from the segments. Its recent rows are lost."""

import secrets
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import pyarrow.parquet as pq

from layerwatch_server._errors import StartupError
from layerwatch_server._store.agreement import Numbering
from layerwatch_server._store.disk import sync
from layerwatch_server._store.embedded.database import RecordDatabase
from layerwatch_server._store.embedded.duckdb_file import FILE_NAME, LOG_NAME
from layerwatch_server._store.embedded.manifest import Segment
from layerwatch_server._store.embedded.verifier import described, unlisted_files
from layerwatch_server._store.records import Watermark

_ASIDE = "set-aside"


def set_aside(folder: Path, name: str) -> bool:
    """Whether there was such a file. A repair destroys none that it cannot account for."""
    if not (path := folder / name).exists():
        return False
    target = folder / _ASIDE / f"{name.replace('/', '.')}.{secrets.token_hex(4)}"
    target.parent.mkdir(exist_ok=True)
    path.rename(target)
    return True


def rebuild(folder: Path, numbering: Numbering, scratch: Path) -> None:
    files: dict[int, list[Segment]] = defaultdict(list)
    for file in (present := unlisted_files(folder, ())):
        if file.run > numbering.last_run:
            raise StartupError(
                f"{numbering.path} has never seen the run of {file.path}: restore a backup"
            )
        found = described(folder, file)
        if found and all(
            numbering.runs.get(n) == found.run for n in found.spans["stream"].tolist()
        ):
            files[found.run].append(found)
    segments: list[Segment] = []
    watermarks: dict[int, Watermark] = {}
    for own in files.values():
        chosen, seqs = _distinct(folder, own)
        segments += chosen
        watermarks |= {n: _watermark(each, numbering.seqs[n]) for n, each in seqs.items()}
    database = RecordDatabase(scratch)
    with closing(database.file):
        database.exchange(segments, ())
        database.append({}, watermarks, None)
    unused = {file.path for file in present} - {segment.path for segment in segments}
    for name in (*unused, LOG_NAME, FILE_NAME):
        set_aside(folder, name)
    (scratch / FILE_NAME).replace(folder / FILE_NAME)
    sync(folder)


def _distinct(folder: Path, files: list[Segment]) -> tuple[list[Segment], dict[int, set[int]]]:
    """A crash in compaction leaves rows in two files. Also gives each stream's batches."""
    chosen, seen = [], set[tuple[str, int, int, int]]()
    for file in sorted(files, key=lambda each: -each.rows):
        rows = pq.ParquetFile(folder / file.path).read(["stream", "seq", "position"])
        # A batch may be split over two files, and then begins at another row in each.
        firsts = rows.group_by(["stream", "seq"]).aggregate([("position", "min")]).to_pylist()
        pieces = {(file.table, r["stream"], r["seq"], r["position_min"]) for r in firsts}
        if seen.isdisjoint(pieces):
            chosen.append(file)
            seen |= pieces
    seqs = defaultdict(set)
    for _, stream, seq, _ in seen:
        seqs[stream].add(seq)
    return chosen, seqs


def _watermark(seqs: set[int], noted: int) -> Watermark:
    """Those past the last one that was noted came early."""
    early = sorted(seq for seq in seqs if seq > noted)
    return Watermark(max(seqs.difference(early), default=0), tuple((seq, seq) for seq in early))
