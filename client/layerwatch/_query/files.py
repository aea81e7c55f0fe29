"""Saves an export."""

from collections.abc import Iterable
from pathlib import Path

FORMATS = ("parquet", "arrow", "csv", "jsonl")


def format_of(path: Path, given: str | None) -> str:
    found = given or path.suffix.lower().removeprefix(".")
    if found not in FORMATS:
        raise ValueError(f"the format must be one of {', '.join(FORMATS)}, not {found!r}")
    return found


def save(pieces: Iterable[bytes], path: Path) -> None:
    """The file appears only once it is whole."""
    if path.exists() and not path.is_file():
        # A pipe or a device must not be replaced.
        with path.open("wb") as file:
            return file.writelines(pieces)
    path = path.resolve()
    draft = path.with_name(f"{path.name}.partial")
    try:
        with draft.open("wb") as file:
            file.writelines(pieces)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
