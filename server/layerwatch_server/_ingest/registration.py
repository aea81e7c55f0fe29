"""Decides which run and attempt a new stream belongs to."""

import json
from collections.abc import Sequence

from msgspec.structs import replace

from layerwatch_proto import codec, limits
from layerwatch_proto.errors import ProtocolError
from layerwatch_proto.messages import Hello
from layerwatch_server._store.control import ControlStore
from layerwatch_server._store.rows import RunRow, StreamRow


def register(control: ControlStore, hello: Hello, now: float) -> StreamRow:
    """The stream's row, which the first greeting creates and later ones find."""
    run, stream = control.runs.find(hello.run), control.runs.find_stream(hello.stream)
    if stream is not None:
        if run is None or stream.run != run.number:
            raise ProtocolError("run_conflict", f"stream {hello.stream} belongs to another run")
        return stream
    codec.check_config(hello.config)
    if run is not None and run.project != hello.project:
        raise ProtocolError(
            "run_conflict", f"run {hello.run!r} exists in a project other than {hello.project!r}"
        )
    with control.transaction():
        streams = control.runs.streams(run.number) if run else []
        number = control.runs.save(_updated(run, hello)) if run else control.runs.add(hello, now)
        attempt = _attempt(streams, hello)
        control.runs.add_stream(hello, number, attempt, now)
    return register(control, hello, now)


def _updated(run: RunRow, hello: Hello) -> RunRow:
    """A later stream brings the config up to date and adds tags. The first name stays."""
    tags = list(dict.fromkeys([*json.loads(run.tags), *hello.tags]))[: limits.TAGS]
    config = run.config if hello.config == "{}" else hello.config
    return replace(run, config=config, tags=json.dumps(tags))


def _attempt(streams: Sequence[StreamRow], hello: Hello) -> int:
    if not streams:
        return 0
    latest = streams[-1].attempt
    if hello.launch is not None:
        return next((s.attempt for s in streams if s.launch == hello.launch), latest + 1)
    # Ranks that had no way to agree on a launch join the latest attempt if it is missing them.
    peers = [stream for stream in streams if stream.attempt == latest]
    is_missing = hello.world_size > 1 and all(
        (peer.launch, peer.world_size, peer.start_step)
        == (None, hello.world_size, hello.start_step)
        and peer.rank != hello.rank
        for peer in peers
    )
    return latest if is_missing else latest + 1
