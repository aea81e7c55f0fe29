"""Replays a recording as many runs, through the client's own link. It needs no torch."""

import argparse
import json
import multiprocessing
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np
import psutil
import zmq
from msgspec.structs import replace

from layerwatch._transport.backlog import OwnBacklog
from layerwatch._transport.connection import Connection
from layerwatch._transport.link import Link
from layerwatch._transport.outbox import Outbox
from layerwatch._transport.source import Draft
from layerwatch._transport.spool import OwnSpool
from layerwatch_proto.messages import Cost, End, Hello, LayerInfo, Series, Sketch
from layerwatch_proto.parts import Parts

# One of them has histograms.
CYCLE_SAMPLES = 10
MANY_RANKS = "many-ranks"
_NOISE = 0.03
_WEIGHTS = ("param", "param_grad", "update")
_COST = Cost(0.0, 0.0)
_AHEAD_BYTES = 4 << 20
# Each connection has threads of its own here, and a thousand would take the server's cores.
_RANKS_A_CONNECTION = 8


@dataclass(frozen=True)
class Recording:
    series: list[Series]
    layers: list[LayerInfo]
    # Each sampled step, with the inputs and the losses of the steps up to the next.
    samples: list[tuple[Parts, list[Sketch]]]
    every: int

    @property
    def records_per_sample(self) -> float:
        return sum(len(parts) for parts, _ in self.samples) / len(self.samples)

    def replayed(self, seed: int, is_rank: bool = False) -> Iterator[tuple[Parts, list[Sketch]]]:
        """Without end, and with noise, so that no value repeats and compresses unduly.

        Ranks of one run have the same weights, and so those get none.
        """
        chance = np.random.default_rng(seed)
        is_noisy = ~np.isin([x.kind for x in self.series], ["state", "input", *_WEIGHTS * is_rank])
        for first_step in count(0, CYCLE_SAMPLES * self.every):
            for parts, sketches in self.samples:
                rows, buckets = parts.rows.copy(), parts.buckets.copy()
                rows["step"] += first_step
                rows["time"] += time.time() - rows["time"][0]
                factor = 1 + _NOISE * chance.uniform(-1, 1, len(rows)) * is_noisy[rows["series"]]
                for name in ("mean", "spread", "abs_mean", "weight_l2"):
                    rows[name] *= factor
                for name in ("min", "max"):
                    rows[name] = (rows[name] * factor).astype(np.float32)
                noise = np.sqrt(buckets["weight"]) * chance.uniform(-1.7, 1.7, len(buckets))
                buckets["weight"] = np.maximum(buckets["weight"] + noise, 1)
                yield Parts(rows, buckets), [_moved(each, first_step, chance) for each in sketches]


@dataclass(frozen=True)
class Outcome:
    records: int
    started: float
    ended: float
    # For each sample, the seconds from when it was due to when it was acknowledged.
    delays: list[float]


class _Run:
    def __init__(
        self,
        recording: Recording,
        connection: Connection,
        number: int,
        samples: int,
        ranks: int = 0,
    ) -> None:
        """With `ranks`, it is the rank of that number in one run."""
        name, series = MANY_RANKS if ranks else f"run-{number}", recording.series
        hello = Hello(secrets.token_hex(16), name, name, "benchmark")
        if ranks:
            hello = replace(hello, launch=name, rank=number, world_size=ranks)
            series = [
                x if x.kind in _WEIGHTS else replace(x, shard=number, shards=ranks) for x in series
            ]
        spool = OwnSpool(Path(), connection.address, hello, series)
        self.backlog = OwnBacklog(hello.stream, spool, queue_bytes=1 << 40, spool_bytes=0)
        self.link = Link(connection, hello, series, self.backlog, _ignore)
        self.left, self.records, self.delays = samples, 0, []
        self._outbox = Outbox(self.backlog, _ignore)
        self._layers, self._samples = recording.layers, recording.replayed(number, ranks > 0)
        self._waiting: deque[tuple[int, float, int]] = deque()

    @property
    def is_done(self) -> bool:
        return not self.left and self.backlog.acknowledged == self.backlog.last_seq

    def sample(self, due: float) -> None:
        parts, sketches = next(self._samples)
        self._outbox.add(Draft(parts, _COST, layers=self._layers, details=[*sketches]))
        self._waiting.append((self.backlog.last_seq, due, len(parts)))
        self._layers, self.left = [], self.left - 1
        if not self.left:
            self._outbox.finish(End("finished"), None)

    def exchange(self) -> None:
        self.link.connection.receive(now := time.monotonic())
        self.link.exchange(now)
        self.backlog.spill(0)
        while self._waiting and self._waiting[0][0] <= self.backlog.acknowledged:
            _, due, records = self._waiting.popleft()
            self.records += records
            self.delays.append(time.time() - due)


