"""Turns drafts into numbered batches, and counts what there is no room for."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from msgspec.structs import astuple

from layerwatch._transport.backlog import OwnBacklog
from layerwatch._transport.sizes import in_batches, in_messages
from layerwatch._transport.source import Draft
from layerwatch._transport.spool_format import EntryKind, SpoolEntry
from layerwatch_proto import codec
from layerwatch_proto.columns import to_columns
from layerwatch_proto.limits import LARGEST_COUNT
from layerwatch_proto.messages import (
    Batch,
    CheckNote,
    Cost,
    Detail,
    End,
    Gap,
    LayerInfo,
    OddFeatures,
    OddRows,
    Profile,
    RecordKind,
    Sketch,
    Skip,
    TrackerName,
)

_MOST_SKIPS = 10_000
_step_of = attrgetter("step")


class Outbox:
    """Numbers one stream's batches. When its backlog is full, it drops new records, not old.

    A batch that has a number may have been sent.
    """

    def __init__(self, backlog: OwnBacklog, on_drop: Callable[[Gap], None]) -> None:
        self._backlog = backlog
        self._on_drop = on_drop
        self._step: int | None = None
        self._first_taken: int | None = None
        self._cost: Cost | None = None
        self._cost_before = self._total_cost = Cost(0.0, 0.0)
        self._all_layers: dict[str, LayerInfo] = {}
        self._links: dict[TrackerName, str] = {}
        # These wait for room in a form that does not grow with the length of an outage.
        self._layers: dict[str, LayerInfo] = {}
        self._gaps: dict[str, Gap] = {}
        self._checks: dict[tuple[str, str], CheckNote] = {}
        self._skips: Counter[tuple[str, str, RecordKind, str]] = Counter()

    @property
    def has_unnumbered(self) -> bool:
        return bool(self._layers or self._gaps or self._skips or self._checks)

    def continue_from(self, earlier: "Outbox") -> None:
        """A new attempt describes the model again, and counts its cost from here."""
        self._layers, self._all_layers = dict(earlier._all_layers), dict(earlier._all_layers)
        self._cost_before = earlier._total_cost

    def add(self, draft: Draft) -> None:
        totals = zip(astuple(draft.cost), astuple(self._cost_before), strict=True)
        self._total_cost = draft.cost
        self._first_taken = LARGEST_COUNT if draft.first_taken is None else draft.first_taken
        self._cost = Cost(*(max(total - before, 0.0) for total, before in totals))
        for layer in draft.layers:
            self._layers[layer.name] = self._all_layers[layer.name] = layer
        for skip in draft.skips:
            has_room = len(self._skips) < _MOST_SKIPS
            names = (skip.layer, skip.tensor) if has_room else ("", "")
            self._skips[skip.reason, names[0], skip.kind, names[1]] += skip.count
        for gap in draft.gaps:
            self._note(gap)
        for note in draft.checks:
            self._checks.pop((note.check, note.state), None)
            self._checks[note.check, note.state] = note
        if self._has_room():
            self._number_notes()
            if draft.links != self._links:
                self._links = draft.links
                self._append(links=draft.links)
        details = sorted(draft.details, key=_step_of)
        for parts in in_batches(draft.parts):
            steps = parts.rows["step"]
            span = (int(steps.min()), int(steps.max()), len(parts))
            self._step = int(steps[-1])
            # They travel with their step's parts, so that the alerts see both in order.
            due = bisect_right(details, span[1], key=_step_of)
            beside, details = details[:due], details[due:]
            if self._has_room():
                first, *others = list(in_messages(beside)) or [[]]
                self._append(span, parts=to_columns(parts), **_by_field(first))
                details = [detail for message in others for detail in message] + details
            else:
                self._drop(*span)
                self._drop_sketches(beside)
        for message in in_messages(details):
            if self._has_room():
                self._append(**_by_field(message))
            else:
                self._drop_sketches(message)
        for calls in in_messages(draft.calls):
            if self._has_room():
                self._append(calls=calls)
            else:
                self._drop(self._step or 0, self._step or 0, len(calls))

    def finish(self, end: End, step: int | None) -> None:
        self._step = step
        self._number_notes()
        self._append(end=end)

    def describe_again(self) -> None:
        """For a server that has lost what it had acknowledged, as when its data was replaced."""
        self._layers = dict(self._all_layers)
        self._number_notes()

    def _has_room(self) -> bool:
        return self._backlog.shortage() is None

    def _drop(self, first_step: int, last_step: int, records: int) -> None:
        self._note(Gap(self._backlog.shortage() or "queue full", first_step, last_step, records))

    def _drop_sketches(self, details: list[Detail]) -> None:
        """They are no records, and are counted apart."""
        fields = _by_field(details)
        for name in ("sketches", "profiles"):
            if own := fields[name]:
                reason = f"{name}: {self._backlog.shortage() or 'queue full'}"
                self._merge(Gap(reason, own[0].step, own[-1].step, len(own)))

    def _note(self, gap: Gap) -> None:
        self._on_drop(gap)
        self._merge(gap)

    def _merge(self, gap: Gap) -> None:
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
        seq = self._backlog.last_seq + 1
        content |= {"step": self._step, "first_taken": self._first_taken, "cost": self._cost}
        batch = Batch(self._backlog.stream, seq, **content)
        kind = EntryKind.BATCH if batch.end is None else EntryKind.LAST_BATCH
        self._backlog.add(SpoolEntry(kind, codec.encode(batch), batch.seq, *span))


def _by_field(details: list[Detail]) -> dict[str, Any]:
    return {
        "sketches": [each for each in details if isinstance(each, Sketch)],
        "odd_rows": [each for each in details if isinstance(each, OddRows)],
        "profiles": [each for each in details if isinstance(each, Profile)],
        "odd_features": [each for each in details if isinstance(each, OddFeatures)],
    }
