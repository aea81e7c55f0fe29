"""The rows that stood out in a stream's latest steps, for the findings that name them."""

from collections.abc import Container, Iterable

from msgspec.structs import replace

from layerwatch_proto.boundaries import NONFINITE_SCORE, Side
from layerwatch_proto.messages import OddRows, Row
from layerwatch_server._alerting.finding import Finding
from layerwatch_server._alerting.layout import Layout

# A finding of a sampled detector may reach this far back.
_KEPT_STEPS = 32
_MOST_OF_STEP = 16
_MOST_NAMED, _LONGEST_LABEL = 3, 80
_WAYS: dict[Side, str] = {"input": "input", "output": "activation", "grad_output": "gradient"}


class RecentOddRows:
    """What the client has found, by step. It is not saved over a restart."""

    def __init__(self) -> None:
        self._by_step: dict[int, list[OddRows]] = {}

    def add(self, found: Iterable[OddRows], open_step: int) -> None:
        oldest = open_step - _KEPT_STEPS
        self._by_step = {step: own for step, own in self._by_step.items() if step >= oldest}
        for each in found:
            if len(own := self._by_step.setdefault(each.step, [])) < _MOST_OF_STEP:
                own.append(each)

    def nonfinite(self, step: int, series: Iterable[int]) -> OddRows | None:
        """At the first of these series where only some rows were not finite."""
        own = {e.series: e for e in reversed(self._by_step.get(step, ())) if _is_nonfinite(e)}
        return next((own[number] for number in series if number in own), None)

    def clearest(self, step: int, series: Container[int] | None = None) -> OddRows | None:
        """At any boundary, or at one of these."""
        own = [
            each for each in self._by_step.get(step, ()) if series is None or each.series in series
        ]
        finite = [each for each in own if not _is_nonfinite(each)]
        return max(finite, key=lambda each: each.deviations, default=None)


def with_rows(finding: Finding, odd: OddRows | None, layout: Layout) -> Finding:
    """The finding, naming these rows. Only then does it point at the batch."""
    point = None if odd is None else layout.point(odd.series)
    if odd is None or point is None:
        return finding
    named = ", ".join(map(_named, odd.rows[:_MOST_NAMED]))
    named += " and more" * (len(odd.rows) > _MOST_NAMED)
    is_one, way = len(odd.rows) == 1, _WAYS.get(point.side, "gradient")
    if _is_nonfinite(odd):
        said = f"It shows first in row{'s' * (not is_one)} {named} of the batch."
    elif is_one:
        said = f"Row {named} of the batch stands out by its {way}."
    else:
        said = f"Rows {named} of the batch stand out by their {way}s."
    advice = f"Look at {'that row' if is_one else 'those rows'} first. {finding.advice}"
    return replace(finding, rows=odd.rows, summary=f"{finding.summary} {said}", advice=advice)


def _is_nonfinite(odd: OddRows) -> bool:
    return odd.deviations == NONFINITE_SCORE


def _named(row: Row) -> str:
    return f"{row.index}" + ("" if row.label is None else f" (`{row.label[:_LONGEST_LABEL]}`)")
