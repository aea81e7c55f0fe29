"""Whether a sender may write to a project, and whether there is room."""

import time

from layerwatch_proto.errors import ProtocolError
from layerwatch_server._access import Grant, TokenVerifier
from layerwatch_server._health import HealthState
from layerwatch_server._settings import ServerSettings
from layerwatch_server._store.folder import Stores

# Counting a project's bytes takes a look at each of its runs.
_RECOUNT_SECONDS, _COUNTING_SHARE = 1.0, 0.005


class Admission:
    """Checks a sender's role, its project's quota and the disk. The ingest thread owns it."""

    def __init__(
        self, stores: Stores, verifier: TokenVerifier, settings: ServerSettings, health: HealthState
    ) -> None:
        self._stores = stores
        self._verifier = verifier
        self._settings = settings
        self._health = health
        # For each project, when to count again, and its bytes.
        self._used: dict[str, tuple[float, int]] = {}

    def writer(self, key: bytes) -> Grant:
        grant = self._verifier.grant(key)
        if grant is None:
            raise ProtocolError("forbidden", "the token has been revoked")
        if not grant.has("write"):
            raise ProtocolError("forbidden", "the token's role is `read`, and this needs `write`")
        return grant

    def require_room(self, project: str, now: float) -> None:
        if obstacle := self._health.obstacle:
            raise ProtocolError("unavailable", obstacle)
        quota = self._settings.storage(project).quota_gb
        if quota is not None and self._bytes_of(project, now) >= quota * 1e9:
            raise ProtocolError(
                "over_quota",
                f"the project {project!r} has used its quota of {quota:g} GB: "
                "delete runs, or have `quota_gb` raised",
            )

    def _bytes_of(self, project: str, now: float) -> int:
        if now >= self._used.get(project, (0.0, 0))[0]:
            started = time.monotonic()
            runs = self._stores.control.runs.numbers([project]).get(project, [])
            used = self._stores.usage(runs).bytes
            pause = max(_RECOUNT_SECONDS, (time.monotonic() - started) / _COUNTING_SHARE)
            self._used[project] = now + pause, used
        return self._used[project][1]
