"""Checks the arguments of `watch`, so that a wrong one raises before anything is hooked."""

import math
import numbers
import operator
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, SupportsIndex

from layerwatch._base.text import as_name, require_among
from layerwatch_proto import limits
from layerwatch_proto.messages import (
    RECORD_KINDS,
    RUN_ID_PATTERN,
    SEVERITIES,
    VALUE_KINDS,
    Severity,
)

_SAMPLED_KINDS = [kind for kind in RECORD_KINDS if kind not in VALUE_KINDS]


def whole_number(argument: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise TypeError(f"`{argument}` must be an integer, not {value!r}")
    number = operator.index(value)
    if not least <= number <= limits.LARGEST_COUNT // 2:
        raise ValueError(f"`{argument}` must be between {least} and 2^52, not {number}")
    return number


def seconds(argument: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"`{argument}` must be a number of seconds, not {value!r}")
    if not 0.001 <= float(value) < math.inf:
        raise ValueError(f"`{argument}` must be at least 0.001 seconds, not {value}")
    return float(value)


def name(argument: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"`{argument}` must be a string, not {value!r}")
    if not 0 < len(value) <= limits.NAME_CHARS:
        raise ValueError(f"`{argument}` must have 1 to {limits.NAME_CHARS} characters")
    return as_name(value)


def run_id(argument: str, value: object) -> str | None:
    if value is None:
        return None
    text = name(argument, value)
    if len(text) > limits.RUN_ID_CHARS or not re.match(RUN_ID_PATTERN, text):
        raise ValueError(
            f"`{argument}` must have at most {limits.RUN_ID_CHARS} characters, with no slash or "
            f"control character, and not dots alone: {text!r}"
        )
    return text


def job_id() -> str | None:
    """The id that all of a job's runs share, unless they are given one."""
    return run_id("LAYERWATCH_RUN_ID", os.environ.get("LAYERWATCH_RUN_ID") or None)


def tags(values: str | Iterable[str]) -> list[str]:
    checked = [name("tags", tag) for tag in ([values] if isinstance(values, str) else values)]
    if len(checked) > limits.TAGS:
        raise ValueError(f"`tags` takes at most {limits.TAGS} tags")
    return list(dict.fromkeys(checked))


def severity(argument: str, value: Any) -> Severity:
    if value not in SEVERITIES:
        raise ValueError(f"`{argument}` must be one of {', '.join(SEVERITIES)}, not {value!r}")
    return SEVERITIES[SEVERITIES.index(value)]


def listed(argument: str, value: Any, kind: Any = Callable) -> list[Any]:
    """None, one of a kind, or several."""
    if value is None:
        return []
    is_one = isinstance(value, kind | str) or not isinstance(value, Iterable)
    found = [value] if is_one else list(value)
    for each in found:
        if not isinstance(each, kind):
            wanted = "what `layerwatch.checks` makes" if argument == "checks" else "functions"
            raise TypeError(f"`{argument}` takes {wanted}, not {each!r}")
    return found


def function_name(function: object, given: str | None) -> str:
    if not callable(function):
        raise TypeError(f"a function is needed, not {function!r}")
    own = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    return name("name", own.strip("<>") if given is None else given)


def intervals(value: object) -> dict[str, int]:
    if not isinstance(value, Mapping | None):
        raise TypeError(f'`kinds_every` must be a dict such as {{"param": 100}}, not {value!r}')
    for kind in value or ():
        require_among("kinds_every", kind, _SAMPLED_KINDS)
    return {kind: whole_number("kinds_every", n, 1) for kind, n in (value or {}).items()}


def folder(argument: str, value: object) -> Path | None:
    if not isinstance(value, str | os.PathLike | None) or value == "":
        raise TypeError(f"`{argument}` must be a folder's path, not {value!r}")
    if value is None:
        return None
    path = Path(value).expanduser().absolute()
    if file := next((each for each in (path, *path.parents) if each.is_file()), None):
        raise ValueError(f"`{argument}`: {file} is a file, not a folder")
    return path


def flag(argument: str, value: object) -> bool:
    """The text "false", as from a config file, would otherwise turn it on."""
    if not isinstance(value, bool):
        raise TypeError(f"`{argument}` must be True or False, not {value!r}")
    return value


def column(argument: str, value: object) -> str | None:
    if isinstance(value, bool) or not isinstance(value, str | int | None):
        raise TypeError(f"`{argument}` must be a name or a position, not {value!r}")
    return None if value is None else str(value)
