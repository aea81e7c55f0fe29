"""A worker process. It holds some streams' monitors, and knows no store."""

import pickle
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

from layerwatch_proto.messages import CheckNote, Detail, End, LayerInfo, Mode, OddCall
from layerwatch_server._alerting.detector import Context, Settings
from layerwatch_server._alerting.finding import Change
from layerwatch_server._alerting.inputs.reference import Reference
from layerwatch_server._alerting.layout import Layout
from layerwatch_server._alerting.monitor import Monitor
from layerwatch_server._alerting.peers import Digest, Peers
from layerwatch_server._store.alert_rows import BaselineMark
from layerwatch_server._store.records import StoredParts
from layerwatch_server._store.rows import SeriesName

# The arguments of `Monitor.tick`.
Times = tuple[float, float, float, float]


class BatchNotes(NamedTuple):
    """What a batch tells the detectors beside its records."""

    calls: Sequence[OddCall] = ()
    checks: Sequence[CheckNote] = ()
    end: End | None = None


class Answer(NamedTuple):
    """What has come of one request about one stream."""

    seq: int
    step: int
    changes: list[Change]
    digests: list[Digest]
    # The monitor's state, where a replay of the stored batches could not bring it back.
    saved: bytes | None = None
    # On request, all findings that are present.
    findings: Sequence[Change] = ()


class Host:
    """Each public method is a request. Streams and attempts go by keys that the server chooses."""

    def __init__(self) -> None:
        self.errors: dict[str, str] = {}
        self._attempts: dict[int, tuple[list[SeriesName], dict[str, LayerInfo], Layout]] = {}
        self._monitors: dict[int, tuple[Monitor, list[BaselineMark]]] = {}

    def describe(self, attempt: int, series: list[SeriesName], layers: list[LayerInfo]) -> None:
        """The series follow those that it has."""
        if attempt not in self._attempts:
            names, infos = list[SeriesName](), dict[str, LayerInfo]()
            self._attempts[attempt] = names, infos, Layout(names, infos)
        names, infos, layout = self._attempts[attempt]
        names += series
        infos |= {each.name: each for each in layers}
        layout.note_changed_layers()

    def open(
        self,
        stream: int,
        attempt: int,
        place: tuple[Mode, int, int, int],
        saved: bytes | None,
        marks: list[BaselineMark],
        reference: Reference | None,
    ) -> None:
        context = Context(self._attempts[attempt][2], Peers(), *place)
        monitor = Monitor(context, self.errors, saved, marks)
        monitor.digests = []
        if reference is not None and monitor.baselines.lacks_reference:
            monitor.baselines.use(reference)
        self._monitors[stream] = monitor, marks

    def use(self, stream: int, chosen: Mapping[str, Settings]) -> Answer:
        self._monitors[stream][0].use(chosen)
        return self._answer(stream)

    def feed(
        self,
        stream: int,
        seq: int,
        stored: StoredParts,
        details: Sequence[Detail],
        notes: BatchNotes,
        times: Times | None,
    ) -> Answer:
        monitor, _ = self._monitors[stream]
        monitor.feed(seq, stored, details, notes.end)
        monitor.take_notes(notes.calls, notes.checks)
        if times is not None:
            monitor.tick(*times)
        return self._answer(stream, saves=bool(notes.checks))

    def tick(self, stream: int, times: Times) -> Answer:
        monitor, _ = self._monitors[stream]
        monitor.tick(*times)
        answer = self._answer(stream)
        return answer._replace(saved=monitor.save()) if answer.changes else answer

    def mark(self, stream: int, mark: BaselineMark) -> Answer:
        monitor, marks = self._monitors[stream]
        marks.append(mark)
        monitor.follow_marks()
        return self._answer(stream, saves=True)

    def list_findings(self, stream: int) -> Answer:
        return self._answer(stream)._replace(findings=self._monitors[stream][0].findings())

    def save(self, stream: int) -> Answer:
        return self._answer(stream, saves=True)

    def close(self, stream: int, attempt: int | None) -> None:
        """With an attempt, this was the last of its streams."""
        del self._monitors[stream]
        if attempt is not None:
            del self._attempts[attempt]

    def _answer(self, stream: int, saves: bool = False) -> Answer:
        monitor, _ = self._monitors[stream]
        digests, monitor.digests = monitor.digests or [], []
        saved = monitor.save() if saves else None
        return Answer(monitor.seq, monitor.step, monitor.take_changes(), digests, saved)


def serve(connection: Connection) -> None:
    """Answer each list of requests with a list, until the server is gone."""
    host = Host()
    with suppress(EOFError, OSError):
        while True:
            requests = pickle.loads(connection.recv_bytes())
            answers = [getattr(host, name)(*arguments) for name, arguments in requests]
            connection.send_bytes(pickle.dumps((answers, host.errors), pickle.HIGHEST_PROTOCOL))