def drive(
    recording: Recording, address: str, numbers: Sequence[int], samples: int, at_once: int
) -> Outcome:
    """The first `at_once` samples go as fast as they are taken, and the rest one a second."""
    runs = [_Run(recording, Connection(address, None), number, samples) for number in numbers]
    started, paced_from, exchanged = time.time(), None, dict.fromkeys(runs, 0.0)
    while live := [run for run in runs if not run.is_done]:
        poller = zmq.Poller()
        for run in live:
            poller.register(run.link.connection.socket, run.link.connection.awaited_events)
        ready, now = dict(poller.poll(20)), time.time()
        if paced_from is None and all(len(run.delays) >= at_once for run in runs):
            paced_from = now
        for position, run in enumerate(runs):
            before = run.left
            while run.left and samples - run.left < at_once and run.backlog.bytes < _AHEAD_BYTES:
                run.sample(now)
            if paced_from is not None and run.left:
                due = paced_from + samples - run.left - at_once + position / len(runs)
                if due <= now:
                    run.sample(due)
            if run.left < before or run.link.connection.socket in ready or now > exchanged[run] + 1:
                run.exchange()
                exchanged[run] = now
    for run in runs:
        run.link.connection.close()
    delays = [delay for run in runs for delay in run.delays[at_once:]]
    return Outcome(sum(run.records for run in runs), started, time.time(), delays)


def drive_ranks(
    recordings: Sequence[Recording],
    address: str,
    numbers: Sequence[int],
    ranks: int,
    samples: int,
    period: float,
) -> Outcome:
    """All take each sample at once, as a job's ranks do, and the first has the first recording.

    The first sample is not timed. Without a `period`, each follows when the last has been taken.
    """
    connections = [Connection(address, None) for _ in numbers[::_RANKS_A_CONNECTION]]
    runs = [
        _Run(recordings[-bool(n)], connections[at // _RANKS_A_CONNECTION], n, samples, ranks)
        for at, n in enumerate(numbers)
    ]
    poller, started, due = zmq.Poller(), time.time(), 0.0
    for each in connections:
        poller.register(each.socket, zmq.POLLIN)
    while not all(run.is_done for run in runs):
        taken, now = samples - runs[0].left, time.time()
        is_waiting = any(len(run.delays) < taken for run in runs) and (taken == 1 or not period)
        if runs[0].left and now >= due and not is_waiting:
            due = now if taken < 2 else due
            for run in runs:
                run.sample(due)
                run.exchange()
            due += period
        poller.poll(200)
        time.sleep(0.02)
        for run in runs:
            run.exchange()
    for each in connections:
        each.close()
    delays = [delay for run in runs for delay in run.delays[1:]]
    return Outcome(sum(run.records for run in runs), started, time.time(), delays)


@contextmanager
def processes(number: int) -> Iterator[ProcessPoolExecutor]:
    """Already started, so that their imports are not timed."""
    with ProcessPoolExecutor(number, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_warm_up, range(number)))
        yield pool


def add_store_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--store",
        default="duckdb",
        help="as for the server, with an unused database; `chdb` alone takes a temporary folder",
    )


def seconds_of(act: Callable[[], object]) -> float:
    started = time.perf_counter()
    act()
    return time.perf_counter() - started


def peak_megabytes(pid: int) -> float:
    """The server's own peak, with what its workers now hold."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    peak = int(dict(line.split(":", 1) for line in lines)["VmHWM"].split()[0]) * 1024
    return float(peak + sum(each.memory_full_info().pss for each in _family(pid)[1:])) / 1e6


def cpu_seconds(pid: int) -> float:
    return sum(sum(each.cpu_times()[:2]) for each in _family(pid))


def _family(pid: int) -> list[psutil.Process]:
    return [server := psutil.Process(pid), *server.children(recursive=True)]


def folder_bytes(folder: Path) -> int:
    """Without the space that the server holds back, which does not grow with the records."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "reserve")
    return sum(path.stat().st_size for path in files)


def report(result: dict[str, float], as_json: bool) -> None:
    if as_json:
        print(json.dumps(result))
    else:
        for name, value in result.items():
            print(f"{name:32}{value:>16,.{0 if value >= 100 or value % 1 == 0 else 2}f}")


def _moved(sketch: Sketch, steps: int, chance: np.random.Generator) -> Sketch:
    features = np.frombuffer(sketch.features, "<f4").copy()
    features[8:] *= 1 + _NOISE * chance.uniform(-1, 1, len(features) - 8)
    return replace(sketch, step=sketch.step + steps, features=features.tobytes())


def _warm_up(number: int) -> None:
    time.sleep(1)


def _ignore(*facts: object) -> None:
    pass
