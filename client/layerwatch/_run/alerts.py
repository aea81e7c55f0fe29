"""Alerts that come back from the server to the watched process."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from msgspec.structs import asdict

from layerwatch._base.notices import logger, one_line
from layerwatch._base.worker import Worker
from layerwatch._run.run_id import RunId
from layerwatch_proto.messages import SEVERITIES, AlertNote, Severity

_MOST_WAITING, _MOST_REMEMBERED = 1000, 10_000


@dataclass(frozen=True)
class Alert:
    """What `on_alert` is called with: an alert's id, and the finding in it that is news."""

    id: int
    run_id: str
    rule: str
    severity: Severity
    step: int
    layer: str | None
    message: str
    # Each has the `index`, `label` and `score` of a row of the batch that stands out.
    rows: list[dict[str, Any]] = field(default_factory=list, hash=False)
    # Each has the `index` and `name` of a column that changed, and what was observed and expected.
    features: list[dict[str, Any]] = field(default_factory=list, hash=False)


class Inbox:
    """Takes a run's alerts on the sender thread, and calls the user's functions on another."""

    def __init__(
        self,
        run_id: RunId,
        callbacks: Sequence[Callable[[Alert], object]],
        stop_on: Severity,
        on_warning: Callable[[], None],
        on_finding: Sequence[Callable[[AlertNote], None]] = (),
    ) -> None:
        self.should_stop = False
        self._run_id = run_id
        self._callbacks = callbacks
        self._stop_level = SEVERITIES.index(stop_on)
        self._on_warning = on_warning
        self._on_finding = on_finding
        # By alert, and by the rule and step of each of its findings.
        self._levels: dict[int, int] = {}
        self._findings: dict[tuple[int, str, int], tuple[int, bool]] = {}
        self._worker = Worker("layerwatch-alerts", _MOST_WAITING)

    def receive(self, note: AlertNote) -> None:
        """The server repeats itself after a reconnection. Only what is new or graver is news."""
        level = SEVERITIES.index(note.severity)
        is_firing = note.state == "firing"
        finding = (note.id, note.rule, note.step)
        if (level, is_firing) <= self._findings.get(finding, (-1, False)):
            return
        self._findings[finding] = level, is_firing
        if len(self._findings) > _MOST_REMEMBERED:
            del self._findings[oldest := next(iter(self._findings))]
            self._levels.pop(oldest[0], None)
        # One that arrives resolved, as after an outage, is told and has no effect.
        self.should_stop |= is_firing and level >= self._stop_level
        say = logger.warning if level else logger.info
        say(
            "layerwatch: %s alert %s: %s",
            *map(_printable, (note.severity, note.rule, note.message)),
        )
        # A fault that keeps returning must not make every step a sampled one.
        if is_firing and level > self._levels.get(note.id, 0):
            self._levels[note.id] = level
            self._on_warning()
        for tell in self._on_finding if level else ():
            tell(note)
        if self._callbacks:
            facts = (note.rule, note.severity, note.step, note.layer, note.message)
            rows, features = list(map(asdict, note.rows)), list(map(asdict, note.features))
            alert = Alert(note.id, self._run_id.current, *facts, rows, features)
            self._worker.submit(partial(self._call_back, alert), 1)

    def wait_for_callbacks(self, deadline: float | None) -> None:
        self._worker.wait(deadline)

    def _call_back(self, alert: Alert) -> None:
        for callback in self._callbacks:
            try:
                callback(alert)
            # Even `sys.exit` would end only this thread, and with it all later callbacks.
            except BaseException:
                logger.warning("layerwatch: an `on_alert` callback failed", exc_info=True)


def _printable(text: str) -> str:
    return one_line(text, 2000)
