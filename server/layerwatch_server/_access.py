"""What a caller may do, on either port."""

import getpass
import json
import os
from dataclasses import dataclass
from typing import get_args

from layerwatch_proto import tokens
from layerwatch_server._store.access import AccessStore, Role
from layerwatch_server._store.rows import RunRow

ALL_PROJECTS = "*"
# The id of a private server's one token.
_OWNER = "owner"
_ROLES: tuple[Role, ...] = get_args(Role)


@dataclass(frozen=True)
class Grant:
    """What one caller may do: a role, in some projects."""

    role: Role
    # None stands for all.
    projects: frozenset[str] | None
    user: str | None = None
    token: str | None = None

    def sees(self, project: str) -> bool:
        return self.projects is None or project in self.projects

    def within(self, project: str | None) -> frozenset[str] | None:
        """The projects to read, given a filter."""
        if project is None:
            return self.projects
        return frozenset([project] if self.sees(project) else [])

    def has(self, role: Role) -> bool:
        return _ROLES.index(self.role) >= _ROLES.index(role)

    def owner_of_new_run(self, login: str | None) -> str | None:
        """A private server's user may run jobs under other logins, as on a cluster."""
        return (login or self.user) if self.token == _OWNER else (self.user or login)

    def may_delete(self, run: RunRow) -> bool:
        """The same callers may add an attempt to it, which can hide its records."""
        is_maker = run.token is not None and run.token == self.token
        return self.has("admin") or is_maker or (self.user is not None and run.owner == self.user)


EVERYTHING = Grant("admin", None)


class Owner:
    """The user who started a private server, and the only one whom it serves."""

    def __init__(self, token: str) -> None:
        self.token = token
        self.key = tokens.keys_of(token).public
        try:
            self.name = getpass.getuser()
        except (OSError, KeyError):
            # A container's user may have no name.
            self.name = str(os.getuid())
        self.grant = Grant("admin", None, self.name, _OWNER)


class TokenVerifier:
    """Turns a token's key into its grant. Any thread may use it.

    It asks the database each time, so a new or revoked token counts at once. With an owner, only
    theirs counts.
    """

    def __init__(self, store: AccessStore, is_required: bool, owner: Owner | None = None) -> None:
        self.store = store
        self.is_required = is_required
        self.owner = owner

    def server_keys(self) -> tuple[bytes, bytes]:
        """The public and the secret one, which the tokens that count here expect."""
        if self.owner is not None:
            return tokens.private_server_keys(self.owner.token)
        return self.store.server_keys()

    def grant(self, key: bytes) -> Grant | None:
        """For a token's public key."""
        if not self.is_required:
            return EVERYTHING
        if self.owner is not None:
            return self.owner.grant if key == self.owner.key else None
        row = self.store.find(key)
        if row is None or row.revoked is not None:
            return None
        projects = frozenset(json.loads(row.projects))
        return Grant(row.role, None if ALL_PROJECTS in projects else projects, row.user, row.id)
