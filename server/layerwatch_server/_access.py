"""What a caller may do, on either port."""

import json
from dataclasses import dataclass
from typing import get_args

from layerwatch_server._store.access import AccessStore, Role
from layerwatch_server._store.rows import RunRow

ALL_PROJECTS = "*"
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

    def may_delete(self, run: RunRow) -> bool:
        """The same callers may add an attempt to it, which can hide its records."""
        is_maker = run.token is not None and run.token == self.token
        return self.has("admin") or is_maker or (self.user is not None and run.owner == self.user)


EVERYTHING = Grant("admin", None)


class TokenVerifier:
    """Turns a token's key into its grant. Any thread may use it.

    It asks the database each time, so a new or revoked token counts at once.
    """

    def __init__(self, store: AccessStore, is_required: bool) -> None:
        self.store = store
        self.is_required = is_required

    def grant(self, key: bytes) -> Grant | None:
        """For a token's public key."""
        if not self.is_required:
            return EVERYTHING
        row = self.store.find(key)
        if row is None or row.revoked is not None:
            return None
        projects = frozenset(json.loads(row.projects))
        return Grant(row.role, None if ALL_PROJECTS in projects else projects, row.user, row.id)
