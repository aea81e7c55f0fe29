"""Stores a new stream, with its run and its attempt if those are new too."""

import json
from collections.abc import Callable

from msgspec.structs import replace

from layerwatch_proto import codec, limits
from layerwatch_proto.errors import ProtocolError
from layerwatch_proto.masking import masked_json
from layerwatch_proto.messages import Hello
from layerwatch_server._access import Grant
from layerwatch_server._ingest import membership, run_choice
from layerwatch_server._ingest.membership import Place
from layerwatch_server._ingest.newcomer import Newcomer
from layerwatch_server._store.control import ControlStore
from layerwatch_server._store.rows import RunRow, StreamRow


def find(control: ControlStore, hello: Hello) -> StreamRow | None:
    """The stream's row, if it has greeted before."""
    if (stream := control.runs.find_stream(hello.stream)) is not None:
        run = control.runs.numbered(stream.run)
        if run.project != hello.project or hello.run not in (run.id, run.asked_id):
            raise ProtocolError("run_conflict", f"stream {hello.stream} belongs to another run")
    return stream


def register(
    control: ControlStore,
    newcomer: Newcomer,
    grant: Grant,
    on_inserted_attempt: Callable[[int, int], None],
) -> StreamRow:
    codec.check_config(newcomer.hello.config)
    runs, hello = control.runs, replace(newcomer.hello, config=masked_json(newcomer.hello.config))
    chosen = run_choice.choose(runs, newcomer, grant)
    streams: list[StreamRow] = []
    if isinstance(chosen, run_choice.NewRun):
        run = _new_run(chosen, hello, newcomer.started, grant)
        number, joined = runs.save(run), None
    else:
        run, streams = chosen
        number, joined = run.number, membership.in_known_attempt(streams, newcomer)
    place = joined or membership.in_new_attempt(streams, newcomer)
    latest = streams[-1].attempt if streams else -1
    if joined is None and place.attempt <= latest:
        runs.insert_attempt(number, place.attempt)
        on_inserted_attempt(number, place.attempt)
        latest += 1
    # Of an attempt's ranks, the first speaks for all.
    has_say = joined is None or (place.rank == 0 and hello.config != "{}")
    if has_say:
        runs.save_config(number, place.attempt, hello.config)
    if streams:
        runs.save(_updated(run, hello, newcomer.started, has_say and place.attempt >= latest))
    return runs.add_stream(_new_stream(number, place, newcomer))


def _new_run(chosen: run_choice.NewRun, hello: Hello, started: float, grant: Grant) -> RunRow:
    return RunRow(
        number=None,  # type: ignore[arg-type]
        id=chosen.id,
        name=hello.name,
        project=hello.project,
        mode=hello.mode,
        config=hello.config,
        tags=json.dumps(hello.tags),
        created=started,
        owner=grant.owner_of_new_run(hello.owner),
        token=grant.token,
        thinned=None,
        asked_id=hello.run if chosen.id_reason else None,
        id_reason=chosen.id_reason,
    )


def _updated(run: RunRow, hello: Hello, started: float, is_latest: bool) -> RunRow:
    """A later stream brings the config up to date and adds tags. The first name stays."""
    tags = list(dict.fromkeys([*json.loads(run.tags), *hello.tags]))[: limits.TAGS]
    is_kept = hello.config == "{}" or not (is_latest or run.config == "{}")
    config = run.config if is_kept else hello.config
    return replace(run, config=config, tags=json.dumps(tags), created=min(run.created, started))


def _new_stream(run: int, place: Place, newcomer: Newcomer) -> StreamRow:
    hello = newcomer.hello
    return StreamRow(
        number=None,  # type: ignore[arg-type]
        key=hello.stream,
        run=run,
        attempt=place.attempt,
        launch=hello.launch,
        rank=place.rank,
        world_size=hello.world_size,
        start_step=hello.start_step + place.step_offset,
        environment=json.dumps(hello.environment),
        started=newcomer.started,
        last_seen=newcomer.now,
        seq=0,
        last_step=None,
        skipped_steps=0,
        outcome=None,
        detail="",
        baseline=hello.baseline,
        is_relayed=hello.relayed,
        step_offset=place.step_offset,
        process=newcomer.process,
        watch=hello.watch,
        trial=hello.trial,
        own_started=hello.started,
    )
