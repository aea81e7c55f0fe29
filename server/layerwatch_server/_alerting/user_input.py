"""Reads rules and settings as people type them, and says in plain words what is wrong with one."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, model_validator
from pydantic_core import PydanticCustomError

_SYNONYMS = {"warn": "warning", "crit": "critical", "training": "train", "validation": "eval"}
_DURATION = re.compile(
    r"(\d+(?:\.\d+)?) ?(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:rs?|ours?)?|d(?:ays?)?)"
)
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_MOST_ERRORS, _QUOTED_CHARS, _PLACE_CHARS = 10, 60, 200
_NUMBER = "must be a number, such as 1000, 0.5 or 1e-3"
_WHOLE_NUMBER = "must be a whole number, such as 100"
_TRUTH = "must be true or false"
_TABLE = "must be names with values: an object in JSON, a table in TOML"
# By the type of pydantic's error, with the names of its context.
_WORDS = {
    "missing": "is missing",
    "extra_forbidden": "is not a known field",
    "literal_error": "must be {expected}",
    "string_type": "must be text, in quotes",
    "string_unicode": "must be valid Unicode text",
    "string_too_short": "must not be empty",
    "string_too_long": "must have at most {max_length} characters",
    "string_pattern_mismatch": "must have the form {pattern}",
    "float_type": _NUMBER,
    "float_parsing": _NUMBER,
    "finite_number": "must be a finite number",
    "int_type": _WHOLE_NUMBER,
    "int_parsing": _WHOLE_NUMBER,
    "int_from_float": _WHOLE_NUMBER,
    "int_parsing_size": "is too large",
    "bool_type": _TRUTH,
    "bool_parsing": _TRUTH,
    "greater_than": "must be above {gt}",
    "greater_than_equal": "must be at least {ge}",
    "less_than": "must be below {lt}",
    "less_than_equal": "must be at most {le}",
    "list_type": "must be a list",
    "too_short": "must have at least {min_length} items",
    "too_long": "must have at most {max_length} items",
    "dict_type": _TABLE,
    "model_type": _TABLE,
    "model_attributes_type": _TABLE,
    "value_error": "{error}",
}
# By what a line that is not TOML looks like.
_TOML_HINTS = (
    (r"\r", "save it with Unix or Windows line ends"),
    (r"[\u2018\u2019\u201c\u201d]", 'use straight quotes, as in "text"'),
    (r"^[^\"']*[^\S \t]", "the line has a special space: type a plain one"),
    (r"=\s*(True|False|TRUE|FALSE)\b", "write true and false in lower case"),
    (r"=\s*(None|null)\b", "leave out what has no value"),
    (r"=\s*-?[\d.,' ]*\d[\d.,' ]*(#|$)", "write a number as 1000, 0.5 or 1e-3"),
    (r"=\s*\[?\s*[^\s\"'\[{]", 'put text in quotes, as in severity = "critical"'),
    (r"^[\w-]+\s*:", "write name = value, with an equals sign"),
    (r"^\[\w+\]$", "begin each rule with [[rules]], and each destination with [[destinations]]"),
)


class UserInput(BaseModel):
    """The base of what users write by hand. It takes any spelling that can mean only one thing."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _as_meant(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        fields, found = cls.model_fields, {}
        for key, value in given.items():
            name = plain_name(str(key))
            if name not in fields:
                raise _wrong_field(key, f"is not a known field; {suggestion(name, fields)}")
            if name in found:
                raise _wrong_field(key, "is given twice")
            # A null is a field that was left out.
            if value is not None:
                found[name] = _value_as_meant(name, fields[name].annotation, value)
        return found


def plain_name(text: str) -> str:
    """`For-Steps` means `for_steps`."""
    return re.sub(r"[-\s]+", "_", unicodedata.normalize("NFKC", text).strip().lower())


def suggestion(wrong: str, names: Collection[str]) -> str:
    close = get_close_matches(wrong[:_QUOTED_CHARS], names, 1)
    return f"did you mean `{close[0]}`?" if close else f"use one of {', '.join(names)}"


