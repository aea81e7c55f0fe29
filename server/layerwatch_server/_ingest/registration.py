"""Decides which run and attempt a new stream belongs to."""

import json
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from layerwatch_proto import codec, limits
from layerwatch_proto.errors import ProtocolError
from layerwatch_proto.messages import Hello
from layerwatch_server._access import Grant
from layerwatch_server._store.control import ControlStore
from layerwatch_server._store.rows import RunRow, StreamRow

# A smaller difference between two clocks may be the time that a message spent waiting.
_SKEW_SECONDS = 60.0


def find(control: ControlStore, hello: Hello) -> StreamRow | None:
    """The stream's row, if it has greeted before."""
    run, stream = control.runs.find(hello.run), control.runs.find_stream(hello.stream)
    if run is not None and run.project != hello.project:
        raise ProtocolError(
            "run_conflict", f"run {hello.run!r} exists in a project other than {hello.project!r}"
        )
    if stream is not None and (run is None or stream.run != run.number):
        raise ProtocolError("run_conflict", f"stream {hello.stream} belongs to another run")
    return stream


def register(
    control: ControlStore,
    hello: Hello,
    grant: Grant,
    now: float,
    on_inserted_attempt: Callable[[int, int], None],
) -> StreamRow:
    """A new stream. One from a spool may belong before attempts that are known."""
    codec.check_config(hello.config)
    run, started = control.runs.find(hello.run), _started(hello, now)
    if run is None:
        number, attempt = (
            control.runs.add(hello, started, grant.owner_of_new_run(hello.owner), grant.token),
            0,
        )
    else:
        number, streams = run.number, control.runs.streams(run.number)
        latest, joined = streams[-1].attempt, _attempt_to_join(streams, hello, started)
        attempt = _new_attempt(streams, started) if joined is None else joined
        if joined is None and attempt <= latest:
            control.runs.insert_attempt(number, attempt)
            on_inserted_attempt(number, attempt)
            latest += 1
        control.runs.save(_updated(run, hello, started, attempt >= latest))
    control.runs.add_stream(hello, number, attempt, started, now)
    return next(each for each in control.runs.streams(number) if each.key == hello.stream)


def _started(hello: Hello, now: float) -> float:
    if hello.started is None:
        return now
    skew = now - (hello.sent or now)
    return min(hello.started + (skew if abs(skew) > _SKEW_SECONDS else 0), now)


def _updated(run: RunRow, hello: Hello, started: float, is_latest: bool) -> RunRow:
    """A later stream brings the config up to date and adds tags. The first name stays."""
    tags = list(dict.fromkeys([*json.loads(run.tags), *hello.tags]))[: limits.TAGS]
    is_kept = hello.config == "{}" or not (is_latest or run.config == "{}")
    config = run.config if is_kept else hello.config
    return replace(run, config=config, tags=json.dumps(tags), created=min(run.created, started))


def _attempt_to_join(streams: Sequence[StreamRow], hello: Hello, started: float) -> int | None:
    if hello.launch is not None:
        return next((s.attempt for s in streams if s.launch == hello.launch), None)
    # Ranks that had no way to agree on a launch join the nearest attempt if it is missing them.
    nearest = min(reversed(streams), key=lambda stream: abs(stream.started - started)).attempt
    is_missing = hello.world_size > 1 and all(
        (peer.launch, peer.world_size, peer.start_step)
        == (None, hello.world_size, hello.start_step)
        and peer.rank != hello.rank
        for peer in streams
        if peer.attempt == nearest
    )
    return nearest if is_missing else None


def _new_attempt(streams: Sequence[StreamRow], started: float) -> int:
    return 1 + max((each.attempt for each in streams if each.started <= started), default=-1)
