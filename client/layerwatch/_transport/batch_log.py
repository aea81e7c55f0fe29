"""The steps and the number of records in each batch of a stream, in a few bytes a batch."""

import zlib
from array import array

import numpy as np

from layerwatch_proto.messages import Gap
from layerwatch_proto.parts import Array

_CHUNK_BATCHES, _FIELDS = 4096, 3


class BatchLog:
    """Remembers what each batch held, so that a gap is true if the server loses some later."""

    def __init__(self) -> None:
        self._packed: list[bytes] = []
        self._open = array("q")

    def add(self, first_step: int, last_step: int, records: int) -> None:
        """For each batch in turn, from the first on."""
        self._open.extend((first_step, last_step, records))
        if len(self._open) == _CHUNK_BATCHES * _FIELDS:
            # Neighbours differ little, so their differences pack well.
            differences = np.diff(self._open_rows(), axis=0, prepend=0)
            self._packed.append(zlib.compress(differences.T.tobytes()))
            self._open = array("q")

    def gaps(self, reason: str, first_seq: int, last_seq: int) -> list[Gap]:
        """One for the records of these batches, if they had any."""
        first_chunk, skipped = divmod(first_seq - 1, _CHUNK_BATCHES)
        chunks = [*map(_unpacked, self._packed[first_chunk:]), self._open_rows()]
        rows = np.concatenate(chunks)[skipped : skipped + last_seq - first_seq + 1]
        firsts, lasts, records = rows[rows[:, 2] > 0].T
        if not len(records):
            return []
        return [Gap(reason, int(firsts.min()), int(lasts.max()), int(records.sum()))]

    def _open_rows(self) -> Array:
        return np.array(self._open, np.int64).reshape(-1, _FIELDS)


def _unpacked(chunk: bytes) -> Array:
    rows: Array = np.frombuffer(zlib.decompress(chunk), np.int64).reshape(_FIELDS, -1).T.cumsum(0)
    return rows
