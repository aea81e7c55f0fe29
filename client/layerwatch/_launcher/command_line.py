"""The program's config: what it has parsed from its command line, or else those words."""

import argparse
import json
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from layerwatch._launcher.patches import after

_OPTION = re.compile(r"--?([A-Za-z_][^=]*)(?:=(.*))?", re.DOTALL)
# As Hydra and OmegaConf take them.
_ASSIGNMENT = re.compile(r"\+*([A-Za-z_][\w./@-]*)=(.*)", re.DOTALL)
_parsed: list[argparse.Namespace] = []


def listen() -> None:
    after(argparse.ArgumentParser, "parse_known_args", _note)


def config() -> dict[str, Any]:
    parsed = {key: value for each in _parsed for key, value in vars(each).items()}
    # A subcommand's function is no setting.
    return {key: value for key, value in parsed.items() if not callable(value)} or of_words(
        sys.argv[1:]
    )


def of_words(words: Sequence[str]) -> dict[str, Any]:
    """A bare word belongs to the option before it. Any other may be a secret, and is left out."""
    values: dict[str, list[str]] = {}
    open_option: list[str] = []
    for word in words:
        if named := _OPTION.fullmatch(word) or _ASSIGNMENT.fullmatch(word):
            key = named[1].replace("-", "_") if word.startswith("-") else named[1]
            values[key] = [] if named[2] is None else [named[2]]
            open_option = values[key] if named[2] is None else []
        else:
            open_option.append(word)
    typed = {key: list(map(value_of, own)) or [True] for key, own in values.items()}
    return {key: own[0] if len(own) == 1 else own for key, own in typed.items()}


def value_of(word: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(word)
    return word


def _note(
    result: tuple[argparse.Namespace, list[str]],
    parser: object,
    args: Sequence[str] | None = None,
    *rest: object,
    **named: object,
) -> None:
    """Libraries parse other lists, or take one option of their own from this one."""
    is_ours = args is None or list(args) == sys.argv[1:]
    if is_ours and not result[1] and not any(result[0] is each for each in _parsed):
        _parsed[:] = [*_parsed[-3:], result[0]]
