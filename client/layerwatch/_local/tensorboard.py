"""Writes records as TensorBoard's event files. It needs no torch."""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from layerwatch_proto import extras
from layerwatch_proto.messages import VALUE_KINDS

Record = dict[str, Any]

_FIELDS = ("mean", "std", "min", "max", "l2", "ratio")


class TensorBoardWriter:
    """A listener that writes each step's records to an event file."""

    def __init__(self, folder: str | os.PathLike[str], start_step: int = 0) -> None:
        extras.require("tensorboard", "writing for TensorBoard")
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._event = Event
        self._restart = SessionLog(status=SessionLog.START)
        self._open = partial(EventFileWriter, str(Path(folder).expanduser().absolute()))
        self._file = self._open()
        # Series that have held non-finite values, whose counts are plotted from then on.
        self._nonfinite: set[str] = set()
        if start_step:
            self.restart(start_step)

    def __call__(self, records: Sequence[Record]) -> None:
        event = self._event(step=records[0]["step"], wall_time=records[0]["time"])
        for record in records:
            for tag, value in self._scalars(record):
                event.summary.value.add(tag=tag, simple_value=value)
            if record["histogram"]:
                event.summary.value.add(tag=_tag(record, ""), histo=_histogram(record))
        self._write(event)

    def restart(self, step: int) -> None:
        """Make TensorBoard hide what an earlier attempt wrote from this step on."""
        self._write(self._event(step=step, session_log=self._restart))

    def close(self) -> None:
        """A later record begins another file."""
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def _write(self, event: Any) -> None:
        self._file = self._file or self._open()
        self._file.add_event(event)
        self._file.flush()

    def _scalars(self, record: Record) -> Iterator[tuple[str, float]]:
        if record["kind"] in VALUE_KINDS:
            yield _tag(record, ""), float("nan") if record["mean"] is None else record["mean"]
            return
        for field in _FIELDS:
            if record[field] is not None:
                yield _tag(record, f".{field}"), record[field]
        tag, count = _tag(record, ".nonfinite"), record["nans"] + record["infs"]
        if count or tag in self._nonfinite:
            self._nonfinite.add(tag)
            yield tag, count


def _tag(record: Record, field: str) -> str:
    """TensorBoard groups its cards by what comes before the first slash."""
    kind, layer, tensor = record["kind"], record["layer"], record["tensor"]
    if kind == "metric":
        return str(tensor)
    if kind == "statistic":
        kind, _, tensor = tensor.partition("/")
    phase = "eval." if record["phase"] == "eval" else ""
    return "/".join(filter(None, (f"{phase}{kind}{field}", layer, tensor)))


def _histogram(record: Record) -> dict[str, Any]:
    """TensorBoard knows only a bucket's upper edge, so gaps become empty buckets."""
    limits: list[float] = []
    counts: list[float] = []
    buckets = record["histogram"]
    for lower, upper, count in zip(*map(buckets.get, ("lower", "upper", "counts")), strict=True):
        if limits and limits[-1] < lower:
            limits.append(lower)
            counts.append(0)
        limits.append(min(upper, record["max"]))
        counts.append(count)
    finite, norm = record["numel"] - record["nans"] - record["infs"], record["l2"] or 0.0
    moments = {"num": finite, "sum": record["mean"] * finite, "sum_squares": norm * norm}
    return {
        "min": record["min"],
        "max": record["max"],
        "bucket_limit": limits,
        "bucket": counts,
    } | moments
