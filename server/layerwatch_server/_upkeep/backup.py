"""A backup is a data folder, with a list of its files' checksums that is written last."""

import json
import shutil
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from importlib.metadata import version
from pathlib import Path

import msgspec

from layerwatch_server._errors import StartupError
from layerwatch_server._store.access import AccessStore
from layerwatch_server._store.control import ControlStore
from layerwatch_server._store.disk import digest, sync
from layerwatch_server._store.folder import CONTROL_FILE, Stores
from layerwatch_server._store.records import DamageError, StoreError
from layerwatch_server._upkeep.check import check_stopped

_LIST = "backup.json"


class _Checksums(msgspec.Struct):
    """The contents of `backup.json`: when a backup was made, and its files' checksums."""

    layerwatch: str
    time: float
    # The SHA-256 of each, by its path in the backup.
    files: dict[str, str]


def write(
    stores: Stores, access: AccessStore, target: Path, pause: AbstractContextManager[object]
) -> None:
    """Ingest pauses only while the stores' snapshots are taken, so that they agree."""
    if target.resolve().is_relative_to(stores.folder.resolve()):
        raise StartupError(f"{target} is inside the data folder: choose a place outside it")
    with _filling(target), ExitStack() as stack:
        with pause:
            snapshots = (stores.records.snapshot, stores.control.snapshot, access.snapshot)
            writers = [stack.enter_context(snapshot()) for snapshot in snapshots]
        try:
            for write_into in writers:
                write_into(target)
        except DamageError as error:
            raise StartupError(
                f"{stores.folder} is damaged: {next(iter(stores.damage.lines()), error)}. "
                "`layerwatch-server check` lists all damage"
            ) from None
        paths = [path for path in target.rglob("*") if path.is_file()]
        files = {path.relative_to(target).as_posix(): digest(path) for path in paths}
        listed = _Checksums(version("layerwatch"), time.time(), files)
        (target / _LIST).write_text(json.dumps(msgspec.to_builtins(listed), indent=1))


def restore(source: Path, target: Path) -> None:
    try:
        listed = msgspec.json.decode((source / _LIST).read_bytes(), type=_Checksums)
    except (OSError, msgspec.DecodeError, UnicodeDecodeError):
        raise StartupError(f"{source} is not a whole backup: it has no readable {_LIST}") from None
    with _filling(target):
        for name, checksum in listed.files.items():
            if not (target / name).resolve().is_relative_to(target.resolve()):
                raise StartupError(f"{source / _LIST} names a file outside the backup: {name!r}")
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, target / name)
            if digest(target / name) != checksum:
                raise StartupError(f"{source / name} is damaged: its checksum has changed")
        _require_sound(source, target)
        with closing(ControlStore(target / CONTROL_FILE)) as control:
            control.skip_numbers()


def _require_sound(source: Path, copy: Path) -> None:
    """Version 1 certified whatever it had copied."""
    try:
        if damage := check_stopped(copy, None).damage:
            raise StartupError(f"{source} is damaged: {damage[0]}")
    except StartupError as error:
        raise StartupError(str(error).replace(f"{copy}/", f"{source}/")) from None


@contextmanager
def _filling(folder: Path) -> Iterator[None]:
    """The folder is new or empty before, and whole or empty after."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if any(each.name != "lost+found" for each in folder.iterdir()):
            raise StartupError(f"{folder} is not empty: choose a new folder")
        try:
            yield
            for path in (*_contents(folder), folder):
                path.chmod(0o700 if path.is_dir() else 0o600)
                sync(path)
        except BaseException:
            for path in sorted(_contents(folder), reverse=True):
                path.rmdir() if path.is_dir() else path.unlink()
            raise
    except OSError as error:
        raise StartupError(f"{error.filename or folder}: {error.strerror}") from None
    except StoreError as error:
        raise StartupError(f"the records cannot be read: {error}") from None


def _contents(folder: Path) -> list[Path]:
    return [
        path for path in folder.rglob("*") if "lost+found" not in path.relative_to(folder).parts
    ]
