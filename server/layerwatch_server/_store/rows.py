"""What the control store holds. Each class's fields are its table's columns."""

from typing import NamedTuple

from msgspec import Struct

from layerwatch_proto.messages import IdReason, Kind, Mode, Outcome, Phase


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
    asked_id: str | None = None
    id_reason: IdReason | None = None
    note: str = ""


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
    # The lowest step of its records, if it has any.
    first_step: int | None = None
    # As its batches say.
    first_taken: int | None = None
    # What is added to the steps that it sends. Each worker of a service counts its windows from 0.
    step_offset: int = 0
    # As in its hello.
    process: str | None = None
    watch: int | None = None
    trial: str | None = None
    # By its sender's clock: when it began, and when it took its latest record.
    own_started: float | None = None
    own_recorded: float | None = None
    # The last batch whose findings are stored.
    judged: int = 0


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
