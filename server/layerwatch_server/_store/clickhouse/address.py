"""What `--store` says."""

import re
from collections.abc import Sequence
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
    # Each one's `host` and `port`. Any node of a cluster will do.
    hosts: Sequence[dict[str, Any]] = ({},)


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
        options = dict(parse_qsl(parts.query, True, strict_parsing=True))
        nodes = [
            urlsplit(f"//{each.strip()}") for each in parts.netloc.rpartition("@")[2].split(",")
        ]
        ports = [each.port for each in nodes]
        if not all(x.hostname for x in nodes) or parts.fragment or "@" in parts.path + parts.query:
            raise ValueError
    except ValueError:
        raise StartupError(
            f"--store takes {_FORMS}; in a password, write / ? # as %2F %3F %23"
        ) from None
    if unknown := sorted(options.keys() - _OPTIONS):
        raise StartupError(f"--store has no option {unknown[0]!r}: it has {', '.join(_OPTIONS)}")
    secure = options.get(
        "secure", str(bool({*ports} & {443, 8443}) or "ca_cert" in options)
    ).lower()
    if secure not in ("true", "false"):
        raise StartupError("--store: `secure` is true or false")
    database, cluster = parts.path.strip("/") or _DATABASE, options.get("cluster")
    for title, name in (("database", database), ("cluster", cluster)):
        if name is not None and not _NAME.fullmatch(name):
            raise StartupError(f"--store: a {title}'s name has only letters, digits, _ and -")
    if len(nodes) > 1 and cluster is None:
        raise StartupError(
            "--store: several hosts must be nodes of one cluster: add `?cluster=NAME`"
        )
    hosts = [
        {
            "host": f"[{node.hostname}]" if ":" in str(node.hostname) else node.hostname,
            "port": port or (8443 if secure == "true" else 8123),
        }
        for node, port in zip(nodes, ports, strict=True)
    ]
    arguments = {
        "interface": "https" if secure == "true" else "http",
        "username": unquote(parts.username or "default"),
        "password": unquote(parts.password or ""),
        "ca_cert": options.get("ca_cert"),
    }
    listed = ",".join("{host}:{port}".format_map(each) for each in hosts)
    return Address(f"clickhouse://{listed}/{database}", database, arguments, cluster, hosts)
