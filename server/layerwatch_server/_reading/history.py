"""How a run's attempts and ranks add up to one history and one state."""

import json
from collections.abc import Sequence
from typing import Literal

from layerwatch_proto import limits
from layerwatch_proto.messages import Cost, Outcome
from layerwatch_server._store.rows import StreamRow

State = Literal[Outcome, "running", "lost"]

NO_END = limits.LARGEST_COUNT + 1
_SHORTEST_SECONDS = 1e-6


def visible_ends(streams: Sequence[StreamRow], attempt: int | None) -> dict[int, int]:
    """For each stream to read, the step from which a later attempt hides it."""
    if attempt is not None:
        return {stream.number: NO_END for stream in streams if stream.attempt == attempt}
    starts: dict[int, int] = {}
    for stream in streams:
        starts[stream.attempt] = min(starts.get(stream.attempt, NO_END), stream.start_step)
    ends, end = {}, NO_END
    for number in sorted(starts, reverse=True):
        ends[number], end = end, min(end, starts[number])
    return {stream.number: ends[stream.attempt] for stream in streams}


def last_step(streams: Sequence[StreamRow]) -> int | None:
    ends = visible_ends(streams, None)
    steps = [min(s.last_step, ends[s.number] - 1) for s in streams if s.last_step is not None]
    return max((step for step in steps if step >= 0), default=None)


def latest_attempt(streams: Sequence[StreamRow]) -> list[StreamRow]:
    return [stream for stream in streams if stream.attempt == streams[-1].attempt]


def stream_state(stream: StreamRow, now: float) -> State:
    is_silent = now - stream.last_seen > limits.LOST_AFTER_SECONDS
    return stream.outcome or ("lost" if is_silent else "running")


def state(streams: Sequence[StreamRow], now: float) -> State:
    """Of one attempt. A rank's failure outranks the SIGTERM that its launcher sends the others."""
    precedence: tuple[State, ...] = ("failed", "preempted", "running", "lost", "finished")
    return min((stream_state(stream, now) for stream in streams), key=precedence.index)


def cost(streams: Sequence[StreamRow]) -> dict[str, float | None] | None:
    """What these processes have reported, summed."""
    reports = [json.loads(stream.cost) for stream in streams if stream.cost]
    if not reports:
        return None
    total = {name: sum(report[name] for report in reports) for name in Cost.__struct_fields__}
    seconds = total["seconds"]
    return total | {
        f"{part}_share": total[f"{part}_seconds"] / seconds if seconds > _SHORTEST_SECONDS else None
        for part in ("hook", "sender")
    }
