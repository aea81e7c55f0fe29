"""A single batch or request that lies far outside all that came before."""

from msgspec.structs import replace
from pydantic import Field

from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, Plot
from layerwatch_server._alerting.inputs.account import account, subject
from layerwatch_server._alerting.inputs.track import Reading

_QUIET_STRETCHES = 10
_MOST_NAMED = 5


class OddInputSettings(Settings):
    margin: float = Field(
        default=1.0, ge=1, description="Multiplies the distance from which one is odd."
    )


class OddInput(Detector[OddInputSettings]):
    """A batch or request differs grossly from the baseline."""

    name = "odd_input"
    plot = Plot("input", "std")
    defaults = OddInputSettings()
    caused_by = ("input_shift", "input_form", "repeated_input", "input_drift")
    modes = ("train", "serve")

    # By input: the first finding, the calls that followed it, and the usual ones since.
    firsts: dict[str, Finding] = {}
    others: dict[str, list[str]] = {}
    quiet: dict[str, int] = {}

    def on_reading(self, reading: Reading) -> None:
        if reading.name.kind != "input" or reading.is_validation:
            return
        key = reading.key
        margin = self.settings.margin * (10 if self.context.do_inputs_move else 1)
        if reading.oddness >= margin:
            self.quiet[key] = 0
            self._add(reading)
        elif key in self.firsts:
            self.quiet[key] += reading.calls.length
            if self.quiet[key] >= _QUIET_STRETCHES * reading.track.pace.stretch // 2:
                del self.firsts[key], self.others[key], self.quiet[key]
                self.clear(reading.step, key)

    def _add(self, reading: Reading) -> None:
        key, mark = reading.key, reading.calls.first
        if reading.baseline is None or reading.extreme is None:
            return
        if key not in self.firsts:
            told = account(reading.extreme, reading.baseline)
            self.others[key] = []
            self.firsts[key] = Finding(
                step=mark.step,
                since=mark.step,
                layer="",
                label=mark.label,
                summary=f"{subject(reading)} was {told.state} at {mark}.",
                advice=told.advice,
                measure=told.measure,
                observed=told.observed,
                expected=told.expected,
            )
        elif len(self.others[key]) <= _MOST_NAMED:
            self.others[key].append(str(mark))
        first, others = self.firsts[key], self.others[key]
        named = ", ".join(others[:_MOST_NAMED]) + (" and more" if others[_MOST_NAMED:] else "")
        also = f" It was odd at {named} too." if others else ""
        self.report(replace(first, summary=first.summary + also), key)
