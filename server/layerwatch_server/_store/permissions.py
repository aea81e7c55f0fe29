"""Closes a data folder to other users. A copied or unpacked one may be open."""

import stat
from contextlib import suppress
from pathlib import Path

_OWN = (
    "access.sqlite*",
    "control.sqlite*",
    "sum.access",
    "sum.control",
    "records.duckdb*",
    "segments",
    "rollups",
    "scratch",
    "reserve",
    "set-aside",
    "server.json*",
    "server.lock",
    "clickhouse.json",
    "backup.json",
)
_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def make_private(folder: Path) -> None:
    """A folder that holds other things too, as `--data .` may, keeps its own mode and theirs."""
    own = {path for pattern in _OWN for path in folder.glob(pattern)}
    is_dedicated = all(path in own or path.name == "lost+found" for path in folder.iterdir())
    for path in [*own, folder] if is_dedicated else own:
        # A volume's root may belong to another user, and some file systems have no modes.
        with suppress(OSError):
            path.chmod(stat.S_IMODE(path.stat().st_mode) & ~_OTHERS)
