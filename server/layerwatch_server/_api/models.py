"""The shapes of the API's answers, from which its OpenAPI description is made."""

from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from layerwatch_proto import limits
from layerwatch_proto.boundaries import Side
from layerwatch_proto.messages import IdReason, Mode, Phase, RecordKind, Severity, TrackerName
from layerwatch_server._reading.digests import HealthStatus
from layerwatch_server._reading.history import State
from layerwatch_server._store.access import Role

_Item = TypeVar("_Item")
_Label = Annotated[str, Field(min_length=1, max_length=limits.NAME_CHARS)]
_Tags = Annotated[list[_Label], Field(max_length=limits.TAGS)]


class Request(BaseModel):
    """The base of request bodies, which refuse unknown fields and non-finite numbers."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, strict=True)


class Page(BaseModel, Generic[_Item]):
    """One page of a list."""

    items: list[_Item]
    next: str | None = Field(description="Pass as `cursor` for the next page. Null on the last.")


class Problem(BaseModel):
    """An error, as RFC 9457 problem details."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str


class Health(BaseModel):
    """Whether the server is storing what it receives, and its current errors."""

    status: Literal["ok", "degraded"] = Field(
        description="Degraded while nothing is stored, or stored records are damaged."
    )
    version: str
    protocol: int
    instance: str = Field(description="Changes when the server restarts.")
    ingest_port: int
    auth: bool = Field(description="Whether it needs tokens.")
    parts_stored: int = Field(description="Since the server started.")
    refused: dict[str, int] = Field(description="Messages refused since then, by code.")
    store_error: str | None
    damage: list[str] = Field(description="The first 100 damaged files, each with its run.")
    upkeep_error: str | None = Field(description="Why compaction or retention fails.")
    config_error: str | None = Field(description="Why the configuration file is not in force.")
    rule_errors: dict[str, str] = Field(description="The last error of each rule that has failed.")


class Caller(BaseModel):
    """Whose token this is, and what it allows."""

    token: str | None = Field(description="Its id. Null on a server without authentication.")
    user: str | None
    role: Role
    projects: list[str]


class Project(BaseModel):
    """How much a project holds, and its storage settings."""

    name: str
    runs: int
    parts: int = Field(description="Stored parts of records. Most records are one for each rank.")
    bytes: int = Field(description="What they take on disk once compacted, as the quota counts.")
    quota_bytes: float | None
    thin_after_days: float | None


class RunChange(Request):
    """A new name, note or tags for a run. What is left out stays as it is."""

    name: _Label | None = None
    note: str | None = Field(default=None, max_length=10_000, description="Empty for none.")
    tags: _Tags | None = Field(default=None, description="Replaces them all.")
    add_tags: _Tags = []
    remove_tags: _Tags = []


class Cost(BaseModel):
    """What layerwatch cost the watched program, by its own clocks."""

    seconds: float = Field(description="From `watch` to the latest hook.")
    hook_seconds: float = Field(description="In hooks and `log`, on the program's own threads.")
    sender_seconds: float = Field(description="CPU time of the sender's thread.")
    setup_seconds: float = Field(description="In `watch` itself, which loads the kernel.")
    device_bytes: float = Field(description="Read on accelerators, whose time is not counted.")
    hook_share: float | None = Field(description="Of `seconds`.")
    sender_share: float | None = Field(description="Of `seconds`.")


class MetricSummary(BaseModel):
    """One metric over a run's whole history. Values that are not finite are left out."""

    last: float | None = Field(description="Null if that one is not finite.")
    step: int = Field(description="Of the last.")
    min: float | None
    max: float | None
    best: float | None = Field(description="`max` for an accuracy or a reward, and else `min`.")


class RunHealth(BaseModel):
    """The worst that is known of a run, and what keeps more from being known."""

    status: HealthStatus = Field(
        description="The severity of its gravest warning ever. Without any, `partial` if some of "
        "the main detectors lack their data or are off, and else `healthy`."
    )
    lacking: list[str] = Field(description="The main groups of detectors that lack their data.")
    disabled: list[str] = Field(description="The detectors that are off in its project.")


class Run(BaseModel):
    """A watched training or service, over all of its attempts and ranks."""

    id: str
    asked_id: str | None = Field(description="The id that its job asked for, if it got another.")
    id_reason: IdReason | None = Field(description="Why it got another.")
    name: str
    project: str
    owner: str | None = Field(description="The token's user, or else the job's login name.")
    mode: Mode
    state: State
    config: dict[str, Any] = Field(description="The latest attempt's, with secrets masked.")
    tags: list[str]
    note: str
    created: float
    last_seen: float
    start_step: int = Field(description="The lowest at which any attempt began.")
    last_step: int | None
    thinned: float | None = Field(description="When retention last thinned its records.")
    attempt: int = Field(description="The latest attempt, counted from 0.")
    world_size: int
    dropped: dict[str, int] = Field(description="Records measured but lost, by reason.")
    skipped: dict[str, int] = Field(description="Tensors that could not be measured, by reason.")
    skipped_steps: int = Field(description="Steps whose update was skipped.")
    firing: dict[Severity, int] = Field(description="Alerts that have not resolved, by severity.")
    firing_at_end: dict[Severity, int] = Field(description="Those that fired until the run ended.")
    raised: dict[Severity, int] = Field(description="All of its alerts.")
    cost: Cost | None = Field(description="Summed over all processes of all attempts.")
    health: RunHealth | None = Field(default=None, description="In a list, only with `details`.")
    metrics: dict[str, MetricSummary] | None = Field(
        default=None, description="The first 200. Only with `details`."
    )
    links: dict[TrackerName, str] = Field(
        description="The same training in other trackers: its address, or else its id there."
    )


