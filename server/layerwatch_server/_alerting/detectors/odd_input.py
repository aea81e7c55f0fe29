"""A single batch or request that lies far outside all that came before."""

from msgspec.structs import replace
from pydantic import Field

from layerwatch_proto.boundaries import BACKWARD
from layerwatch_proto.messages import OddFeatures
from layerwatch_proto.parts import Array
from layerwatch_proto.sketches import Summary
from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, Plot, and_others, number
from layerwatch_server._alerting.inputs.explanation import Explanation, explain_difference, subject
from layerwatch_server._alerting.inputs.table_tracker import ScoredProfile
from layerwatch_server._alerting.inputs.table_words import title
from layerwatch_server._alerting.inputs.tracker import Mark, ScoredSketch
from layerwatch_server._alerting.odd_rows import with_rows

_QUIET_STRETCHES = 10
_QUIET_CALLS = 128
# So many ranges outside, a value is wrong in another way than one that is merely far.
_GROSS_RANGES = 10
_MOST_NAMED = 5
# Inputs that move by themselves often leave their baseline, so they must go this much farther.
_MOVING_FACTOR = 10


class OddInputSettings(Settings):
    """The settings of `odd_input`."""

    margin: float = Field(
        default=1.0, ge=1, description="Multiplies the distance from which one is odd."
    )


class OddInput(Detector[OddInputSettings]):
    """A batch or request differs grossly from the baseline."""

    name = "odd_input"
    plot = Plot("input", "std")
    defaults = OddInputSettings()
    caused_by = ("input_shift", "input_form", "repeated_input", "input_drift")
    is_of_one_request = True
    modes = ("train", "serve")

    # By input: the first finding, the calls that followed it, and the usual ones since.
    firsts: dict[str, Finding] = {}
    others: dict[str, list[str]] = {}
    quiet: dict[str, int] = {}
    # By input: the ways in which calls have been odd since the last long quiet.
    ways: dict[str, list[str]] = {}
    # By table: the number of its latest odd request.
    latest_odd: dict[str, int] = {}

    @classmethod
    def causes_of(cls, finding: Finding) -> tuple[str, ...] | None:
        return (*cls.caused_by, *["non_finite"] * (finding.measure == "share missing"))

    def on_sketch(self, scored: ScoredSketch) -> None:
        if scored.name.kind != "input" or scored.is_validation:
            return
        key = scored.key
        margin = self.settings.margin * (_MOVING_FACTOR if self.context.do_inputs_move else 1)
        if scored.oddness >= margin:
            self._add(scored)
            self.quiet[key] = 0
        elif key in self.firsts:
            self.quiet[key] += scored.calls.length
            if self.quiet[key] >= _QUIET_STRETCHES * scored.tracker.periods.stretch // 2:
                del self.firsts[key], self.others[key], self.quiet[key]
                self.ways.pop(key, None)
                self.clear(scored.step, key)

    def on_odd_features(self, odd: OddFeatures) -> None:
        name, mark = self.layout.series[odd.series], Mark(odd.step, odd.number, odd.label)
        worst = odd.features[0] if odd.features else None
        # The client has judged it, so only a wider margin can excuse it.
        is_near = worst is None or (worst.observed or 0) < _GROSS_RANGES * (
            self.settings.margin - 1
        )
        if odd.way == "outside" and is_near:
            return
        key = f"{name.layer}/columns"
        # After usual calls, one that is odd in another way is another fault.
        way = f"{odd.way} {odd.count > 1} {worst and (worst.observed or 0) >= _GROSS_RANGES}"
        is_new = way not in self.ways.get(key, []) and odd.number > self.latest_odd.get(key, -2) + 1
        self.latest_odd[key], self.ways[key] = odd.number, sorted({*self.ways.get(key, []), way})
        if is_new or key not in self.firsts:
            self.clear(odd.step, key)
            self.firsts[key], self.others[key] = _of_features(odd, name.tensor, mark), []
        elif len(self.others[key]) <= _MOST_NAMED:
            self.others[key].append(str(mark))
        self._report(key)

    def on_profile(self, scored: ScoredProfile) -> None:
        key, first = f"{scored.name.layer}/columns", scored.profile.number or 0
        if key in self.firsts and first > self.latest_odd[key] + _QUIET_CALLS:
            del self.firsts[key], self.others[key], self.ways[key]
            self.clear(scored.profile.step, key)

    def on_accept(self, step: int) -> None:
        self.firsts, self.others, self.quiet, self.ways = {}, {}, {}, {}
        self.clear_all(step)

    def _new_way(self, key: str, call: Array, baseline: Summary) -> Explanation | None:
        """After usual calls, one that is odd in another way is another fault."""
        if key in self.firsts and not self.quiet[key]:
            return None
        explanation = explain_difference(call, baseline)
        way = f"{explanation.measure} {explanation.observed > explanation.expected}"
        if way in self.ways.setdefault(key, []):
            return None
        self.ways[key].append(way)
        return explanation

    def _add(self, scored: ScoredSketch) -> None:
        key, mark = scored.key, scored.calls.first
        if scored.baseline is None or scored.extreme is None:
            return
        explanation = self._new_way(key, scored.extreme, scored.baseline)
        if explanation is not None:
            self.clear(mark.step, key)
            self.others[key] = []
            finding = Finding(
                step=mark.step,
                since=mark.step,
                layer="",
                label=mark.label,
                summary=f"{subject(scored)} was {explanation.state} at {mark}.",
                advice=explanation.advice,
                measure=explanation.measure,
                observed=explanation.observed,
                expected=explanation.expected,
            )
            forward = {each.series for each in self.layout.points if each.side not in BACKWARD}
            odd = self.context.odd_rows.clearest(mark.step, forward)
            self.firsts[key] = with_rows(finding, odd, self.layout)
        elif len(self.others[key]) <= _MOST_NAMED:
            self.others[key].append(str(mark))
        self._report(key)

    def _report(self, key: str) -> None:
        first, others = self.firsts[key], self.others[key]
        named = ", ".join(others[:_MOST_NAMED]) + (" and more" if others[_MOST_NAMED:] else "")
        also = f" It was odd at {named} too." if others else ""
        self.report(replace(first, summary=first.summary + also), key)


def _of_features(odd: OddFeatures, tensor: str, mark: Mark) -> Finding:
    finding = Finding(
        step=odd.step,
        since=odd.step,
        layer="",
        label=odd.label,
        summary=f"The input `{tensor}` was blank at {mark}.",
        advice="Check where that request came from, and how its values were filled in and scaled.",
    )
    if odd.way == "blank" or not odd.features:
        return finding
    worst = odd.features[0]
    said = (
        "had no value"
        if odd.way == "missing"
        else f"lay outside the usual range, by {number(worst.observed or 0)} times its width"
    )
    others = and_others(odd.count, "column")
    return replace(
        finding,
        summary=f"At {mark}, {title(worst.index, worst.name, 'column', tensor)}{others} {said}.",
        measure=worst.measure,
        observed=worst.observed,
        expected=worst.expected,
        features=odd.features,
    )
