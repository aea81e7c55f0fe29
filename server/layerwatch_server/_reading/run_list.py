"""Filters and sorts runs."""

import json
import operator
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, get_args

from layerwatch_proto.configs import flattened
from layerwatch_proto.masking import masked
from layerwatch_server._alerting.detectors import DETECTORS
from layerwatch_server._alerting.policy import Policy
from layerwatch_server._alerting.rule import matches
from layerwatch_server._reading import history
from layerwatch_server._reading.diff import is_same
from layerwatch_server._reading.digests import AGGREGATES, Digests, HealthStatus, Metrics
from layerwatch_server._store.control import ControlStore
from layerwatch_server._store.control_runs import DeletedError
from layerwatch_server._store.rows import RunRow, StreamRow

_SORT_FIELDS = ("created", "name", "project", "owner", "state", "health", "last_step", "last_seen")
_PREFIXES = ("config", *AGGREGATES)
SORT_PATTERN = rf"^-?({'|'.join(_SORT_FIELDS)}|({'|'.join(_PREFIXES)})\..+)$"
_CONDITION = re.compile(r"([^<>!=]+)(<=|>=|!=|==|<|>|=)(.*)", re.DOTALL)
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_DIGITS = re.compile(r"([0-9]{1,50})")
# A project that turns one of these off is blind to the commonest faults.
_MAIN_DETECTORS = {"non_finite", "explosion", "loss_divergence", "odd_input", "input_shift"}
_MISSING = object()


class ConditionError(ValueError):
    """Why a condition on a run cannot be parsed."""


class Listing:
    """Where one request's runs get their facts."""

    def __init__(self, control: ControlStore, digests: Digests, policy: Policy) -> None:
        self.control = control
        self.digests = digests
        self.disabled = cache(
            lambda project: [x for x in DETECTORS if not policy.settings(project, x).enabled]
        )


class LazyRun:
    """A run in a list, whose facts are loaded only if a filter, a sort or the answer asks."""

    def __init__(self, listing: Listing, row: RunRow) -> None:
        self.row = row
        self._listing = listing

    @cached_property
    def streams(self) -> list[StreamRow]:
        return self._listing.control.runs.streams(self.row.number)

    @cached_property
    def config(self) -> dict[str, Any]:
        return dict(flattened(masked(json.loads(self.row.config))))

    @cached_property
    def alert_counts(self) -> dict[str, dict[str, int]]:
        return self._listing.control.alerts.counts(self.row.number)

    @cached_property
    def metrics(self) -> Metrics:
        return self._listing.digests.metrics(self.row, self.streams)

    @property
    def health(self) -> dict[str, Any]:
        off = self._listing.disabled(self.row.project)
        disabled = [name for name in off if self.row.mode in DETECTORS[name].modes]
        lacking = self._listing.digests.lacking(self.row, self.streams)
        is_partial = lacking or not _MAIN_DETECTORS.isdisjoint(disabled)
        raised = [each for each in ("critical", "warning") if each in self.alert_counts["raised"]]
        status = raised[0] if raised else "partial" if is_partial else "healthy"
        return {"status": status, "lacking": lacking, "disabled": disabled}

    def value(self, field: str) -> Any:
        """None if it has no such value."""
        if field.partition(".")[0] in _PREFIXES:
            return None if (found := self.looked_up(field)) is _MISSING else found
        if field == "state":
            return history.state(history.latest_attempt(self.streams), time.time())
        if field == "health":
            return get_args(HealthStatus).index(self.health["status"])
        if field == "last_step":
            return history.last_step(self.streams)
        if field == "last_seen":
            return max(stream.last_seen for stream in self.streams)
        return getattr(self.row, field)

    def looked_up(self, key: str) -> Any:
        """A key without a prefix is the config's, or else a metric's last value."""
        prefix, _, name = key.partition(".")
        if prefix not in _PREFIXES or not name:
            prefix, name = "config" if key in self.config else "last", key
        if prefix == "config":
            return self.config.get(name, _MISSING)
        return getattr(self.metrics.get(name), prefix, _MISSING)


@dataclass(frozen=True)
class RunFilter:
    """The conditions that a run must meet to be listed."""

    name: str | None = None
    owner: str | None = None
    # A run has all of the tags, any of the states and healths, and meets all of the conditions.
    tags: Sequence[str] = ()
    states: Sequence[str] = ()
    healths: Sequence[str] = ()
    of_config: Sequence[str] = ()
    conditions: Sequence[str] = ()

    def apply(self, listing: Listing, rows: Iterable[RunRow]) -> Iterator[LazyRun]:
        tests = [_test(each, "config", "config.") for each in self.of_config]
        tests += [_test(each, "where", "") for each in self.conditions]
        for run in (LazyRun(listing, row) for row in rows):
            with suppress(DeletedError):
                if self._keeps(run) and all(test(run) for test in tests):
                    yield run

    def _keeps(self, run: LazyRun) -> bool:
        return (
            (self.name is None or matches(run.row.name, self.name))
            and self.owner in (None, run.row.owner)
            and (not self.tags or set(self.tags) <= set(json.loads(run.row.tags)))
            and (not self.states or run.value("state") in self.states)
            and (not self.healths or run.health["status"] in self.healths)
        )


def in_order(runs: Iterable[LazyRun], sort: str) -> list[int]:
    """Their numbers. Runs without the value come last, whichever the direction."""
    values = []
    for run in runs:
        with suppress(DeletedError):
            values.append((run.value(sort.removeprefix("-")), run.row.number))
    known = [each for each in values if each[0] is not None]
    known.sort(key=lambda each: _sort_key(each[0]), reverse=sort.startswith("-"))
    return [number for _, number in (*known, *(each for each in values if each[0] is None))]


def _sort_key(value: object) -> tuple[int, float, list[int | str]]:
    """In a text, 2 comes before 10."""
    if isinstance(value, int | float):
        return 0, value, []
    pieces = _DIGITS.split(str(value).casefold())
    return 1, 0, [int(each) if at % 2 else each for at, each in enumerate(pieces)]


def _test(condition: str, parameter: str, prefix: str) -> Callable[[LazyRun], bool]:
    if not (match := _CONDITION.fullmatch(condition)):
        raise ConditionError(
            f"`{parameter}`: {condition[:100]!r} is not like `lr<0.01` or `opt.name=adam`"
        )
    key, sign, text = (part.strip() for part in match.groups())
    wanted = _parsed(text)
    if sign in _ORDERINGS and not _is_number(wanted):
        raise ConditionError(f"`{parameter}`: `{sign}` needs a number, not {text[:100]!r}")

    def test(run: LazyRun) -> bool:
        value = run.looked_up(prefix + key)
        if sign in _ORDERINGS:
            return _is_number(value) and _ORDERINGS[sign](value, wanted)
        return (is_same(value, wanted) or value == text) == (sign != "!=")

    return test


def _parsed(text: str) -> Any:
    """As JSON or Python writes it, or else as text."""
    for parse in (json.loads, float):
        with suppress(ValueError, RecursionError):
            return parse(text)
    return {"True": True, "False": False, "None": None}.get(text, text)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
