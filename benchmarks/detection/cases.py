"""Every training that the benchmark runs, and how its alerts are scored."""

import random
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

import layerwatch
from benchmarks.detection.faults import FAULTS
from benchmarks.detection.healthy import HEALTHY
from benchmarks.detection.other_tasks import TASKS
from benchmarks.detection.subjects import SUBJECTS
from benchmarks.detection.trial import Trial

WITHIN_STEPS = 100
OTHER_TASKS = "other tasks"
_HEALTHY_STEPS = 500
Alarm = tuple[int, str | None]


@dataclass(frozen=True)
class Case:
    subject: str
    name: str
    seed: int
    # Both None for a healthy run.
    size: float | None = None
    onset: int | None = None

    @property
    def is_plain(self) -> bool:
        """The fault at the first of its sizes, which is the one that the targets are about."""
        return self.onset is not None and self.size == FAULTS[self.name].sizes[0]

    @property
    def origins(self) -> set[str] | None:
        origins = FAULTS[self.name].origins
        return origins and origins(SUBJECTS[self.subject])

    def train(self, server: str, text: Path | None = None, **options: object) -> str | None:
        """The run's id, or None if the case does not apply."""
        options |= {"server": server, "name": f"{self.subject}: {self.name}"}
        if self.subject == OTHER_TASKS:
            torch.manual_seed(self.seed)
            return TASKS[self.name](partial(layerwatch.watch, **options)).id
        steps = _HEALTHY_STEPS if self.onset is None else self.onset + WITHIN_STEPS + 1
        trial = Trial(SUBJECTS[self.subject], self.seed, steps, text)
        if self.onset is not None:
            trial.onset = self.onset
            FAULTS[self.name].plant(trial, self.size)
        elif HEALTHY[self.name](trial) is False:
            return None
        return trial.train(**options)

    def false_alarms(self, alarms: Sequence[Alarm]) -> list[Alarm]:
        return [alarm for alarm in alarms if self.onset is None or alarm[0] < self.onset]

    def catches(self, alarms: Sequence[Alarm]) -> list[Alarm]:
        return [alarm for alarm in alarms if 0 <= alarm[0] - self.onset <= WITHIN_STEPS]


def cases(subjects: Sequence[str], seed: int, all_sizes: bool = True) -> Iterator[Case]:
    for subject in subjects:
        if subject == OTHER_TASKS:
            yield from (Case(subject, name, seed) for name in TASKS)
            continue
        for name, fault in FAULTS.items():
            draw = random.Random(zlib.crc32(f"{subject} {name} {seed}".encode()))
            sizes = fault.sizes if all_sizes else fault.sizes[:1]
            for size in sizes if fault.applies(SUBJECTS[subject]) else ():
                # Off the grid of sampled steps.
                later = 10 * draw.randrange(20, 28) + draw.randrange(1, 10)
                for onset in [0] * fault.at_start + [later] * fault.later:
                    yield Case(subject, name, draw.randrange(1 << 31), size, onset)
        for name in HEALTHY:
            yield Case(subject, name, zlib.crc32(f"{subject} {name} {seed}".encode()))
