"""Turns buffers into what the transport sends. Runs on the sender's thread."""

from collections.abc import Sequence

import numpy as np

from layerwatch._base.notices import Notices
from layerwatch._base.stopwatch import Stopwatch
from layerwatch._kernels.base import KernelError
from layerwatch._recording.buffer import RecordBuffer, RowTable
from layerwatch._recording.description import ModelDescription
from layerwatch._recording.recorder import Recorder
from layerwatch._recording.signal import Converted, Signal
from layerwatch._steps.tracker import StepTracker
from layerwatch._torch import private
from layerwatch._transport.source import Draft
from layerwatch_proto.merge import merge_by
from layerwatch_proto.messages import Welcome
from layerwatch_proto.parts import Parts


class BatchBuilder:
    """The transport's source: it makes a draft of the next batches from the buffers."""

    def __init__(
        self,
        recorder: Recorder,
        signals: Sequence[Signal],
        description: ModelDescription,
        steps: StepTracker,
        notices: Notices,
        stopwatch: Stopwatch,
    ) -> None:
        self.series = recorder.registry.series
        self._buffers = recorder.buffers
        self._signals = signals
        self._description = description
        self._steps = steps
        self._notices = notices
        self._stopwatch = stopwatch
        self._missing_names = 0
        self._built_at = -1
        self._report_missing_names()

    @property
    def is_urgent(self) -> bool:
        return self._buffers.is_urgent

    @property
    def has_news(self) -> bool:
        """In serving, a window's end is news too."""
        is_new_step = self._built_at != self._steps.step
        return is_new_step or self._buffers.has_news or self._description.has_changes

    def use_baselines(self, welcome: Welcome) -> None:
        for signal in self._signals:
            signal.use_baselines(welcome)

    def accept(self) -> None:
        for signal in self._signals:
            signal.accept()

    def build(self, is_flush: bool) -> Draft:
        self._built_at = self._steps.step
        buffers, mark = self._buffers.take()
        for signal in self._signals if buffers and buffers[0].restart_at is not None else ():
            signal.restart()
        converted = self._convert(buffers, is_flush)
        for signal in self._signals:
            signal.finish(converted)
        rows = converted.parts.rows
        # Non-finite parts stay apart, since their order shows where such values arose.
        is_nonfinite = rows["nans"] + rows["infs"] > 0
        parts = merge_by(converted.parts, rows["step"], rows["series"], is_nonfinite)
        # Signals were added last, and the alerts pass over what follows a later step's batch.
        if (np.diff(parts.rows["step"]) < 0).any():
            parts = parts.take(np.argsort(parts.rows["step"], kind="stable"))
        self._report_missing_names()
        self._buffers.note_built()
        gaps, skips, checks = self._buffers.take_notes()
        return Draft(
            mark=mark,
            restart_at=buffers[0].restart_at if buffers else None,
            first_taken=self._steps.first_taken,
            parts=parts,
            layers=self._description.take_changes(),
            gaps=gaps,
            skips=skips,
            calls=converted.calls,
            details=converted.details,
            checks=checks,
            cost=self._stopwatch.cost(self._buffers.reducer.device_bytes),
        )

    def _convert(self, buffers: list[RecordBuffer], is_flush: bool) -> Converted:
        parts, requests = [Parts()], [np.empty(0, np.int64)]
        for buffer in buffers:
            try:
                table = RowTable(buffer.results)
                for signal, notes in buffer.notes.items():
                    signal.derive(notes, table)
                own, numbers = buffer.to_parts(table)
                parts.append(own)
                requests.append(numbers)
            except KernelError:
                self._buffers.drop(buffer, "the kernel failed its self-check")
            except Exception as error:
                self._notices.internal_error(error)
                self._buffers.drop(buffer, "internal error")
        whole = Parts.concatenate(parts if len(parts) > 2 else parts[-1:])
        finished = [request for buffer in buffers for request in buffer.finished_requests]
        return Converted(whole, np.concatenate(requests), finished, self._built_at, is_flush)

    def _report_missing_names(self) -> None:
        """Some are looked up only once they are needed."""
        missing = list(private.missing.items())
        for name, purpose in missing[self._missing_names :]:
            reason = f"this torch lacks `{name.replace(':', '.')}`, which is for {purpose}"
            self._notices.warn("torch", reason, about=purpose)
            self._buffers.skip(reason, "", "output", "")
        self._missing_names = len(missing)
