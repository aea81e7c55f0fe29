"""How a stream that greets for the first time stands in time to a run's known streams."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from layerwatch_proto import limits
from layerwatch_proto.errors import ProtocolError
from layerwatch_proto.messages import Hello
from layerwatch_server._store.rows import StreamRow

# A smaller difference between two clocks may be the time that a message spent waiting.
_SKEW_SECONDS = 60.0
SILENT_SECONDS = 3 * limits.HEARTBEAT_SECONDS
# Within this time of a server's start, the live jobs have greeted it.
_RECONNECT_SECONDS = 5.0
_SLURM_LAUNCH = ("slurm_job_id", "slurm_step_id", "slurm_restart_count")


class Presence(NamedTuple):
    """What the server has lately heard of a stream's own process."""

    spoke_at: float
    # None if it has not greeted since the server started. `spoke_at` is then that start.
    is_connected: bool | None


@dataclass(frozen=True)
class Newcomer:
    """A stream that is not registered yet.

    No two clocks are trusted to agree, and none to run forward: times are compared on one machine's
    clock where that can be done.
    """

    hello: Hello
    now: float
    presence: Callable[[StreamRow], Presence | None]

    @cached_property
    def started(self) -> float:
        """By the server's clock."""
        if self.hello.started is None:
            return self.now
        skew = self.now - (self.hello.sent or self.now)
        return min(self.hello.started + (skew if abs(skew) > _SKEW_SECONDS else 0), self.now)

    @cached_property
    def process(self) -> str | None:
        facts = [self.hello.environment.get(name, "") for name in ("host", "pid")]
        return self.hello.process or ("/".join(facts) if all(facts) else None)

    def is_process_of(self, stream: StreamRow) -> bool:
        return self.process is not None and self.process == stream.process

    def is_watch_of(self, stream: StreamRow) -> bool:
        """Whether both come from one call of `watch`, which has gone back to an earlier step."""
        watch = self.hello.watch
        return watch is not None and watch == stream.watch and self.is_process_of(stream)

    def is_trial_of(self, stream: StreamRow) -> bool:
        return self.hello.trial is not None and self.hello.trial == stream.trial

    def is_slurm_job_of(self, stream: StreamRow) -> bool:
        return "slurm_job_id" in self.hello.environment and self._shares(stream, "slurm_job_id")

    def is_slurm_launch_of(self, stream: StreamRow) -> bool:
        """True too where neither ran under SLURM."""
        return self._shares(stream, *_SLURM_LAUNCH)

    def began_before(self, stream: StreamRow) -> bool:
        """A process that speaks for itself is the latest, since it is running now."""
        hello = self.hello
        if hello.started is None or not (hello.relayed or self.is_process_of(stream)):
            return False
        if stream.own_started is not None and self._shares(stream, "host"):
            return hello.started < stream.own_started
        return self.started < stream.started

    def runs_beside(self, attempt: Sequence[StreamRow]) -> bool:
        """Whether that attempt's job was still at work when this one began.

        Raises `ProtocolError` if only waiting can tell, upon which the client greets again.
        """
        others = [each for each in attempt if self.hello.beside or not self.is_process_of(each)]
        # One rank's end dooms the rest, which may linger while the job starts again.
        is_doomed = any(each.outcome in ("failed", "preempted") for each in attempt)
        if self.hello.started is None or (is_doomed and len(attempt) > 1):
            return False
        answers = {self._overlaps(each) for each in others if not self.began_before(each)}
        if None in answers and True not in answers:
            raise ProtocolError("too_fast", "waiting to hear if the run's last job is still alive")
        return True in answers

    def _overlaps(self, stream: StreamRow) -> bool | None:
        hello = self.hello
        started, sent = hello.started or 0.0, hello.sent or self.now
        margin = 0.0 if self._shares(stream, "host") else _SKEW_SECONDS
        if stream.own_recorded is not None and started + margin < stream.own_recorded <= sent:
            return True
        presence = None if stream.outcome else self.presence(stream)
        if presence is None or presence.is_connected is False:
            return False
        silence = self.now - presence.spoke_at
        if not 0 <= silence <= SILENT_SECONDS:
            return False
        if presence.is_connected is None:
            return None if silence < _RECONNECT_SECONDS else False
        # A connection outlives a dead node, or a killed job's loader workers. A resume is likely to
        # follow just that, so it waits for a sign of life from after its own start.
        return True if silence < sent - started or hello.start_step == 0 else None

    def _shares(self, stream: StreamRow, *facts: str) -> bool:
        theirs = json.loads(stream.environment)
        return all(theirs.get(name) == self.hello.environment.get(name) for name in facts)