class Stretch(BaseModel):
    """Some consecutive steps of one attempt. Both ends are included."""

    attempt: int
    first_step: int
    last_step: int


class Attempt(BaseModel):
    """A part of a run that began at a start, a resume, or a step back."""

    attempt: int
    state: State
    started: float
    start_step: int = Field(description="Where its job said that it would begin.")
    first_step: int | None = Field(description="Where it began to record. Null if it has not.")
    last_step: int | None
    hides: list[Stretch] = Field(description="What it took out of the run's history.")
    config: dict[str, Any] | None = Field(description="Null if an older server did not keep it.")


class Stream(BaseModel):
    """One process's part in one attempt."""

    attempt: int
    rank: int
    state: State
    detail: str = Field(description="The exception or signal that ended it.")
    start_step: int
    last_step: int | None
    started: float
    last_seen: float
    baseline: str | None = Field(description="The run that its inputs are judged against.")
    environment: dict[str, str]
    cost: Cost | None


class Gap(BaseModel):
    """Records that one process measured and then dropped."""

    attempt: int
    rank: int
    reason: str
    first_step: int
    last_step: int
    records: int


class Skip(BaseModel):
    """A tensor that could not be measured, with the reason and how often."""

    reason: str
    layer: str
    kind: RecordKind
    tensor: str
    count: int


class RunDetail(Run):
    """A run, with its attempts and their processes, and what was dropped or skipped."""

    attempts: list[Attempt] = Field(description="The latest 100.")
    streams: list[Stream]
    gaps: list[Gap] = Field(description="The first 1,000.")
    skips: list[Skip] = Field(description="The first 1,000.")


class TensorInfo(BaseModel):
    """The name, dtype and shape of one of a layer's tensors."""

    name: str
    dtype: str
    shape: list[int] | None


class ParameterInfo(TensorInfo):
    """One of a layer's parameters, and whether it is trained."""

    trainable: bool
    in_optimizer: bool
    group: int | None = Field(description="The number of its parameter group.")
    tied_to: str | None = Field(description="The parameter's first name, if this is a later one.")


class Layer(BaseModel):
    """One module of the watched model."""

    name: str
    type: str
    root: bool
    kinds: list[RecordKind] = Field(description="What is recorded of it.")
    boundary: bool = Field(description="Whether its output is also measured at every step.")
    upstream: list[str] | None = Field(
        description="Of a boundary: those whose outputs reach its own through no other."
    )
    order: int | None = Field(
        description="Its place among the layers' first returns. Null if it is not hooked, or "
        "has not run in a sampled step."
    )
    sources: list[str] | None = Field(
        description="The layers whose outputs it takes. Null if other code made an input."
    )
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    parameters: list[ParameterInfo]


class Coverage(BaseModel):
    """Whether a group of detectors has the data that it needs."""

    group: str
    detectors: list[str]
    status: Literal["working", "lacking"]
    remedy: str | None = Field(description="What would supply the data. Null if it is working.")


class Histogram(BaseModel):
    """The buckets of a record's histogram that are not empty, in rising order."""

    lower: list[float]
    upper: list[float]
    counts: list[float] = Field(
        description="Estimated from a sample. They sum to the finite count."
    )


class Statistics(BaseModel):
    """The counts and moments of one tensor."""

    phase: Phase
    layer: str
    kind: RecordKind
    tensor: str
    numel: int
    zeros: int
    nans: int
    infs: int
    mean: float | None
    std: float | None
    min: float | None
    max: float | None
    abs_mean: float | None
    l2: float | None
    ratio: float | None = Field(description="For an update: its l2 over the weight's.")
    histogram: Histogram | None


class _Place(BaseModel):
    """The step, time, attempt and rank of a measurement."""

    step: int
    time: float
    attempt: int
    rank: int | None = Field(description="Null when ranks are merged.")


class Record(Statistics, _Place):
    """The statistics of one tensor at one step."""

    complete: bool = Field(description="False where a rank's shard is missing.")


class Step(BaseModel):
    """One step's learning rates and loss scale, and whether its update was skipped."""

    step: int
    time: float
    attempt: int
    learning_rates: list[float | None] = Field(description="One for each parameter group.")
    loss_scale: float | None
    skipped: bool


class Row(BaseModel):
    """A row of the batch that stands out."""

    index: int = Field(description="Counted on through the step's micro-batches.")
    label: str | None = Field(description="As `run.label` gave it.")
    score: float = Field(description="Times the median row. 1e300 if it is not finite.")


class _BoundaryTensor(BaseModel):
    """One of the tensors that are measured at every step."""

    layer: str
    kind: Side
    tensor: str


class BoundarySizes(_BoundaryTensor):
    """The root mean squares of one tensor's rows, to three digits. Null without a finite row."""

    rows: int = Field(description="A tensor without the batch's dimension is one row.")
    nan_rows: int
    inf_rows: int
    mean: float | None
    min: float | None
    max: float | None


class BoundaryRow(Row, _BoundaryTensor):
    """A row that stands out, and the tensor in which it does."""

    rank: int


class BoundaryStep(_Place):
    """One step, as the flight recorder saw it."""

    skipped: bool
    tensors: list[BoundarySizes] = Field(description="In the order in which the step passed them.")
    rows: list[BoundaryRow]


class Call(_Place):
    """One call of a served model that was kept whole."""

    number: int = Field(description="Among its process's calls, from 0.")
    label: str | None
    reason: str
    score: float | None = Field(description="From 1 on it is odd. Null if non-finite.")
    tensors: list[Statistics]