def explain(errors: Sequence[Mapping[str, Any]], *path: str, given: object = None) -> str:
    """Pydantic's errors in plain words. Values may be secrets, so only a wrong choice is quoted.

    With all that was `given`, an item of a list is also called by its name.
    """
    faults = []
    for error in errors[:_MOST_ERRORS]:
        context = error.get("ctx") or {}
        if error["type"] == "json_invalid":
            faults.append(f"the body is not JSON: {context.get('error', 'check its syntax')}")
            continue
        place = (*path, *error["loc"], *([context["field"]] if "field" in context else []))
        where = ".".join(map(str, place))[:_PLACE_CHARS]
        subject = f"`{where}`{_owner(given, error['loc'])}" if where else "the body"
        faults.append(f"{subject}: {_what(error, context)}")
    return "; ".join(faults)


def explain_toml(error: Exception, text: str) -> str:
    """The parser's error, and the usual cause of one in such a line, which may hold a secret."""
    place = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
    hints = (hint for pattern, hint in _TOML_HINTS if re.search(pattern, line.strip()))
    return "; ".join(filter(None, (str(error), next(hints, None))))


def _what(error: Mapping[str, Any], context: Mapping[str, Any]) -> str:
    kind, value = error["type"], error.get("input")
    if kind not in _WORDS:
        return str(error["msg"])
    plain = {name: f"{v:.15g}" if isinstance(v, float) else v for name, v in context.items()}
    words = _WORDS[kind].format_map(plain)
    if kind == "literal_error" and isinstance(value, str):
        return f"{words}, and not {value[:_QUOTED_CHARS]!r}"
    if isinstance(value, bytes):
        return "must be JSON, sent with the header `Content-Type: application/json`"
    if kind == "list_type" and isinstance(value, dict):
        return f"{words}; in TOML, begin each item with [[{error['loc'][-1]}]]"
    return words


def _owner(given: object, place: Sequence[str | int]) -> str:
    """Users do not count their rules."""
    for step in place:
        if isinstance(given, list) and isinstance(step, int):
            item = given[step]
            name = item.get("name") if isinstance(item, dict) else None
            return f" (in {name[:_QUOTED_CHARS]!r})" if isinstance(name, str) else ""
        given = given.get(step) if isinstance(given, dict) else None
    return ""


def _wrong_field(field: object, words: str) -> PydanticCustomError:
    # JSON can hold a lone surrogate, which pydantic cannot.
    name = str(field).encode(errors="backslashreplace").decode()
    return PydanticCustomError("wrong_field", "{words}", {"field": name, "words": words})


def _value_as_meant(name: str, annotation: Any, value: object) -> object:
    if get_origin(annotation) in (Union, UnionType):
        annotation = next(each for each in get_args(annotation) if each is not NoneType)
    if isinstance(value, bool):
        if annotation in (int, float):
            raise _wrong_field(name, _NUMBER if annotation is float else _WHOLE_NUMBER)
        return value
    # The layers of a Sequential are called 0, 1, 2.
    if isinstance(value, int) and annotation is str:
        return str(value)
    if not isinstance(value, str):
        return value
    if get_origin(annotation) is Literal:
        choice = _SYNONYMS.get(plain_name(value), plain_name(value))
        return choice if choice in get_args(annotation) else value
    if annotation == list[str] or _holds_annotated_text(annotation):
        if "," in value:
            raise _wrong_field(name, 'must be a list, such as ["a", "b"]')
        return [value]
    if name.endswith("seconds") and (match := _DURATION.fullmatch(value.strip().lower())):
        return float(match[1]) * _UNIT_SECONDS[match[2][0]]
    # Half the world reads "1.000" as a thousand.
    if annotation in (int, float) and re.fullmatch(r"\s*-?[1-9]\d{0,2}\.\d{3}\s*", value):
        raise _wrong_field(name, "could be read in two ways: write the number without quotes")
    return value.strip() if annotation in (int, float, bool) else value


def _holds_annotated_text(annotation: Any) -> bool:
    return get_origin(annotation) is list and get_args(get_args(annotation)[0])[:1] == (str,)
