"""Turns the journal's pages into what the transport sends. Runs on the sender's thread."""

from collections.abc import Callable, Sequence

import numpy as np

from layerwatch._base.notices import Notices
from layerwatch._base.stopwatch import Stopwatch
from layerwatch._kernels.base import KernelError
from layerwatch._recording.call_scores import CallScores
from layerwatch._recording.dead_units import DeadUnits
from layerwatch._recording.features import Sketched, by_step
from layerwatch._recording.journal import Journal
from layerwatch._recording.odd_calls import OddCalls
from layerwatch._recording.survey import Survey
from layerwatch._transport.harvest import Harvest
from layerwatch_proto.merge import merge_by
from layerwatch_proto.messages import Baseline
from layerwatch_proto.parts import Parts


class Harvester:
    def __init__(
        self,
        journal: Journal,
        survey: Survey,
        current_step: Callable[[], int],
        notices: Notices,
        stopwatch: Stopwatch,
        is_serving: bool,
        keep: Callable[[Parts, bool], None],
    ) -> None:
        self.series = journal.series
        self._journal = journal
        self._survey = survey
        self._current_step = current_step
        self._notices = notices
        self._stopwatch = stopwatch
        self._is_serving = is_serving
        self._keep = keep
        self._dead_units = DeadUnits()
        self._scores = CallScores(journal.series)
        self._odd_calls = OddCalls()

    def use_baselines(self, baselines: Sequence[Baseline]) -> None:
        self._scores.use_baselines(baselines)

    def harvest(self, is_flush: bool) -> Harvest:
        step = self._current_step()
        pages, mark = self._journal.take()
        converted, requests = [Parts()], [np.empty(0, np.int64)]
        sketched: list[Sketched] = []
        for page in pages:
            try:
                parts, numbers, groups = page.convert(self._dead_units)
                sketched += groups
                converted.append(parts)
                requests.append(numbers)
            except KernelError:
                self._journal.drop(page, "the kernel failed its self-check")
            except Exception as error:
                self._notices.internal_error(error)
                self._journal.drop(page, "internal error")
        parts = Parts.concatenate(converted if len(converted) > 2 else converted[-1:])
        if self._is_serving:
            scores = self._scores.add(sketched)
            sketches = self._scores.release(step, also_open=is_flush)
            finished = [request for page in pages for request in page.finished_requests]
            calls = self._odd_calls.add(parts, np.concatenate(requests), finished, scores)
            calls += self._odd_calls.release(step, also_open=is_flush)
        else:
            calls, sketches = [], [sketch for group in sketched for sketch in by_step(group)]
        gaps, skips = self._journal.take_losses()
        layers = self._survey.take_changes()
        rows = parts.rows
        # Non-finite parts stay apart, since their order shows where such values arose.
        parts = merge_by(parts, rows["step"], rows["series"], rows["nans"] + rows["infs"] > 0)
        try:
            self._keep(parts, is_flush)
        except Exception as error:
            self._notices.internal_error(error)
        checks = self._journal.take_checks()
        cost = self._stopwatch.cost(self._journal.meter.device_bytes)
        return Harvest(mark, parts, layers, gaps, skips, calls, sketches, checks, cost)
