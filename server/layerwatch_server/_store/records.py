"""The interface of a store of records."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from layerwatch_proto.messages import Sketch
from layerwatch_proto.parts import Array, Parts

# Where a part came from, and how it relates to other ranks' parts.
ORIGIN = np.dtype(
    [
        ("run", "<i4"),
        ("stream", "<i4"),
        ("seq", "<i8"),
        ("shard", "<i4"),
        ("shards", "<i4"),
        ("may_be_split", "?"),
    ],
    align=True,
)


@dataclass(frozen=True)
class StoredParts:
    """Parts whose `series` are their run's numbers, and the ORIGIN of each."""

    parts: Parts
    origins: Array

    def take(self, index: Array) -> "StoredParts":
        return StoredParts(self.parts.take(index), self.origins.take(index))


@dataclass(frozen=True)
class Scan:
    """Which parts to read. A record's key is its step and then its series."""

    run: int
    series: Sequence[int]
    # The streams to read, each up to but not including a step.
    streams: Mapping[int, int]
    first_key: tuple[int, int]
    keys: int
    histograms: bool


class StoredSketches(NamedTuple):
    """One batch's, with their run's series numbers."""

    run: int
    stream: int
    seq: int
    sketches: list[Sketch]


class RecordStore(Protocol):
    def append(
        self, stored: StoredParts, sketches: Sequence[StoredSketches], watermarks: Mapping[int, int]
    ) -> None:
        """Durably add these and each stream's last stored batch number, or add nothing."""

    def watermark(self, stream: int) -> int:
        """The number of the stream's last stored batch, or 0."""

    def read(self, scan: Scan) -> StoredParts:
        """All parts of the scan's first keys, sorted by key and then by stream."""

    def replay(
        self, stream: int, after_seq: int
    ) -> Iterator[tuple[int, StoredParts, list[Sketch]]]:
        """Each later batch's number, parts and sketches, as they arrived, without histograms."""

    def latest_sketches(self, stream: int, limit: int) -> list[Sketch]:
        """Oldest first."""

    def close(self) -> None: ...
