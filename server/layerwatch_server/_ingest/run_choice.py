"""Decides which run a new stream belongs to, since several jobs or trials may ask for one id."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from layerwatch_proto.configs import flattened
from layerwatch_proto.messages import IdReason
from layerwatch_proto.trials import derived_id
from layerwatch_server._access import Grant
from layerwatch_server._ingest import membership
from layerwatch_server._ingest.newcomer import Newcomer
from layerwatch_server._store.control_runs import Runs
from layerwatch_server._store.rows import RunRow, StreamRow

# The ranks of one launch call `watch` within this time of each other.
_LAUNCH_SECONDS = 600.0


class KnownRun(NamedTuple):
    """A stored run that a new stream might join, with its streams."""

    row: RunRow
    streams: list[StreamRow]


class NewRun(NamedTuple):
    """The id of a run that has yet to be stored and, if another was asked for, why."""

    id: str
    id_reason: IdReason | None = None


def choose(runs: Runs, newcomer: Newcomer, grant: Grant) -> KnownRun | NewRun:
    hello = newcomer.hello
    own = [
        KnownRun(row, runs.streams(row.number))
        for row in runs.asked_as(hello.run)
        if (row.project, row.mode) == (hello.project, hello.mode) and grant.may_delete(row)
    ]
    for run in own:
        if any(
            newcomer.is_watch_of(each) or (hello.launch and hello.launch == each.launch)
            for each in run.streams
        ):
            return run
    meant = _meant(own, newcomer)
    for run in [*meant, *_launched_together(own, newcomer)]:
        if membership.in_known_attempt(run.streams, newcomer):
            return run
    # Of equal jobs, one that starts afresh may be a third, so it does not replace the second.
    for run in meant if hello.start_step else meant[:1]:
        latest = [each for each in run.streams if each.attempt == run.streams[-1].attempt]
        if not newcomer.runs_beside(latest):
            return run
    reason: IdReason = "running" if meant else "taken"
    if not meant and hello.match != "id" and own:
        reason = "trial"
    run_id = next(each for each in _ids(newcomer, grant) if runs.find(each) is None)
    return NewRun(run_id, None if run_id == hello.run else reason)


def _meant(own: Sequence[KnownRun], newcomer: Newcomer) -> list[KnownRun]:
    """The runs that the job may mean to continue, the likeliest first."""
    hello = newcomer.hello
    if hello.match == "id":
        own = [run for run in own if run.row.id == hello.run or run.row.id_reason != "trial"]
    found = [run for run in own if any(map(newcomer.is_trial_of, run.streams))]
    if hello.match == "id" and not found:
        # With a new config, it still means the run that has its id, or that stands in for that.
        named = [run for run in own if run.row.id == hello.run]
        return named or [run for run in own if run.row.id_reason != "running"][:1]
    # Trials that set out from one checkpoint do not continue each other.
    own = [run for run in own if run.streams[0].start_step < hello.start_step]
    if hello.match == "nearest" and not found and own:
        distances = [_distance(run.row, newcomer) for run in own]
        found = [run for run, each in zip(own, distances, strict=True) if each == min(distances)]
        # A sweep is cut short in its last trial.
        return [max(found, key=lambda run: max(each.number for each in run.streams))]

    def doubt(run: KnownRun) -> tuple[bool, int]:
        """Of equal jobs, a checkpoint is likeliest of the one that stopped nearest to it."""
        last = run.streams[-1].last_step or run.streams[-1].start_step
        distance = abs(last + 1 - hello.start_step) if hello.start_step else 0
        return not any(map(newcomer.is_slurm_job_of, run.streams)), distance

    return sorted(found, key=doubt)


def _distance(run: RunRow, newcomer: Newcomer) -> tuple[bool, int]:
    """Whether the names differ, and in how many entries the configs do."""
    mine, theirs = (dict(flattened(json.loads(each.config))) for each in (newcomer.hello, run))
    differing = sum(mine.get(key) != theirs.get(key) for key in mine.keys() | theirs.keys())
    return run.name != newcomer.hello.name, differing


def _launched_together(own: Sequence[KnownRun], newcomer: Newcomer) -> list[KnownRun]:
    """Ranks that know each other are one run, even if their configs differ, as by a seed."""

    def apart(run: KnownRun) -> float:
        return min(abs(each.started - newcomer.started) for each in run.streams)

    near = [run for run in own if newcomer.hello.world_size > 1 and apart(run) < _LAUNCH_SECONDS]
    return sorted(near, key=apart)


def _ids(newcomer: Newcomer, grant: Grant) -> Iterator[str]:
    hello = newcomer.hello
    yield hello.run
    if hello.match != "id" and hello.trial is not None:
        yield derived_id(hello.run, hello.trial)
    for number in itertools.count():
        facts = [hello.project, grant.user or grant.token, hello.mode, hello.trial, number]
        yield derived_id(hello.run, json.dumps(facts))
