"""A check as the user describes it, and what follows when it fails."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from layerwatch._base import arguments
from layerwatch._base.notices import Notices, deliberate, one_line
from layerwatch._base.text import as_name, as_text, require_among
from layerwatch._checks.error import CheckError
from layerwatch._checks.tap import Host, Tap
from layerwatch._checks.target import Target, Where
from layerwatch._steps.moment import Moment
from layerwatch_proto import limits
from layerwatch_proto.messages import CheckNote, Severity

Action = Literal["raise", "warn", "alert"]

_SEVERITIES: dict[Action, Severity] = {"raise": "critical", "alert": "warning", "warn": "info"}
# So that a check which fails now and then is one alert.
_QUIET_STEPS = 30


class Failure(NamedTuple):
    """What a check found, and where."""

    account: str
    layer: str | None = None
    kind: str | None = None
    tensor: str | None = None
    saved: Path | None = None


@dataclass(frozen=True, repr=False)
class Check:
    """A check, as `layerwatch.checks` makes it. It has no state, so runs can share one."""

    _name: str
    _action: Action
    _where: Where
    _tap: "Callable[[Host, Target, Outcomes], Tap]"

    def __post_init__(self) -> None:
        require_among("action", self._action, get_args(Action))

    def __repr__(self) -> str:
        return f"<layerwatch check {self._name!r}>"


class Outcomes:
    """Whether one check is failing in one run, and what follows when it begins to."""

    def __init__(
        self, name: str, action: Action, tell: Callable[[CheckNote], None], notices: Notices
    ) -> None:
        self.title = f"the check `{name}`"
        self._name = name
        self._action = action
        self._tell = tell
        self._notices = notices
        self._failed_at: int | None = None
        self._clean_since: int | None = None

    def passed(self, moment: Moment) -> None:
        if self._failed_at in (None, moment.step):
            return
        if self._clean_since is None:
            self._clean_since = moment.step
        elif abs(moment.step - self._clean_since) >= _QUIET_STEPS:
            self._tell(CheckNote(self._name, "resolved", self._clean_since))
            self._failed_at = self._clean_since = None

    def failed(self, moment: Moment, describe: Callable[[], Failure]) -> None:
        is_new = self._failed_at is None
        self._failed_at, self._clean_since = moment.step, None
        if not is_new and self._action != "raise":
            return
        account, layer, kind, tensor, saved = describe()
        message = one_line(f"The check `{self._name}` failed {_when(moment)}: {account}", 1500)
        if is_new:
            # An alert keeps the empty name for the model's input.
            origin = as_name(layer) if layer else layer if kind == "input" else None
            facts = (_SEVERITIES[self._action], origin, as_text(message))
            self._tell(CheckNote(self._name, "firing", moment.step, *facts))
        if self._action == "warn":
            self._notices.warn(f"{self.title} failed", message, about=str(layer))
        elif self._action == "raise":
            place = {"layer": layer, "kind": kind, "tensor": tensor}
            error = CheckError(message, check=self._name, step=moment.step, saved=saved, **place)
            raise deliberate(error)


def taps_for(given: object, host: Host, tell: Callable[[CheckNote], None]) -> dict[Tap, int]:
    """Each with its interval."""
    checks: list[Check] = arguments.listed("checks", given, Check)
    if len(checks) > limits.CHECKS:
        raise ValueError(f"`checks` takes at most {limits.CHECKS} checks")
    found, names = {}, Counter[str]()
    for check in checks:
        names[check._name] += 1
        name = check._name if names[check._name] == 1 else f"{check._name} {names[check._name]}"
        outcomes = Outcomes(as_name(name), check._action, tell, host.notices)
        tap = check._tap(host, Target(host.tree.layers, check._where), outcomes)
        found[tap] = check._where.every or 1
    return found


def _when(moment: Moment) -> str:
    request = moment.request
    if request is None:
        return f"at step {moment.step}" + " in validation" * moment.is_validation
    return f"at call {request.number}" + ("" if request.label is None else f" (`{request.label}`)")
