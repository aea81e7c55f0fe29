"""Brings a database to the current version of its schema."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from layerwatch_server._errors import StartupError


def pending(migrations: Sequence[str], version: int, path: Path) -> Iterator[tuple[int, str]]:
    """Each script still to run, with the version that it leads to.

    A schema's version is the number of its scripts that have run. A released script never
    changes: add another.
    """
    if version > len(migrations):
        raise StartupError(
            f"{path} has schema version {version}, and this layerwatch knows up to "
            f"{len(migrations)}: upgrade layerwatch"
        )
    return enumerate(migrations[version:], version + 1)
