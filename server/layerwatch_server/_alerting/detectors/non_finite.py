"""NaN or infinite values, and where they arose.

Not reported: gradients under a loss scaler, which overflow by design; masks of zeros and
infinities; and values that a series has had from its first record, such as infinite logits or a
table's missing entries, so long as they do no harm.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from layerwatch_proto.boundaries import BACKWARD, FAULT_SOURCE, measured_by
from layerwatch_proto.merge import run_starts
from layerwatch_proto.messages import FINITE_INPUTS, LOSS_SCALE, SKIPPED, OddCall, Severity
from layerwatch_proto.parts import PART, Array, is_nonfinite
from layerwatch_proto.signals import LOSS
from layerwatch_server._alerting.boundary_origin import OF_OTHER_STAGE
from layerwatch_server._alerting.columns import empty, widened
from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, Plot
from layerwatch_server._alerting.nonfinite_origin import Evidence, Observation, diagnose, is_loss
from layerwatch_server._alerting.odd_rows import with_rows
from layerwatch_server._store.rows import SeriesName

_GRADIENT_KINDS = ("grad_input", "grad_output", "param_grad")
_BLOW_UPS = (
    "weight_growth", "activation_growth", "update_ratio", "piling_gradients",
    "exploding_gradients", "explosion", "loss_divergence",
)  # fmt: skip
# Evidence is gathered for this many rows of a step, which bounds its memory.
_MOST_ROWS = 200_000
# Overflows go unreported for up to this long, while a scaler halves its scale to no effect.
_HALVING_STEPS = 50


class NonFinite(Detector[Settings]):
    """A tensor or a logged value holds NaN or infinity."""

    name = "non_finite"
    defaults = Settings()
    can_lag = True
    modes = ("train", "serve")

    # By series: whether this stream has sent it.
    seen: Array = empty()
    usual: set[int] = set()
    faulty: set[int] = set()
    first_step: int | None = None
    label: str | None = None
    # By series, the key of its finding: they are kept apart, so that they hide no later fault.
    side_metrics: dict[int, str] = {}

    @classmethod
    def causes_of(cls, finding: Finding) -> tuple[str, ...] | None:
        """A proven origin is a cause of its own, unless values were heading for an overflow."""
        return None if finding.layer is None else _BLOW_UPS

    def __post_init__(self) -> None:
        # The rows of the latest step, which the next batch may continue, and of the one before.
        self._current: Array | None = None
        self._previous: Array | None = None

    def on_rows(self, rows: Array) -> None:
        self._learn_new_series(rows)
        if not (self.faulty or self.side_metrics or is_nonfinite(rows).any()):
            # The usual case costs no loop over steps.
            steps = rows["step"]
            self._remember(rows.compress(steps == steps[-1] - 1))
            self._remember(rows.compress(steps == steps[-1]))
            return
        rows = rows[np.argsort(rows["step"], kind="stable")]
        for step_rows in np.split(rows, run_starts(rows["step"])[1:]):
            self._judge(step_rows)

    def on_calls(self, calls: Sequence[OddCall]) -> None:
        labels = [call.label for call in calls if call.reason == "non-finite" and call.label]
        if labels and self.label is None and (known := self.findings.get("")):
            self.label = labels[0]
            self.report(self._labelled(known))

    def _labelled(self, finding: Finding) -> Finding:
        if self.label is None:
            return finding
        summary = f"{finding.summary} The first such request was `{self.label}`."
        return replace(finding, summary=summary, label=self.label)

    def _learn_new_series(self, rows: Array) -> None:
        self.seen = widened(self.seen, len(self.layout.series), 0)
        fresh = rows[self.seen[rows["series"]] == 0]
        if not len(fresh):
            return
        self.seen[fresh["series"]] = 1
        firsts = fresh[np.unique(fresh["series"], return_index=True)[1]]
        for row in firsts[is_nonfinite(firsts)]:
            if self._may_be_usual(self.layout.series[row["series"]], bool(row["nans"])):
                self.usual.add(int(row["series"]) * 2 + bool(row["nans"]))

    def _remember(self, rows: Array) -> Array:
        """Add rows of one step to the evidence, and return all that is known of that step."""
        if not len(rows):
            return rows
        current = self._current
        if current is not None and current["step"][0] == rows["step"][0]:
            rows = (
                np.concatenate([current, rows], dtype=PART)
                if len(current) < _MOST_ROWS
                else current
            )
        else:
            self._previous = current
        self._current = rows
        return rows

    def _judge(self, new_rows: Array) -> None:
        step = int(new_rows["step"][0])
        rows = self._remember(new_rows)
        is_firing = self.faulty or self.side_metrics
        if not (is_firing or step == self.first_step or is_nonfinite(new_rows).any()):
            return
        evidence = self._without_side_metrics(self._evidence(rows))
        faults = evidence.faults()
        self.faulty.difference_update(rows["series"].tolist())
        self.faulty.update(fault.series for fault in faults)
        if faults:
            self._report(step, evidence)
        elif not self.faulty:
            self.first_step = self.label = None
            self.clear(step)

    def _without_side_metrics(self, evidence: Evidence) -> Evidence:
        """Reports those that no critical fault explains, and returns the rest of the evidence."""
        faults, known = evidence.faults(), self.findings.get("")
        for each in evidence.of("metric"):
            key = None if each.is_fault else self.side_metrics.pop(each.series, None)
            if key is not None and key not in self.side_metrics.values():
                self.clear(evidence.step, key)
        new = [
            fault
            for fault in faults
            if _is_side_metric(fault.name)
            and fault.series not in self.faulty
            and fault.series not in self.side_metrics
        ]
        if new and "critical" not in (_severity(evidence), known and known.own_severity):
            sound = [each for each in evidence.observations if not each.is_fault]
            own = dataclasses.replace(evidence, observations=[*sound, *new])
            key = f"metric {new[0].name.tensor}"
            self.side_metrics |= dict.fromkeys((each.series for each in new), key)
            self.report(self._finding(own, evidence.step), key)
        rest = [each for each in evidence.observations if each.series not in self.side_metrics]
        return dataclasses.replace(evidence, observations=rest)

    def _report(self, step: int, evidence: Evidence) -> None:
        if self.first_step is None:
            self.first_step = step
        finding, known = self._finding(evidence, self.first_step), self.findings.get("")
        if known is not None and step != known.step:
            # Later steps show effects. They count if they are graver, or give the origin.
            is_graver = (known.own_severity, finding.severity) == ("warning", "critical")
            if known.layer is None and finding.layer is not None and not is_graver:
                finding = replace(finding, severity=known.own_severity)
            elif not is_graver:
                return
            elif known.layer is not None:
                summary = f"{finding.summary} It began with this: {known.summary}"
                self.report(replace(finding, layer=known.layer, summary=summary, label=self.label))
                return
        self.report(self._labelled(finding))

    def _finding(self, evidence: Evidence, since: int) -> Finding:
        layer, summary, advice = diagnose(evidence, self.layout.layers, since)
        faults = evidence.faults()
        # A sample shows the most, and a metric the least.
        first = min(
            faults, key=lambda f: (_is_side_metric(f.name), f.name.kind == "metric", bool(f.point))
        )
        finding = Finding(
            step=evidence.step,
            since=since,
            uncertainty=_HALVING_STEPS if self._has_scale_collapsed() else 0,
            severity=_severity(evidence),
            layer=layer,
            summary=summary,
            advice=advice,
            measure="non-finite rows" if first.point else "non-finite values",
            observed=first.nans + first.infs,
            expected=0.0,
            was_skipped=evidence.was_skipped and evidence.step == since,
            is_passed_on=advice == OF_OTHER_STAGE,
            plot=Plot(first.point.side)
            if first.point
            else Plot.of_series(self.layout.series[first.series], "rms"),
        )
        # Missing values that an input has always had may be what came in this time.
        # Under a loss scaler, no gradient counts as a fault, but a NaN loss has its rows there.
        side = {"": "input", None: "grad_output"}.get(layer)
        concerned = [
            each.series
            for each in evidence.observations
            if each.point and (each.is_fault or each.point.side == side)
        ]
        return with_rows(finding, self.context.odd_rows.nonfinite(since, concerned), self.layout)

    def _has_scale_collapsed(self) -> bool:
        rows = self._current
        low = [] if rows is None else rows["series"][rows["max"] < 1].tolist()
        # Between samples the scale is not sent, but the steps that were skipped in vain are.
        before = [] if self._previous is None else self._previous["series"].tolist()
        facts = ((low, LOSS_SCALE), (before, SKIPPED))
        return any(self.layout.series[n][1:] == ("", "state", f) for own, f in facts for n in own)

    def _evidence(self, rows: Array) -> Evidence:
        usual = self.usual
        names = [_as_metric(self.layout.series[number]) for number in rows["series"].tolist()]
        facts: dict[tuple[str, str], float] = {}
        for name, value in zip(names, rows["max"].tolist(), strict=True):
            if name.kind == "state":
                facts[name.layer, name.tensor] = max(facts.get((name.layer, name.tensor), 0), value)
        # A scale below 1 has been lowered in vain, so it is not what overflows.
        is_scaled = facts.get(("", LOSS_SCALE), 0) >= 1
        columns = (rows["series"], rows["nans"], rows["infs"], is_nonfinite(rows))
        observations = []
        for name, number, nans, infs, is_bad in zip(
            names, *(c.tolist() for c in columns), strict=True
        ):
            point = self.layout.point(number) if name.kind == "state" else None
            is_measured = point or name.kind not in ("state", "statistic", "signal")
            if not is_measured or (is_scaled and name.kind in _GRADIENT_KINDS):
                continue
            is_usual = number * 2 + 1 in usual or (not nans and number * 2 in usual)
            counts = (nans, infs * is_bad)
            observations.append(Observation(number, name, *counts, is_bad and is_usual, point))
        step = int(rows["step"][0])
        return Evidence(
            step,
            _without_masks(observations),
            had_finite_inputs={
                layer: was > 0 for (layer, fact), was in facts.items() if fact == FINITE_INPUTS
            },
            follows_clean_gradients=step == self.context.start_step or self._was_clean(step - 1),
            sources={layer: was for (layer, fact), was in facts.items() if fact == FAULT_SOURCE},
            has_peers=self.context.world_size > 1,
            was_skipped=facts.get(("", SKIPPED), 0) > 0,
        )

    def _was_clean(self, step: int) -> bool:
        rows = self._previous
        if rows is None or rows["step"][0] != step or is_nonfinite(rows).any():
            return False
        return any(self.layout.series[n].kind == "param_grad" for n in rows["series"].tolist())

    def _may_be_usual(self, name: SeriesName, has_nans: bool) -> bool:
        kind = measured.side if (measured := measured_by(*name[2:])) else name.kind
        if has_nans:
            layer = self.layout.layers.get(name.layer)
            return kind == "input" and (layer.root if layer else not name.layer)
        return kind in ("input", "output", "param") or _is_side_metric(name)


def _without_masks(observations: list[Observation]) -> list[Observation]:
    """Rows' sizes do not show whether infinities are a mask.

    At the model's two ends, where masks come in and go out, they count only beside other harm.
    """
    last = next(
        (e.point for e in reversed(observations) if e.point and e.point.side == "output"), None
    )

    def may_be_mask(each: Observation) -> bool:
        is_at_end = each.point and (each.point.side == "input" or each.point == last)
        return bool(is_at_end and not each.nans and "loss" not in each.name.tensor)

    is_harmed = any(each.is_fault and not may_be_mask(each) for each in observations)
    has_input = any(each.is_fault and each.name.kind == "input" for each in observations)

    def counts(each: Observation) -> bool:
        is_input = each.point is not None and each.point.side == "input"
        return not may_be_mask(each) or (has_input if is_input else is_harmed)

    return [each if counts(each) else each._replace(infs=0) for each in observations]


def _as_metric(name: SeriesName) -> SeriesName:
    """The true loss counts as a logged one does."""
    return name._replace(kind="metric") if name[1:] == ("", "signal", LOSS) else name


def _is_side_metric(name: SeriesName) -> bool:
    return name.kind == "metric" and not is_loss(name)


def _severity(evidence: Evidence) -> Severity:
    """A side metric, or infinities that go nowhere, need not mean that the training is lost."""
    for fault in evidence.faults():
        if fault.name.kind == "metric":
            if is_loss(fault.name):
                return "critical"
        elif fault.point is not None:
            if fault.nans or fault.point.side in BACKWARD:
                return "critical"
        elif fault.nans or fault.name.kind not in ("input", "output"):
            return "critical"
    return "warning"
