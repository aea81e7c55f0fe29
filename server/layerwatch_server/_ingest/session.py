"""What the server remembers about a connected stream."""

from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from layerwatch_proto import limits, profiles, sketches
from layerwatch_proto.columns import from_columns
from layerwatch_proto.errors import ProtocolError
from layerwatch_proto.messages import Batch, Declare, Detail, RefusalCode, Series
from layerwatch_proto.parts import Array, Parts
from layerwatch_server._alerting.layout import WEIGHT_KINDS
from layerwatch_server._alerting.stream_alerts import StreamAlerts
from layerwatch_server._catalogue import Catalogue
from layerwatch_server._store.records import ORIGIN, StoredParts, Watermark
from layerwatch_server._store.rows import SeriesName, StreamRow

_DECLARED = np.dtype(
    [("number", "<u4"), ("shard", "<i4"), ("shards", "<i4"), ("may_be_split", "?")], align=True
)
# Past this many stretches of early batches, further ones wait for their turn.
_MOST_EARLY = 256


@dataclass(frozen=True)
class AcceptedBatch:
    """A checked batch, with its series renumbered as the run's."""

    batch: Batch
    stored: StoredParts
    calls: list[Parts]
    details: list[Detail]
    # False in the turn of a batch that came early.
    has_new_records: bool


class Session:
    """One live stream's declared series, watermark and alerts. The ingest thread owns it."""

    def __init__(
        self,
        stream: StreamRow,
        project: str,
        catalogue: Catalogue,
        alerts: StreamAlerts,
        watermark: Watermark,
        opened: float,
    ) -> None:
        self.stream = stream
        self.project = project
        self.catalogue = catalogue
        self.alerts = alerts
        # What has been accepted. It may be ahead of the store, but answers wait for the commit.
        self.watermark = watermark
        self.opened = opened
        # A session that was revived for the alerts' sake has yet to be greeted.
        self.greeter: bytes | None = None
        # The connection of `layerwatch sync`, which may speak beside the process itself.
        self.relay: bytes | None = None
        # When the process itself was last heard, and on which connection.
        self.spoke_at = 0.0 if stream.is_relayed else stream.last_seen
        self.speaker: bytes | None = None
        self.declared: Array = np.zeros(0, _DECLARED)
        self._was_declaring_refused = False

    def declare(self, message: Declare) -> None:
        known = len(self.declared)
        if message.first > known:
            raise ProtocolError("out_of_order", f"series {known} must be declared next")
        try:
            self._add(message.series[known - message.first :])
        except ProtocolError:
            self._was_declaring_refused = True
            raise

    def _add(self, new: list[Series]) -> None:
        known = len(self.declared)
        if known + len(new) > limits.SERIES_PER_RUN:
            raise ProtocolError(
                "over_limit", f"a stream has at most {limits.SERIES_PER_RUN} series"
            )
        numbers = self.catalogue.number(
            [SeriesName(s.phase, s.layer, s.kind, s.tensor) for s in new]
        )
        rows = [(n, *self._placement(s)) for n, s in zip(numbers, new, strict=True)]
        self.declared = np.concatenate([self.declared, np.array(rows, _DECLARED)], dtype=_DECLARED)

    def _placement(self, series: Series) -> tuple[int, int, bool]:
        """A process that joined others without knowing of them has data of its own."""
        stream = self.stream
        has_joined = stream.world_size == 1 and (stream.rank > 0 or stream.step_offset > 0)
        if has_joined and series.kind not in WEIGHT_KINDS:
            return stream.number, 0, False
        return series.shard, series.shards, series.may_be_split

    def accept(self, batch: Batch) -> AcceptedBatch | None:
        """None for a batch that has been accepted before."""
        last, early = self.watermark
        came_early = any(first <= batch.seq <= end for first, end in early)
        if batch.seq <= last or (batch.early and (came_early or len(early) >= _MOST_EARLY)):
            return None
        if not batch.early and (batch.first_seq or batch.seq) > last + 1:
            raise ProtocolError("out_of_order", f"batch {last + 1} must come next")
        parts, declared = self._renumbered(batch.parts)
        calls = [self._renumbered(call.parts)[0] for call in batch.calls]
        if not all(map(len, calls)):
            raise ProtocolError("malformed", "a call has no parts")
        for sketch in batch.sketches:
            sketches.check(sketch)
        for profile in batch.profiles:
            profiles.check(profile)
        sent: list[Detail] = [
            *batch.sketches,
            *batch.odd_rows,
            *batch.odd_features,
            *batch.profiles,
        ]
        details = list(map(self._renumbered_detail, sent))
        if batch.early:
            self.watermark = Watermark(last, _with(early, batch.seq))
        else:
            batch.layers[:] = self.catalogue.describe(batch.layers, self.stream.attempt)
            self.watermark = Watermark(batch.seq, tuple(e for e in early if e[1] > batch.seq))
        origins = np.zeros(len(parts), ORIGIN)
        origins["run"], origins["stream"] = self.stream.run, self.stream.number
        origins["seq"], origins["position"] = batch.seq, np.arange(len(parts))
        for name in ("shard", "shards", "may_be_split"):
            origins[name] = declared[name]
        batch = _shifted(batch, self.stream.step_offset)
        return AcceptedBatch(batch, StoredParts(parts, origins), calls, details, not came_early)

    def _renumbered(self, columns: dict[str, bytes]) -> tuple[Parts, Array]:
        parts = from_columns(columns)
        series = parts.rows["series"]
        if len(series):
            self._require_declared(int(series.max()))
        declared = self.declared.take(series)
        parts.rows["series"] = declared["number"]
        if self.stream.step_offset:
            parts.rows["step"] += self.stream.step_offset
        return parts, declared

    def _renumbered_detail(self, detail: Detail) -> Detail:
        self._require_declared(detail.series)
        series = int(self.declared["number"][detail.series])
        return replace(detail, series=series, step=detail.step + self.stream.step_offset)

    def _require_declared(self, series: int) -> None:
        if series >= len(self.declared):
            # The declaration may have been lost, which a new greeting mends, unless it was refused.
            code: RefusalCode = "over_limit" if self._was_declaring_refused else "out_of_order"
            raise ProtocolError(code, f"series {series} has not been declared")


def _shifted(batch: Batch, offset: int) -> Batch:
    """With the steps of its notes counted as the run's."""
    if not offset:
        return batch
    return replace(
        batch,
        step=None if batch.step is None else batch.step + offset,
        checks=[replace(note, step=note.step + offset) for note in batch.checks],
        gaps=[
            replace(gap, first_step=gap.first_step + offset, last_step=gap.last_step + offset)
            for gap in batch.gaps
        ],
    )


def _with(stretches: tuple[tuple[int, int], ...], seq: int) -> tuple[tuple[int, int], ...]:
    if stretches and stretches[-1][1] == seq - 1:
        return (*stretches[:-1], (stretches[-1][0], seq))
    return tuple(sorted([*stretches, (seq, seq)]))
