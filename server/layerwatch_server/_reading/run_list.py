"""Filters and sorts runs."""

import json
import operator
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from layerwatch_proto.configs import flattened
from layerwatch_proto.masking import masked
from layerwatch_server._alerting.rule import matches
from layerwatch_server._reading import history
from layerwatch_server._reading.diff import is_same
from layerwatch_server._store.control import ControlStore
from layerwatch_server._store.rows import RunRow, StreamRow

_SORT_FIELDS = ("created", "name", "project", "owner", "state", "last_step", "last_seen")
SORT_PATTERN = rf"^-?({'|'.join(_SORT_FIELDS)}|config\..+)$"
_CONDITION = re.compile(r"([^<>!=]+)(<=|>=|!=|==|<|>|=)(.*)", re.DOTALL)
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class ConditionError(ValueError):
    """Why a condition on a run's config cannot be parsed."""


class LazyRun:
    """A run in a list, whose streams and config are loaded only if a filter or a sort asks."""

    def __init__(self, control: ControlStore, row: RunRow) -> None:
        self.row = row
        self._control = control

    @cached_property
    def streams(self) -> list[StreamRow]:
        return self._control.runs.streams(self.row.number)

    @cached_property
    def config(self) -> dict[str, Any]:
        return dict(flattened(masked(json.loads(self.row.config))))

    def value(self, field: str) -> Any:
        if field.startswith("config."):
            return self.config.get(field.removeprefix("config."))
        if field == "state":
            return history.state(history.latest_attempt(self.streams), time.time())
        if field == "last_step":
            return history.last_step(self.streams)
        if field == "last_seen":
            return max(stream.last_seen for stream in self.streams)
        return getattr(self.row, field)


@dataclass(frozen=True)
class RunFilter:
    """The conditions that a run must meet to be listed."""

    name: str | None = None
    owner: str | None = None
    # A run has all of the tags, any of the states, and meets all of the conditions.
    tags: Sequence[str] = ()
    states: Sequence[str] = ()
    conditions: Sequence[str] = ()

    def apply(self, control: ControlStore, rows: Iterable[RunRow]) -> Iterator[LazyRun]:
        tests = list(map(_test, self.conditions))
        return (
            run
            for run in (LazyRun(control, row) for row in rows)
            if (self.name is None or matches(run.row.name, self.name))
            and self.owner in (None, run.row.owner)
            and (not self.tags or set(self.tags) <= set(json.loads(run.row.tags)))
            and all(test(run.config) for test in tests)
            and (not self.states or run.value("state") in self.states)
        )


def in_order(runs: Iterable[LazyRun], sort: str) -> list[int]:
    """Their numbers. Runs without the value come last, whichever the direction."""
    values = [(run.value(sort.removeprefix("-")), run.row.number) for run in runs]
    known = [each for each in values if each[0] is not None]
    known.sort(key=lambda each: _sort_key(each[0]), reverse=sort.startswith("-"))
    return [number for _, number in (*known, *(each for each in values if each[0] is None))]


def _sort_key(value: object) -> tuple[float, float, str]:
    return (0, value, "") if isinstance(value, int | float) else (1, 0, str(value).casefold())


def _test(condition: str) -> Callable[[dict[str, Any]], bool]:
    if not (match := _CONDITION.fullmatch(condition)):
        raise ConditionError(
            f"`config`: {condition[:100]!r} is not like `lr<0.01` or `opt.name=adam`"
        )
    key, sign, text = (part.strip() for part in match.groups())
    wanted = _parsed(text)
    if sign in _ORDERINGS:
        if not _is_number(wanted):
            raise ConditionError(f"`config`: `{sign}` needs a number, not {text[:100]!r}")
        return lambda config: _is_number(config.get(key)) and _ORDERINGS[sign](config[key], wanted)

    def is_equal(config: dict[str, Any]) -> bool:
        return key in config and (is_same(config[key], wanted) or config[key] == text)

    return (lambda config: not is_equal(config)) if sign == "!=" else is_equal


def _parsed(text: str) -> Any:
    """As JSON or Python writes it, or else as text."""
    for parse in (json.loads, float):
        with suppress(ValueError, RecursionError):
            return parse(text)
    return {"True": True, "False": False, "None": None}.get(text, text)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
