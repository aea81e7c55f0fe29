"""NaN or infinite values, and where they arose.

Not reported: gradients under a loss scaler, which overflow by design; masks of zeros and
infinities; and values that a series has had from its first record, such as infinite logits or a
table's missing entries, so long as they do no harm.
"""

from collections.abc import Iterator
from typing import ClassVar

import msgspec
import numpy as np

from layerwatch_proto.merge import run_starts
from layerwatch_proto.messages import FINITE_INPUTS, LOSS_SCALE
from layerwatch_proto.parts import Array
from layerwatch_server._alerting.nonfinite_origin import Evidence, Sighting, diagnose
from layerwatch_server._alerting.rule import Cleared, Finding, Firing, Window
from layerwatch_server._store.rows import SeriesName, Severity

_GRADIENT_KINDS = ("grad_input", "grad_output", "param_grad")
# Evidence is gathered for this many rows of a step, which bounds its memory.
_MOST_ROWS = 200_000


class _State(msgspec.Struct):
    # One bit for each series that this stream has sent.
    seen: bytes = b""
    usual: set[int] = set()
    faulty: set[int] = set()
    first_step: int | None = None
    finding: Firing | None = None


class NonFinite:
    name: ClassVar[str] = "non_finite"

    def __init__(self, state: bytes | None) -> None:
        self._state = msgspec.msgpack.decode(state, type=_State) if state else _State()
        self._seen = np.unpackbits(np.frombuffer(self._state.seen, np.uint8)).astype(bool)
        # The rows of the latest step, which the next window may continue, and of the one before.
        self._current: Array | None = None
        self._previous: Array | None = None

    def state(self) -> bytes:
        self._state.seen = np.packbits(self._seen).tobytes()
        return msgspec.msgpack.encode(self._state, order="deterministic")

    def evaluate(self, window: Window) -> Iterator[Finding]:
        rows = window.rows
        self._learn_new_series(window)
        if not self._state.faulty and not _is_nonfinite(rows).any():
            # The usual case costs no loop over steps.
            steps = rows["step"]
            self._remember(rows[steps == steps[-1] - 1])
            self._remember(rows[steps == steps[-1]])
            return
        rows = rows[np.argsort(rows["step"], kind="stable")]
        for step_rows in np.split(rows, run_starts(rows["step"])[1:]):
            yield from self._judge(step_rows, window)

    def _learn_new_series(self, window: Window) -> None:
        rows = window.rows
        self._seen = np.pad(self._seen, (0, max(len(window.series) - len(self._seen), 0)))
        fresh = rows[~self._seen[rows["series"]]]
        if not len(fresh):
            return
        self._seen[fresh["series"]] = True
        firsts = fresh[np.unique(fresh["series"], return_index=True)[1]]
        for row in firsts[_is_nonfinite(firsts)]:
            if _may_be_usual(window, window.series[row["series"]], bool(row["nans"])):
                self._state.usual.add(int(row["series"]) * 2 + bool(row["nans"]))

    def _remember(self, rows: Array) -> Array:
        """Add rows of one step to the evidence, and return all that is known of that step."""
        if not len(rows):
            return rows
        current = self._current
        if current is not None and current["step"][0] == rows["step"][0]:
            rows = np.concatenate([current, rows]) if len(current) < _MOST_ROWS else current
        else:
            self._previous = current
        self._current = rows
        return rows

    def _judge(self, new_rows: Array, window: Window) -> Iterator[Finding]:
        state, step = self._state, int(new_rows["step"][0])
        rows = self._remember(new_rows)
        has_news = _is_nonfinite(new_rows).any() or step == state.first_step
        evidence = self._evidence(rows, window) if has_news or state.faulty else None
        if evidence is None:
            return
        faults = evidence.faults()
        was_firing = bool(state.faulty)
        state.faulty.difference_update(rows["series"].tolist())
        state.faulty.update(fault.series for fault in faults)
        if faults:
            yield from self._report(step, evidence, window)
        elif was_firing and not state.faulty:
            state.first_step = state.finding = None
            yield Cleared(step)

    def _report(self, step: int, evidence: Evidence, window: Window) -> Iterator[Firing]:
        state = self._state
        if state.first_step is None:
            state.first_step = step
        layer, message = diagnose(evidence, window.layers, state.first_step)
        severity = _severity(evidence)
        known = state.finding
        finding = Firing(step, severity, layer, message)
        if known is not None and step != known.step and (known.layer is not None or layer is None):
            # Later steps show effects. They can only make the incident graver.
            graver = "critical" if severity == "critical" else known.severity
            finding = Firing(known.step, graver, known.layer, known.message)
        if finding != known:
            state.finding = finding
            yield finding

    def _evidence(self, rows: Array, window: Window) -> Evidence:
        usual = self._state.usual
        names = [window.series[number] for number in rows["series"].tolist()]
        facts: dict[tuple[str, str], float] = {}
        for name, value in zip(names, rows["max"].tolist(), strict=True):
            if name.kind == "state":
                facts[name.layer, name.tensor] = max(facts.get((name.layer, name.tensor), 0), value)
        # A scale below 1 has been lowered in vain, so it is not what overflows.
        is_scaled = facts.get(("", LOSS_SCALE), 0) >= 1
        columns = (rows["series"], rows["nans"], rows["infs"], _is_nonfinite(rows))
        sightings = []
        for name, number, nans, infs, is_bad in zip(
            names, *(c.tolist() for c in columns), strict=True
        ):
            if name.kind == "state" or (is_scaled and name.kind in _GRADIENT_KINDS):
                continue
            is_usual = number * 2 + 1 in usual or (not nans and number * 2 in usual)
            sightings.append(Sighting(number, name, nans, infs * is_bad, is_bad and is_usual))
        step = int(rows["step"][0])
        return Evidence(
            step,
            sightings,
            had_finite_inputs={
                layer: was > 0 for (layer, fact), was in facts.items() if fact == FINITE_INPUTS
            },
            follows_clean_gradients=step == window.start_step or self._was_clean(step - 1, window),
        )

    def _was_clean(self, step: int, window: Window) -> bool:
        rows = self._previous
        if rows is None or rows["step"][0] != step or _is_nonfinite(rows).any():
            return False
        return any(window.series[n].kind == "param_grad" for n in rows["series"].tolist())


def _is_nonfinite(rows: Array) -> Array:
    is_mask = (rows["zeros"] > 0) & (rows["zeros"] + rows["infs"] == rows["numel"])
    found: Array = (rows["nans"] > 0) | ((rows["infs"] > 0) & ~is_mask)
    return found


def _may_be_usual(window: Window, name: SeriesName, has_nans: bool) -> bool:
    if has_nans:
        layer = window.layers.get(name.layer)
        return name.kind == "input" and (layer.root if layer else not name.layer)
    return name.kind in ("input", "output", "param") or (
        name.kind == "metric" and not _is_loss(name)
    )


def _is_loss(name: SeriesName) -> bool:
    text = name.tensor.lower()
    return "loss" in text and "best" not in text


def _severity(evidence: Evidence) -> Severity:
    """A side metric, or infinities that go nowhere, need not mean that the training is lost."""
    for fault in evidence.faults():
        if fault.name.kind == "metric":
            if _is_loss(fault.name):
                return "critical"
        elif fault.nans or fault.name.kind not in ("input", "output"):
            return "critical"
    return "warning"
