"""Parquet files whose rows are sorted by series, so that a series is a few row groups."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from layerwatch_proto.merge import run_starts
from layerwatch_proto.parts import Array

_GROUP_ROWS = 16_384


def write(rows: pa.Table, path: Path) -> None:
    # Neighbours are one series' steps, so their integers differ little, and their floats' high
    # bytes not at all.
    encodings = {
        each.name: "BYTE_STREAM_SPLIT" if pa.types.is_floating(each.type) else "DELTA_BINARY_PACKED"
        for each in rows.schema
        if pa.types.is_floating(each.type) or pa.types.is_integer(each.type)
    }
    pq.write_table(
        rows,
        path,
        row_group_size=_GROUP_ROWS,
        compression="zstd",
        use_dictionary=False,
        column_encoding=encodings,
        write_statistics=["run", "series", "step"],
        write_page_checksum=True,
    )


def series_ranges(footer: pq.FileMetaData) -> tuple[Array, Array]:
    """The least and the greatest series of each row group."""
    column = footer.schema.names.index("series")
    groups = map(footer.row_group, range(footer.num_row_groups))
    found = [each.column(column).statistics for each in groups if each.num_rows]
    return np.array([each.min for each in found]), np.array([each.max for each in found])


def groups_with(series: Array | None, least: Array, most: Array) -> list[int]:
    """`series` is in rising order, or None for all."""
    groups = np.arange(len(least))
    if series is not None:
        groups = groups[series.searchsorted(least) < series.searchsorted(most, "right")]
    found: list[int] = groups.tolist()
    return found


def has_series(rows: pa.Table, series: Array) -> Array:
    own = rows["series"].to_numpy()
    starts = run_starts(own)
    return np.repeat(np.isin(own[starts], series), np.diff(starts, append=len(own)))
