"""What the control store holds. Each class's fields are its table's columns."""

from typing import Literal, NamedTuple

from msgspec import Struct

from layerwatch_proto.messages import Kind, Mode, Outcome, Phase

Severity = Literal["info", "warning", "critical"]


class RunRow(Struct, frozen=True):
    number: int
    id: str
    name: str
    project: str
    mode: Mode
    config: str
    tags: str
    created: float


class StreamRow(Struct):
    number: int
    key: str
    run: int
    attempt: int
    launch: str | None
    rank: int
    world_size: int
    start_step: int
    environment: str
    started: float
    last_seen: float
    seq: int
    last_step: int | None
    skipped_steps: int
    outcome: Outcome | None
    detail: str


class SeriesName(NamedTuple):
    phase: Phase
    layer: str
    kind: Kind
    tensor: str


class GapRow(Struct, frozen=True):
    stream: int
    reason: str
    first_step: int
    last_step: int
    records: int


class CallRow(Struct, frozen=True):
    id: int | None
    run: int
    stream: int
    number: int
    label: str | None
    reason: str
    score: float
    parts: bytes


class AlertRow(Struct):
    id: int | None
    run: int
    attempt: int
    rule: str
    severity: Severity
    step: int
    layer: str | None
    message: str
    origin_step: int
    streams: str
    fired: float
    resolved: float | None = None
    resolved_step: int | None = None
