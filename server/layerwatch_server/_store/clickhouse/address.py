"""What `--store` says."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from layerwatch_proto import extras
from layerwatch_server._errors import StartupError

_DATABASE = "layerwatch"
_NAME = re.compile(r"[A-Za-z_][\w-]{0,199}", re.ASCII)
_OPTIONS = ("cluster", "secure", "ca_cert")
_FORMS = "`duckdb`, `clickhouse://USER:PASSWORD@HOST:PORT/DATABASE` or `chdb://PATH`"


@dataclass(frozen=True)
class Address:
    """Where a ClickHouse database is, and how to connect to it."""

    # Without the password, and so fit to show.
    place: str
    database: str
    # For `clickhouse_connect.get_client`.
    arguments: dict[str, Any] = field(repr=False)
    cluster: str | None = None


def parse(url: str | None) -> Address | None:
    """None for DuckDB. No error repeats the URL, which may hold a password."""
    scheme, _, rest = (url or "").strip().partition("://")
    if scheme in ("", "duckdb") and not rest:
        return None
    if scheme not in ("chdb", "clickhouse") or not rest:
        raise StartupError(f"--store takes {_FORMS}")
    extras.require("clickhouse", "this store", *["chdb"] * (scheme == "chdb"))
    return _embedded(rest) if scheme == "chdb" else _remote(f"{scheme}://{rest}")


def _embedded(text: str) -> Address:
    path = Path(text).expanduser().resolve()
    if "?" in str(path):
        raise StartupError("--store: the path after chdb:// cannot hold a question mark")
    return Address(f"chdb://{path}", _DATABASE, {"interface": "chdb", "path": str(path)})


def _remote(url: str) -> Address:
    try:
        parts = urlsplit(url)
        port, options = parts.port, dict(parse_qsl(parts.query, True, strict_parsing=True))
        if not parts.hostname or parts.fragment or "@" in parts.path + parts.query:
            raise ValueError
    except ValueError:
        raise StartupError(
            f"--store takes {_FORMS}; in a password, write / ? # as %2F %3F %23"
        ) from None
    if unknown := sorted(options.keys() - _OPTIONS):
        raise StartupError(f"--store has no option {unknown[0]!r}: it has {', '.join(_OPTIONS)}")
    secure = options.get("secure", str(port in (443, 8443) or "ca_cert" in options)).lower()
    if secure not in ("true", "false"):
        raise StartupError("--store: `secure` is true or false")
    database, cluster = parts.path.strip("/") or _DATABASE, options.get("cluster")
    for title, name in (("database", database), ("cluster", cluster)):
        if name is not None and not _NAME.fullmatch(name):
            raise StartupError(f"--store: a {title}'s name has only letters, digits, _ and -")
    port = port or (8443 if secure == "true" else 8123)
    host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
    arguments = {
        "interface": "https" if secure == "true" else "http",
        "host": host,
        "port": port,
        "username": unquote(parts.username or "default"),
        "password": unquote(parts.password or ""),
        "ca_cert": options.get("ca_cert"),
    }
    return Address(f"clickhouse://{host}:{port}/{database}", database, arguments, cluster)
