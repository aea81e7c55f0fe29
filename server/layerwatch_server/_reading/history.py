"""How a run's attempts and ranks add up to one history and one state."""

import json
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from typing import Literal, NamedTuple

from layerwatch_proto import limits
from layerwatch_proto.messages import Cost, Outcome
from layerwatch_server._store.rows import StreamRow

State = Literal[Outcome, "running", "lost"]

NO_END = limits.LARGEST_COUNT + 1
_SHORTEST_SECONDS = 1e-6


class Stretch(NamedTuple):
    """Some consecutive steps of one attempt. Both ends are included."""

    attempt: int
    first_step: int
    last_step: int


def visible_ends(streams: Sequence[StreamRow], attempt: int | None) -> dict[int, int]:
    """For each stream to read, the step from which a later attempt hides it."""
    if attempt is not None:
        return {stream.number: NO_END for stream in streams if stream.attempt == attempt}
    ends, end = {}, NO_END
    for number, own in reversed(by_attempt(streams).items()):
        ends[number], end = end, min(end, _replaces_from(own))
    return {stream.number: ends[stream.attempt] for stream in streams}


def by_attempt(streams: Sequence[StreamRow]) -> dict[int, list[StreamRow]]:
    return {number: list(own) for number, own in groupby(streams, attrgetter("attempt"))}


def span(streams: Sequence[StreamRow]) -> tuple[int, int] | None:
    """The first and the last step of one attempt, if it has recorded anything."""
    firsts = [each.first_step for each in streams if each.first_step is not None]
    return (min(firsts), max(each.last_step or 0 for each in streams)) if firsts else None


def hidden_by_attempt(streams: Sequence[StreamRow]) -> dict[int, list[Stretch]]:
    """What each attempt hid, of the history as it then was."""
    visible: list[Stretch] = []
    hidden = {}
    for number, own in by_attempt(streams).items():
        start = _replaces_from(own)
        hidden[number] = [
            each._replace(first_step=max(each.first_step, start))
            for each in visible
            if each.last_step >= start
        ]
        visible = [
            each._replace(last_step=min(each.last_step, start - 1))
            for each in visible
            if each.first_step < start
        ]
        if (steps := span(own)) and start <= steps[1]:
            visible.append(Stretch(number, start, steps[1]))
        elif steps:
            visible.append(Stretch(number, *steps))
    return hidden


def _replaces_from(streams: Sequence[StreamRow]) -> int:
    """What is logged before the first step replaces nothing. Nor do a service's new windows."""
    firsts = [max(s.first_step, s.first_taken or 0) for s in streams if s.first_step is not None]
    first = min(firsts, default=NO_END)
    return NO_END if first >= limits.LARGEST_COUNT or all(s.step_offset for s in streams) else first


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
    # A worker may have taken the rank of another, and lone workers go on without each other.
    latest = {each.rank: each for each in sorted(streams, key=attrgetter("number"))}
    states = {stream_state(stream, now) for stream in latest.values()}
    if "running" in states and streams[0].world_size == 1:
        return "running"
    return min(states, key=precedence.index)


def world_size(streams: Sequence[StreamRow]) -> int:
    """Of one attempt: as its ranks say, or as many as have joined."""
    return max(streams[0].world_size, len({stream.rank for stream in streams}))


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
