"""Numbered batches that the server has yet to acknowledge, in a queue bounded in bytes."""

from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, TypeVar

import msgspec
import numpy as np

from layerwatch._transport.harvest import Harvest
from layerwatch_proto import codec, limits
from layerwatch_proto.columns import to_columns
from layerwatch_proto.messages import Batch, CheckNote, End, Gap, LayerInfo, RecordKind, Skip
from layerwatch_proto.parts import BUCKET, PART, Parts

_BATCH_BYTES = 1 << 20
# What Python spends on a queued batch besides its frame.
_OVERHEAD_BYTES = 300
_MOST_SKIPS = 10_000
_step_of = attrgetter("step")
_Item = TypeVar("_Item")


@dataclass(frozen=True, slots=True)
class Queued:
    seq: int
    frame: bytes
    # The gap that it would leave.
    first_step: int
    last_step: int
    records: int
    end: End | None


class Outbox:
    """When it is full, new records are dropped: a batch that has a number may have been sent."""

    def __init__(self, stream: str, capacity: int, on_drop: Callable[[Gap], None]) -> None:
        self.batches: deque[Queued] = deque()
        self.last_seq = 0
        self._stream = stream
        self._capacity = capacity
        self._on_drop = on_drop
        self._bytes = 0
        self._step: int | None = None
        self._all_layers: dict[str, LayerInfo] = {}
        # These wait for room in a form that does not grow with the length of an outage.
        self._layers: dict[str, LayerInfo] = {}
        self._gaps: dict[str, Gap] = {}
        self._checks: dict[tuple[str, str], CheckNote] = {}
        self._skips: Counter[tuple[str, str, RecordKind, str]] = Counter()

    @property
    def has_unnumbered(self) -> bool:
        return bool(self._layers or self._gaps or self._skips or self._checks)

    @property
    def records(self) -> int:
        return sum(batch.records for batch in self.batches)

    def add(self, harvest: Harvest) -> None:
        for layer in harvest.layers:
            self._layers[layer.name] = self._all_layers[layer.name] = layer
        for skip in harvest.skips:
            has_room = len(self._skips) < _MOST_SKIPS
            names = (skip.layer, skip.tensor) if has_room else ("", "")
            self._skips[skip.reason, names[0], skip.kind, names[1]] += skip.count
        for gap in harvest.gaps:
            self._note(gap)
        for note in harvest.checks:
            self._checks.pop((note.check, note.state), None)
            self._checks[note.check, note.state] = note
        if self._has_room():
            self._number_notes()
        sketches = sorted(harvest.sketches, key=_step_of)
        for parts in _split(harvest.parts):
            steps = parts.rows["step"]
            span = (int(steps.min()), int(steps.max()), len(parts))
            self._step = int(steps[-1])
            # Sketches travel with their step's parts, so that the alerts see both in order.
            due = bisect_right(sketches, span[1], key=_step_of)
            beside, sketches = sketches[:due], sketches[due:]
            if self._has_room():
                first, *others = list(in_messages(beside)) or [[]]
                self._append(span, parts=to_columns(parts), sketches=first)
                sketches = [sketch for message in others for sketch in message] + sketches
            else:
                self._note(Gap("queue full", *span))
        for message in in_messages(sketches):
            if self._has_room():
                self._append(sketches=message)
        for calls in in_messages(harvest.calls):
            if self._has_room():
                self._append(calls=calls)
            else:
                self._note(Gap("queue full", self._step or 0, self._step or 0, len(calls)))

    def finish(self, end: End, step: int | None) -> None:
        self._step = step
        self._number_notes()
        self._append(end=end)

    def acknowledge(self, seq: int) -> None:
        while self.batches and self.batches[0].seq <= seq:
            self._bytes -= len(self.batches.popleft().frame) + _OVERHEAD_BYTES

    def replace_with_gap(self, seq: int, reason: str) -> None:
        """The server refused this batch and stored none of it, so its number is free again."""
        for position, refused in enumerate(self.batches):
            if refused.seq == seq:
                gap = Gap(reason, refused.first_step, refused.last_step, refused.records)
                frame = codec.encode(Batch(self._stream, seq, gaps=[gap], end=refused.end))
                self._bytes += len(frame) - len(refused.frame)
                self.batches[position] = Queued(seq, frame, 0, 0, 0, refused.end)
                return

    def renumber_after(self, seq: int) -> None:
        """The server has lost batches that it had acknowledged, as when its data was replaced."""
        old, self.batches, self._bytes, self.last_seq = self.batches, deque(), 0, seq
        self._layers = dict(self._all_layers)
        self._number_notes()
        for batch in old:
            message = codec.decode_from_client(batch.frame)
            self.last_seq += 1
            frame = codec.encode(msgspec.structs.replace(message, seq=self.last_seq))
            span = (batch.first_step, batch.last_step, batch.records)
            self._queue(Queued(self.last_seq, frame, *span, batch.end))

    def _has_room(self) -> bool:
        return self._bytes < self._capacity

    def _note(self, gap: Gap) -> None:
        self._on_drop(gap)
        if earlier := self._gaps.get(gap.reason):
            first, last = (
                min(earlier.first_step, gap.first_step),
                max(earlier.last_step, gap.last_step),
            )
            gap = Gap(gap.reason, first, last, earlier.records + gap.records)
        self._gaps[gap.reason] = gap

    def _number_notes(self) -> None:
        for layers in in_messages(list(self._layers.values())):
            self._append(layers=layers)
        for skips in in_messages([Skip(*key, count) for key, count in self._skips.items()]):
            self._append(skips=skips)
        if self._gaps:
            self._append(gaps=list(self._gaps.values()))
        for checks in in_messages(list(self._checks.values())):
            self._append(checks=checks)
        self._layers, self._gaps, self._checks, self._skips = {}, {}, {}, Counter()

    def _append(self, span: tuple[int, int, int] = (0, 0, 0), **content: Any) -> None:
        batch = Batch(self._stream, self.last_seq + 1, step=self._step, **content)
        self._queue(Queued(batch.seq, codec.encode(batch), *span, batch.end))
        self.last_seq = batch.seq

    def _queue(self, batch: Queued) -> None:
        self.batches.append(batch)
        self._bytes += len(batch.frame) + _OVERHEAD_BYTES


def in_messages(items: Sequence[_Item]) -> Iterator[list[_Item]]:
    """Consecutive stretches of the items, each of which fits in a message."""
    for start in range(0, len(items), limits.ARRAY_ITEMS):
        stretch = list(items[start : start + limits.ARRAY_ITEMS])
        if len(stretch) > 1 and len(msgspec.msgpack.encode(stretch)) > _BATCH_BYTES:
            yield from in_messages(stretch[: len(stretch) // 2])
            yield from in_messages(stretch[len(stretch) // 2 :])
        else:
            yield stretch


def _split(parts: Parts) -> Iterator[Parts]:
    if not len(parts):
        return
    offsets = parts.bucket_offsets()
    sizes = np.arange(len(parts)) * PART.itemsize + offsets[:-1] * BUCKET.itemsize
    starts = np.unique(sizes // _BATCH_BYTES, return_index=True)[1].tolist()
    for start, end in zip(starts, [*starts[1:], len(parts)], strict=True):
        yield Parts(parts.rows[start:end], parts.buckets[offsets[start] : offsets[end]])
