"""Tokens and the server's key pair, in a file of their own that only its owner can read."""

import json
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import zmq
from msgspec import Struct

from layerwatch_proto import tokens
from layerwatch_server._errors import StartupError
from layerwatch_server._store.sqlite import SqliteDatabase

Role = Literal["read", "write", "admin"]
FILE_NAME = "access.sqlite"

_MIGRATIONS = [
    """
    CREATE TABLE IF NOT EXISTS server_key (
        id INTEGER PRIMARY KEY CHECK (id = 1), public BLOB NOT NULL, secret BLOB NOT NULL
    ) STRICT;

    -- `key` is the public key that follows from the token's hash. `projects` is JSON.
    CREATE TABLE IF NOT EXISTS tokens (
        id TEXT PRIMARY KEY, key BLOB NOT NULL UNIQUE, projects TEXT NOT NULL, role TEXT NOT NULL,
        user TEXT, created REAL NOT NULL, revoked REAL
    ) STRICT;
    """,
]


class TokenRow(Struct, frozen=True):
    """One token's key, role and projects. The token itself is not stored."""

    id: str
    key: bytes
    projects: str
    role: Role
    user: str | None
    created: float
    revoked: float | None


class AccessStore:
    """The SQLite database of tokens and of the server's key pair.

    Any thread may use it, and commands open it while the server runs.
    """

    def __init__(self, folder: Path) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # Closing a descriptor would release this process's SQLite locks, so only a new file.
            if not (folder / FILE_NAME).exists():
                (folder / FILE_NAME).touch(0o600)
        except OSError as error:
            raise StartupError(
                f"cannot use {folder} as the data folder: {error.strerror}"
            ) from None
        self._database = SqliteDatabase(folder / FILE_NAME, _MIGRATIONS)
        self.snapshot = self._database.snapshot
        self.close = self._database.close

    def server_keys(self) -> tuple[bytes, bytes]:
        """The public and the secret one, made on first use."""
        statement = "SELECT public, secret FROM server_key"
        if not self._database.execute(statement).fetchall():
            insert = "INSERT OR IGNORE INTO server_key VALUES (1, ?, ?)"
            self._database.execute(insert, *zmq.curve_keypair())
        ((public, secret),) = self._database.execute(statement).fetchall()
        return public, secret

    def create(
        self, projects: Sequence[str], role: Role, user: str | None, now: float
    ) -> tuple[str, TokenRow]:
        token = tokens.create(self.server_keys()[0])
        key = tokens.keys_of(token).public
        row = TokenRow(secrets.token_hex(6), key, json.dumps(projects), role, user, now, None)
        self._database.save("tokens", row)
        return token, row

    def all(self) -> list[TokenRow]:
        return self._database.select(TokenRow, "tokens", "ORDER BY created")

    def find(self, key: bytes) -> TokenRow | None:
        return next(iter(self._database.select(TokenRow, "tokens", "WHERE key = ?", key)), None)

    def revoke(self, token_id: str, now: float) -> bool:
        statement = "UPDATE tokens SET revoked = ifnull(revoked, ?) WHERE id = ?"
        return self._database.execute(statement, now, token_id).rowcount > 0
