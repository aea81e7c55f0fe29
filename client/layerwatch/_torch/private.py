"""Looks private names up, and keeps track of what is lost where this torch lacks one."""

import sys
from operator import attrgetter
from pkgutil import resolve_name
from types import FrameType
from typing import Any

# What each name is needed for, and the same for those that this torch lacks. Both only grow.
needed: dict[str, str] = {}
missing: dict[str, str] = {}


def find(name: str, purpose: str, fallback: Any = None) -> Any:
    """The object with a name such as `torch:_C._autograd`, or else the fallback."""
    needed[name] = purpose
    try:
        return resolve_name(name)
    except (ImportError, AttributeError):
        missing[name] = purpose
        return fallback


def has(sample: object, attributes: str, purpose: str) -> bool:
    """Whether objects like this one have all of these attributes, which spaces separate."""
    has_all = True
    for attribute in attributes.split():
        name = f"{type(sample).__name__}.{attribute}"
        needed[name] = purpose
        try:
            attrgetter(attribute)(sample)
        except AttributeError:
            missing[name], has_all = purpose, False
    return has_all


def note_changed(name: str, purpose: str) -> None:
    """For a name that is there, and turns out to work in another way."""
    missing[name] = purpose


def is_called_from(module: str, *functions: str) -> bool:
    """Whether one of these functions is on this thread's stack."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name in functions and frame.f_globals.get("__name__") == module:
            return True
        frame = frame.f_back
    return False
