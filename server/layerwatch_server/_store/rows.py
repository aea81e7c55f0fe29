"""What the control store holds. Each class's fields are its table's columns."""

from typing import NamedTuple

from msgspec import Struct

from layerwatch_proto.messages import Kind, Mode, Outcome, Phase


class RunRow(Struct, frozen=True):
    """One run, as the table `runs` holds it. `config` and `tags` are JSON."""

    number: int
    id: str
    name: str
    project: str
    mode: Mode
    config: str
    tags: str
    created: float
    owner: str | None
    token: str | None
    thinned: float | None


class StreamRow(Struct):
    """One process's part in one attempt of a run, as the table `streams` holds it."""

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
    baseline: str | None
    is_relayed: bool = False
    # A Cost message as JSON.
    cost: str | None = None


class SeriesName(NamedTuple):
    """What a series measures: one tensor of one layer, in one phase."""

    phase: Phase
    layer: str
    kind: Kind
    tensor: str


class GapRow(Struct, frozen=True):
    """Records that a stream dropped, as the table `gaps` holds them."""

    stream: int
    reason: str
    first_step: int
    last_step: int
    records: int


class CallRow(Struct, frozen=True):
    """One served call that was kept whole, as the table `calls` holds it."""

    id: int | None
    run: int
    stream: int
    number: int
    label: str | None
    reason: str
    score: float
    step: int
    parts: bytes


class AlertRow(Struct):
    """One alert, as the table `alerts` holds it. `findings` and `shown` are JSON."""

    id: int | None
    run: int
    attempt: int
    step: int
    findings: str
    shown: str
    fired: float
    resolved: float | None = None
    acknowledged: float | None = None
    note: str = ""


class EventRow(Struct, frozen=True):
    """One change of an alert, with the alert as it then was in `body`, as JSON."""

    id: int
    alert: int
    type: str
    time: float
    body: str


class SilenceRow(Struct, frozen=True):
    """One silence, as the table `silences` holds it."""

    id: int | None
    project: str
    run: str
    rule: str
    layer: str
    comment: str
    created: float
    until: float


class DestinationRow(Struct):
    """One destination's place in the log of events, and the state of its retries."""

    name: str
    address_digest: str
    cursor: int
    pending: int | None = None
    attempts: int = 0
    first_try: float = 0.0
    next_try: float = 0.0
    delivered: int = 0
    failed: int = 0
    last_error: str | None = None
    is_gone: int = 0
