"""The token by which a private server knows its user. Only that user can read its file.

All of a user's private servers share it, whatever their ports and data folders.
"""

import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

import filelock
import platformdirs

from layerwatch_proto import tokens

FILE_NAME = "owner-token"
_MOST_BYTES = 256


def folders() -> list[Path]:
    """The user's own comes first, since a job may have another LAYERWATCH_DIR than its server."""
    found = []
    # A container's user may have no home.
    with suppress(RuntimeError):
        found.append(platformdirs.user_state_path("layerwatch").expanduser())
    if chosen := os.environ.get("LAYERWATCH_DIR"):
        found.append(Path(chosen).expanduser().absolute())
    return list(dict.fromkeys(found))


def find_all() -> list[str]:
    return list(dict.fromkeys(filter(None, map(_read, folders()))))


def find_or_create() -> str:
    """In the first folder that can keep it. Otherwise the OSError says why none can."""
    causes = []
    for folder in folders():
        try:
            return _read(folder) or _create(folder)
        except OSError as error:
            causes.append(f"{folder} ({error.strerror or error})")
    raise OSError(f"cannot keep the owner's token in {' or '.join(causes) or 'a home folder'}")


def save(folder: Path, token: str) -> None:
    # As under `sudo`, which may keep the caller's home.
    with suppress(FileNotFoundError):
        if (folder / FILE_NAME).stat().st_uid != os.geteuid():
            raise OSError("another user keeps theirs there")
    descriptor, draft = tempfile.mkstemp(prefix=f"{FILE_NAME}.", dir=folder)
    try:
        with os.fdopen(descriptor, "w") as file:
            if not _is_private(os.fstat(descriptor)):
                raise OSError("its file system lets other users read every file")
            file.write(f"{token}\n")
        Path(draft).replace(folder / FILE_NAME)
    finally:
        Path(draft).unlink(missing_ok=True)


def _create(folder: Path) -> str:
    folder.mkdir(0o700, parents=True, exist_ok=True)
    # Two servers may start at once.
    with filelock.FileLock(folder / f"{FILE_NAME}.lock", mode=0o600):
        if (token := _read(folder)) is None:
            save(folder, token := tokens.create_for_owner())
    return token


def _read(folder: Path) -> str | None:
    """A file that another user could have written or read counts as none."""
    with suppress(OSError, ValueError), (folder / FILE_NAME).open("rb") as file:
        token = file.read(_MOST_BYTES).decode().strip()
        if _is_private(os.fstat(file.fileno())) and tokens.is_for_owner(token):
            return token
    return None


def _is_private(status: os.stat_result) -> bool:
    is_shared = status.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
    return not is_shared and status.st_uid == os.geteuid()
