"""Brings a database to the current version of its schema."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from layerwatch_server._errors import StartupError

_Script = TypeVar("_Script")


def pending(
    migrations: Sequence[_Script], version: int, place: Path | str
) -> Iterator[tuple[int, _Script]]:
    """Each script still to run, with the version that it leads to.

    A schema's version is the number of its scripts that have run. A released script never
    changes: add another.
    """
    if version > len(migrations):
        raise StartupError(
            f"{place} has schema version {version}, and this layerwatch knows up to "
            f"{len(migrations)}: upgrade layerwatch"
        )
    return enumerate(migrations[version:], version + 1)
