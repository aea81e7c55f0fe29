"""Cuts what is to be sent into pieces that fit in a message."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

import msgspec
import numpy as np

from layerwatch_proto import limits
from layerwatch_proto.parts import BUCKET, PART, Parts

_BATCH_BYTES = 1 << 20
_Item = TypeVar("_Item")


def in_messages(items: Sequence[_Item]) -> Iterator[list[_Item]]:
    """Consecutive stretches of the items, each of which fits in a message."""
    for start in range(0, len(items), limits.ARRAY_ITEMS):
        stretch = list(items[start : start + limits.ARRAY_ITEMS])
        if len(stretch) > 1 and len(msgspec.msgpack.encode(stretch)) > _BATCH_BYTES:
            yield from in_messages(stretch[: len(stretch) // 2])
            yield from in_messages(stretch[len(stretch) // 2 :])
        else:
            yield stretch


def in_batches(parts: Parts) -> Iterator[Parts]:
    if not len(parts):
        return
    offsets = parts.bucket_offsets()
    sizes = np.arange(len(parts)) * PART.itemsize + offsets[:-1] * BUCKET.itemsize
    starts = np.unique(sizes // _BATCH_BYTES, return_index=True)[1].tolist()
    for start, end in zip(starts, [*starts[1:], len(parts)], strict=True):
        yield Parts(parts.rows[start:end], parts.buckets[offsets[start] : offsets[end]])
