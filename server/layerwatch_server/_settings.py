"""What the configuration file says of the public address, storage and request rates."""

from dataclasses import dataclass, field

from pydantic import BaseModel, ConfigDict, Field


class _Section(BaseModel):
    """The base of the configuration file's sections, which refuse unknown keys."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, frozen=True)


class Storage(_Section):
    """A project's quota and retention. `inf` lifts what the general section sets."""

    quota_gb: float | None = Field(default=None, ge=0, allow_inf_nan=True)
    thin_after_days: float | None = Field(default=None, ge=0, allow_inf_nan=True)


class Limits(_Section):
    """The `[limits]` section: the rate of requests, and the time and memory of queries."""

    requests_per_second: float = Field(default=300, gt=0)
    query_seconds: float = Field(default=60, gt=0, le=3600)
    sql_seconds: float = Field(default=30, gt=0, le=3600)
    sql_memory_mb: int = Field(default=1024, ge=64, le=1 << 20)


@dataclass
class ServerSettings:
    """The settings in force from the configuration file.

    Any thread may read them. The thread that follows the file replaces all fields at once.
    """

    public_url: str | None = None
    limits: Limits = field(default_factory=Limits)
    general: Storage = field(default_factory=Storage)
    projects: dict[str, Storage] = field(default_factory=dict)

    def storage(self, project: str) -> Storage:
        own = self.projects.get(project)
        return self.general.model_copy(update=own.model_dump(exclude_none=True) if own else None)
