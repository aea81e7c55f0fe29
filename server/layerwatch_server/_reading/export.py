"""A run's records as a file, made and sent one stretch at a time."""

import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from layerwatch_proto import histogram
from layerwatch_proto.fields import MEASURES, NAMES, measure
from layerwatch_proto.parts import COUNTS, Parts
from layerwatch_server._reading.ranks import MergedRecords
from layerwatch_server._reading.records import RunReader, RunSlice

Format = Literal["parquet", "arrow", "csv", "jsonl"]
MEDIA_TYPES: dict[Format, str] = {
    "parquet": "application/vnd.apache.parquet",
    "arrow": "application/vnd.apache.arrow.stream",
    "csv": "text/csv; charset=utf-8",
    "jsonl": "application/jsonl",
}
_WRITERS: dict[Format, Callable[[Any, pa.Schema], Any]] = {
    "parquet": lambda sink, schema: pyarrow.parquet.ParquetWriter(sink, schema, compression="zstd"),
    "arrow": pa.ipc.new_stream,
    "csv": pyarrow.csv.CSVWriter,
}
_COLUMNS = [
    ("run_id", pa.string()),
    *((name, pa.int64()) for name in ("attempt", "rank", "step")),
    ("time", pa.float64()),
    *((name, pa.string()) for name in NAMES),
    *((name, pa.int64()) for name in COUNTS),
    *((name, pa.float64()) for name in MEASURES),
    ("complete", pa.bool_()),
]
_HISTOGRAM = pa.struct([(name, pa.list_(pa.float64())) for name in ("lower", "upper", "counts")])
_TABLE_ROWS, _JSON_ROWS = 65_536, 4096
# A spreadsheet takes a cell that begins so for a formula.
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


class _Sink(io.RawIOBase):
    """A file for Arrow's writers that holds only the bytes that have not been sent.

    It still tells its position in the whole.
    """

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self._position = 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._pieces.append(bytes(data))
        self._position += len(data)
        return len(data)

    def tell(self) -> int:
        return self._position

    def take(self) -> bytes:
        pieces, self._pieces = self._pieces, []
        return b"".join(pieces)


def export(
    reader: RunReader,
    run_id: str,
    series: Sequence[int],
    run_slice: RunSlice,
    form: Format,
    histograms: bool,
) -> Iterator[bytes]:
    def pieces(size: int) -> Iterator[MergedRecords]:
        for stretch in reader.stretches(series, run_slice, histograms):
            order = np.argsort(stretch.parts.rows["step"], kind="stable")
            for start in range(0, len(order), size):
                yield stretch.take(order[start : start + size])

    if form == "jsonl":
        encoder = msgspec.json.Encoder()
        for piece in pieces(_JSON_ROWS):
            yield encoder.encode_lines(
                {"run_id": run_id} | i for i in reader.items(piece, run_slice.rank)
            )
        return
    text = _as_cell if form == "csv" else str
    names = {n: pa.array([text(getattr(s, n)) for s in reader.series], pa.string()) for n in NAMES}
    schema = pa.schema(_COLUMNS + [("histogram", _HISTOGRAM)] * histograms)
    with _WRITERS[form](sink := _Sink(), schema) as writer:
        for piece in pieces(_TABLE_ROWS):
            rows = piece.parts.rows
            columns = {name: each.take(rows["series"]) for name, each in names.items()}
            columns |= {name: rows[name] for name in ("step", "time", *COUNTS)}
            columns |= {name: pa.array(measure(rows, name), from_pandas=True) for name in MEASURES}
            columns |= {
                "run_id": pa.repeat(text(run_id), len(rows)),
                "rank": pa.repeat(pa.scalar(run_slice.rank, pa.int64()), len(rows)),
                "attempt": reader.attempts(piece),
                "complete": piece.complete,
                "histogram": _histograms(piece.parts) if histograms else None,
            }
            writer.write_table(pa.table([columns[name] for name in schema.names], schema=schema))
            yield sink.take()
    yield sink.take()


def _as_cell(text: str) -> str:
    is_risky = text.lstrip().startswith(_FORMULA_STARTS) or text.startswith(("\t", "\r", "\n"))
    return f"'{text}" if is_risky else text


def _histograms(parts: Parts) -> pa.StructArray:
    offsets = pa.array(parts.bucket_offsets(), pa.int32())
    values = (*histogram.bucket_edges(parts.buckets["key"]), histogram.estimated_counts(parts))
    lists = [pa.ListArray.from_arrays(offsets, pa.array(each, pa.float64())) for each in values]
    is_missing = pa.array(parts.rows["buckets"] == 0)
    return pa.StructArray.from_arrays(lists, fields=list(_HISTOGRAM), mask=is_missing)
