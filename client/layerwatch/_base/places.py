"""Where the server is, and where the client's own files go. It needs no torch."""

import os
import re
from pathlib import Path

import platformdirs

from layerwatch_proto import limits

DEFAULT_SERVER = f"tcp://127.0.0.1:{limits.DEFAULT_INGEST_PORT}"
DEFAULT_URL = f"http://127.0.0.1:{limits.DEFAULT_HTTP_PORT}"
LOCAL, OFFLINE = "local", "offline"
_ADDRESS = re.compile(r"tcp://(\w[\w.-]*|\[[0-9a-fA-F:.]+\]):(\d{1,5})", re.ASCII)


def state_folder() -> Path:
    folder = os.environ.get("LAYERWATCH_DIR") or platformdirs.user_state_dir("layerwatch")
    return Path(folder).expanduser().absolute()


def spool_folder() -> Path:
    return state_folder() / "spool"


def server(value: object) -> str | None:
    """An address, LOCAL, OFFLINE, or None for no server."""
    if value is False:
        return None
    argument = "LAYERWATCH_SERVER" if value is None else "server"
    if value is None:
        value = named_server() or DEFAULT_SERVER
    match = _ADDRESS.fullmatch(value) if isinstance(value, str) else None
    if value in (LOCAL, OFFLINE) or (match and 0 < int(match[2]) < 65536):
        return str(value)
    raise ValueError(
        f'`{argument}` must be an ingest address such as "{DEFAULT_SERVER}", "local", "offline" '
        f"or False, not {value!r}"
    )


def named_server() -> str | None:
    return os.environ.get("LAYERWATCH_SERVER", "").strip() or None


def url(value: str | None) -> str | None:
    """The server's HTTP address, if one is given."""
    given = (value or os.environ.get("LAYERWATCH_URL", "")).strip().rstrip("/")
    if given and not given.startswith(("http://", "https://")):
        raise ValueError(f"the server's URL must look like {DEFAULT_URL}, not {given!r}")
    return given or None


def token(value: object) -> str | None:
    if not isinstance(value, str | None):
        raise TypeError(f"`token` must be a string, not {type(value).__name__}")
    return (value or os.environ.get("LAYERWATCH_TOKEN", "")).strip() or None


def is_chosen_token(value: str | None) -> bool:
    """LAYERWATCH_TOKEN may be meant for a shared server, and must not lock a user out of theirs."""
    return value is not None and value != token(None)
