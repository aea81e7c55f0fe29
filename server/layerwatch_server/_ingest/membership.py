"""Decides which of a run's attempts a new stream joins, as which rank, and at which step."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from layerwatch_proto import limits
from layerwatch_server._ingest.newcomer import Newcomer
from layerwatch_server._store.rows import StreamRow


class Place(NamedTuple):
    """A stream's place in its run."""

    attempt: int
    rank: int
    step_offset: int = 0


def in_known_attempt(streams: Sequence[StreamRow], newcomer: Newcomer) -> Place | None:
    hello = newcomer.hello
    if hello.launch is not None:
        peer = next((each for each in streams if each.launch == hello.launch), None)
        return None if peer is None else Place(peer.attempt, hello.rank, peer.step_offset)
    # Processes that had no way to agree on a launch join an attempt that is missing them.
    nearest = min(reversed(streams), key=lambda each: abs(each.started - newcomer.started))
    for attempt in (nearest.attempt, streams[-1].attempt):
        peers = [each for each in streams if each.attempt == attempt]
        alike = (None, hello.world_size, hello.start_step)
        if all((p.launch, p.world_size, p.start_step - p.step_offset) == alike for p in peers):
            is_worker = hello.mode == "serve" and hello.world_size == 1
            if place := (_as_worker if is_worker else _as_rank)(peers, newcomer):
                return place
    return None


def in_new_attempt(streams: Sequence[StreamRow], newcomer: Newcomer) -> Place:
    """One from a spool may belong before attempts that are known."""
    hello = newcomer.hello
    if hello.mode == "serve" and hello.start_step == 0 and streams:
        # Time goes on through a service's restart, so its windows follow the earlier ones.
        last = max(each.last_step or 0 for each in streams)
        by_time = streams[-1].start_step + _windows_since(streams[-1], newcomer)
        return Place(streams[-1].attempt + 1, hello.rank, max(by_time, last + 1))
    earlier = (each.attempt for each in streams if not newcomer.began_before(each))
    return Place(1 + max(earlier, default=-1), hello.rank)


def _as_rank(peers: Sequence[StreamRow], newcomer: Newcomer) -> Place | None:
    hello = newcomer.hello
    if any(peer.rank == hello.rank for peer in peers):
        return None
    # SLURM's tasks may be one training or many, and do not say how many they are.
    if hello.world_size == 1 and not all(
        newcomer.is_trial_of(peer) and newcomer.is_slurm_launch_of(peer) for peer in peers
    ):
        return None
    return Place(peers[0].attempt, hello.rank, peers[0].step_offset)


def _as_worker(peers: Sequence[StreamRow], newcomer: Newcomer) -> Place | None:
    """A service's workers come and go. One may take the rank of another that has gone."""
    since = newcomer.started - limits.LOST_AFTER_SECONDS
    recent = [peer for peer in peers if peer.last_seen > since]
    if not any(peer.outcome is None or newcomer.is_trial_of(peer) for peer in recent):
        return None
    first = min(peers, key=lambda peer: peer.number)
    offset = first.step_offset + _windows_since(first, newcomer)
    step = newcomer.hello.start_step + offset
    taken = {peer.rank for peer in recent if peer.outcome is None}
    taken |= {peer.rank for peer in peers if (peer.last_step or 0) >= step}
    free = (rank for rank in itertools.count(newcomer.hello.rank) if rank not in taken)
    return Place(first.attempt, next(free), offset)


def _windows_since(stream: StreamRow, newcomer: Newcomer) -> int:
    return max(round((newcomer.started - stream.started) / newcomer.hello.window), 0)
