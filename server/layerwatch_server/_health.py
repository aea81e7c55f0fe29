"""What the server has done since it started, for the API to read."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class HealthState:
    """The server's counters and current errors, which its workers write and the API reads."""

    parts_stored: int = 0
    commits: int = 0
    commit_seconds: float = 0.0
    live_streams: int = 0
    waiting_bytes: int = 0
    workers: int = 0
    workers_died: int = 0
    streams_behind: int = 0
    refused: Counter[str] = field(default_factory=Counter)
    # While any of these three is set, nothing is acknowledged.
    is_store_down: bool = False
    commit_error: str | None = None
    disk_error: str | None = None
    upkeep_error: str | None = None
    config_error: str | None = None
    rule_errors: dict[str, str] = field(default_factory=dict)

    @property
    def obstacle(self) -> str | None:
        """Why batches are turned away. It is fit for anyone to read."""
        return "the server cannot reach ClickHouse" if self.is_store_down else self.disk_error

    @property
    def store_error(self) -> str | None:
        return self.obstacle or self.commit_error

    def count_refusal(self, code: str) -> bool:
        """Whether to log it: the 1st, 2nd, 4th, 8th... so that a flood cannot fill the log."""
        self.refused[code] += 1
        return self.refused[code].bit_count() == 1
