"""Evaluates a user's own rule: thresholds, ratios to a baseline, and absence."""

import numpy as np
from msgspec import field

from layerwatch_proto.fields import measure
from layerwatch_proto.parts import Array
from layerwatch_server._alerting.columns import widened
from layerwatch_server._alerting.detector import Clock, Detector
from layerwatch_server._alerting.finding import Finding, Plot, and_others, number, quoted
from layerwatch_server._alerting.layout import Slot
from layerwatch_server._alerting.rule import Rule
from layerwatch_server._alerting.steps import Step

# These are measured once a step, so they can be judged before the step is known to be over.
_WHOLE_AT_ONCE = ("metric", "param", "param_grad", "update")
_IDLE_SECONDS = 2.0
# Series that go wrong later get findings of their own. Past this many, they share the last.
_MOST_FINDINGS = 16


class UserRule(Detector[Rule]):
    """The detector that evaluates one `Rule` on one stream."""

    modes = ("train", "serve")

    # The rule that this state belongs to.
    definition: str = ""
    # By series: the step and the time since which it has met the condition, or for an absence, of
    # its last record; and its baseline, with the number of records in that.
    state: Array = field(default_factory=lambda: np.zeros((4, 0)))
    began: tuple[int, float] | None = None
    has_ended: bool = False
    # The series that the present findings stand for.
    reported: set[int] = field(default_factory=set)
    # After an edit: whether the condition must now hold for longer than it had to.
    must_last_longer: bool = False

    def __post_init__(self) -> None:
        self._selected = np.zeros(0, bool)
        self._is_whole = np.zeros(0, bool)
        self._is_edited = False

    def redefine(self, rule: Rule) -> None:
        """Keep what still holds after an edit. The next records decide on the findings."""
        old = Rule.model_validate_json(self.definition) if self.definition else rule
        self.definition = rule.model_dump_json()
        self.findings = {key: old.applied_to(each) for key, each in self.findings.items()}
        if old.condition != rule.condition:
            self.must_last_longer = (
                rule.for_steps > old.for_steps or rule.for_seconds > old.for_seconds
            )
            self._selected, self._is_whole = self._selected[:0], self._is_whole[:0]
            if old.absent != rule.absent:
                self.state = self.state[:, :0]
            elif old.field != rule.field and not rule.absent:
                self.state[2:] = np.nan
        self._is_edited = any(each.condition != rule.condition for each in self.findings.values())

    def on_step(self, step: Step) -> None:
        self._fit()
        rows = step.rows[self._selected[step.rows["series"]]]
        if self.settings.absent:
            self.state[0, rows["series"]] = step.number
            self._judge_absence(step.number, None)
        elif len(rows):
            self._judge(rows, is_final=True)

    def on_time(self, clock: Clock) -> None:
        self._fit()
        rows = clock.open_rows[self._selected[clock.open_rows["series"]]]
        if self.settings.absent and not self.has_ended:
            self._judge_silence(rows, clock)
        elif self._is_edited and not self._selected.any():
            self._clear_all(clock.step)
        elif not self.settings.absent:
            is_idle = clock.now - clock.progressed_at > _IDLE_SECONDS
            if len(rows := rows[self._is_whole[rows["series"]] | is_idle]):
                self._judge(rows, is_final=False)

    def on_end(self, end: object, step: int) -> None:
        self.has_ended = True

    def _fit(self) -> None:
        if new := self.layout.series[len(self._selected) :]:
            self._selected = np.append(self._selected, [self.settings.selects(n) for n in new])
            self._is_whole = np.append(self._is_whole, [n.kind in _WHOLE_AT_ONCE for n in new])
            self.state = widened(self.state, len(self._selected))
            self.state[:, np.flatnonzero(~self._selected)] = np.nan

    def _judge(self, rows: Array, is_final: bool) -> None:
        rule, series, step = self.settings, rows["series"], int(rows["step"][0])
        state = self.state if is_final else self.state.copy()
        since, since_time, baseline, count = state[:, series]
        values = measured = measure(rows, rule.field)
        above, below = rule.above, rule.below
        if (above, below) == (None, None):
            values = np.where(count >= rule.baseline_records, values / baseline, np.nan)
            above, below = rule.ratio_above, rule.ratio_below
        is_above = values > (np.inf if above is None else above)
        is_met = is_above | (values < (-np.inf if below is None else below))
        state[0, series] = since = np.where(is_met, np.fmin(since, step), np.nan)
        state[1, series] = since_time = np.where(is_met, np.fmin(since_time, rows["time"]), np.nan)
        # The baseline does not learn what the rule reports.
        learns = np.isfinite(measured) & ~is_met
        count, known = np.nan_to_num(count) + learns, np.nan_to_num(baseline)
        learnt = known + (measured - known) / np.minimum(count, rule.baseline_records)
        state[2, series], state[3, series] = np.where(learns, learnt, baseline), count

        has_lasted = (step - since >= rule.for_steps) & (
            rows["time"] - since_time >= rule.for_seconds
        )
        if self._is_edited and not self.must_last_longer:
            has_lasted = is_met
        if len(new := self._unreported(series[has_lasted], state[0] >= 0)):
            first = self._first(new)
            at = int(np.flatnonzero(series == first)[0])
            limit = float((above if is_above[at] else below) or 0)
            relation = "above" if is_above[at] else "below"
            is_ratio = values is not measured
            bound = (
                f"{number(limit)} times its baseline of {number(baseline[at])}"
                if is_ratio
                else number(limit)
            )
            what = f"{rule.field} of {self._title(first)}{and_others(len(new), 'record')}"
            summary = f"The {what} was {number(measured[at])} at step {step}, {relation} {bound}."
            expected = baseline[at] if is_ratio else limit
            self._fire(step, int(since[at]), first, summary, (rule.field, measured[at], expected))
            self.reported.update(new.tolist())
        elif self._is_edited and is_met.any():
            # It has not yet lasted as long as the rule now asks.
            self._clear_all(step)
        elif (is_final or self._is_edited) and not (state[0] >= 0).any():
            self._clear_all(step)

    def _unreported(self, series: Array, is_wrong: Array) -> Array:
        """Those of these that no finding stands for. After an edit, none does."""
        if self._is_edited:
            return series
        if self.findings and not self.reported:
            # State that was saved without them.
            self.reported = set(np.flatnonzero(is_wrong).tolist())
        return series[~np.isin(series, list(self.reported))] if self.reported else series

    def _clear_all(self, step: int) -> None:
        for key in list(self.findings):
            self.clear(step, key)
        self.reported, self._is_edited = set(), False

    def _judge_silence(self, open_rows: Array, clock: Clock) -> None:
        self.began = self.began or (self.context.start_step, clock.now)
        # Records' own times are by the client's clock, so arrivals are timed here.
        self.state[0, open_rows["series"]] = open_rows["step"]
        has_news = (self.state[0] >= 0) & (self.state[0] != self.state[2])
        self.state[1, has_news], self.state[2] = clock.now, self.state[0]
        if not self.findings:
            # Time in which no record could have arrived is no absence.
            self.state[1] = np.maximum(self.state[1], clock.receptive_since)
            self.began = (self.began[0], max(self.began[1], clock.receptive_since))
        self._judge_absence(clock.step, clock.now)

    def _judge_absence(self, step: int, now: float | None) -> None:
        rule = self.settings
        if now is None and rule.for_seconds:
            return
        series = np.flatnonzero(self.state[0] >= 0)
        if self.progress.is_replica:
            # The first replica answers for the weights, and for what has never come.
            series = series[self.layout.slot[series] != int(Slot.PARAM)]
            if not len(series):
                return
        last, last_time = (
            self.state[:2, series]
            if len(series)
            else np.array([self.began or (self.context.start_step, 0.0)]).T
        )
        is_absent = step - last > rule.for_steps if rule.for_steps else np.ones(len(last), bool)
        if now is not None and rule.for_seconds:
            is_absent &= now - last_time > rule.for_seconds
        if not is_absent.any():
            self._clear_all(step)
            return
        # With no series at all, what is absent has no number.
        absent = series[is_absent] if len(series) else series
        new = self._unreported(absent, np.isin(np.arange(self.state.shape[1]), absent))
        if len(new) or self._is_edited or not self.findings:
            since = int((self.state[0, new] if len(new) else last).min())
            first = self._first(new) if len(new) else None
            what = "what the rule selects" if first is None else self._title(first)
            summary = f"There has been no record of {what} since step {since}."
            self._fire(
                step,
                since,
                first,
                summary,
                ("steps without a record", step - since, rule.for_steps),
            )
            self.reported.update(new.tolist())

    def _first(self, series: Array) -> int:
        """In the order of execution."""

        def order(number: int) -> float:
            info = self.layout.layers.get(self.layout.series[number].layer)
            return np.inf if info is None or info.order is None else info.order

        first: int = min(series.tolist(), key=order)
        return first

    def _title(self, series: int) -> str:
        name = self.layout.series[series]
        if name.kind == "metric" or (name.kind == "signal" and not name.layer):
            return f"`{name.tensor}`"
        return f"the {name.kind} `{name.tensor}` of {quoted(name.layer)}"

    def _fire(
        self,
        step: int,
        since: int,
        series: int | None,
        summary: str,
        values: tuple[str, float, float],
    ) -> None:
        name = None if series is None else self.layout.series[series]
        finding = Finding(
            step=step,
            since=since,
            layer=name.layer if name and (name.layer or name.kind == "input") else None,
            summary=summary,
            advice=self.settings.advice,
            measure=values[0],
            observed=values[1],
            expected=values[2],
            plot=None if name is None else Plot.of_series(name, self.settings.field),
        )
        if self._is_edited:
            for key in [key for key in self.findings if key]:
                self.clear(step, key)
            self.reported, self._is_edited = set(), False
            self.report(finding)
        else:
            self.report(finding, str(min(len(self.findings), _MOST_FINDINGS - 1) or ""))
