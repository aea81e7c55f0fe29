"""The messages of the wire protocol, with the constraints that decoding enforces."""

from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct

from layerwatch_proto import limits
from layerwatch_proto.boundaries import MOST_ODD_ROWS, NONFINITE_SCORE

Phase = Literal["train", "eval"]
RecordKind = Literal[
    "input", "output", "grad_input", "grad_output", "param", "param_grad", "update",
    "metric", "statistic", "signal",
]  # fmt: skip
# A `state` series is a fact about a step. It travels and is stored like a record.
Kind = Literal[RecordKind, "state"]
RECORD_KINDS: tuple[RecordKind, ...] = get_args(RecordKind)
# Their records are of numbers that were worked out, and not of a model's own tensors.
VALUE_KINDS: tuple[RecordKind, ...] = ("metric", "statistic", "signal")
Mode = Literal["train", "serve"]
Severity = Literal["info", "warning", "critical"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)
Outcome = Literal["finished", "failed", "preempted"]
# Which run a stream means: the one with its id; among those that asked for that id, the one with
# its `trial`; or failing that, the one that is most like it.
Match = Literal["id", "trial", "nearest"]
# Why a run lacks the id that its job asked for: another trial has it; a run has it that the job
# may not continue; or another job was running under it.
IdReason = Literal["trial", "taken", "running"]
RefusalCode = Literal[
    "malformed",
    "too_large",
    "unknown_version",
    "over_limit",
    "run_conflict",
    "unknown_stream",
    "out_of_order",
    "forbidden",
    "over_quota",
    "too_fast",
    "unavailable",
]
# Only these say that a batch itself is at fault. After any other, the client keeps it.
FINAL_REFUSALS: tuple[RefusalCode, ...] = ("malformed", "too_large", "over_limit")
# These ask the client to greet again. They are no fault of its own.
ROUTINE_REFUSALS: tuple[RefusalCode, ...] = ("unknown_stream", "out_of_order")

# The `tensor` names of `state` series.
LEARNING_RATE_PREFIX = "lr."
LOSS_SCALE = "loss_scale"
SKIPPED = "skipped"
# What `skip_bad_steps` made of a step. It was skipped, unless too many had been before it.
BAD_STEP = "bad_step"
SKIPPED_SPIKE, SKIPPED_NONFINITE, ALLOWED_SPIKE = 1, 2, 3
FINITE_INPUTS = "finite_inputs"
DEAD_UNITS = "dead_units"
# An earlier rank has the same weights, so this step's are only a probe.
REPLICA = "replica"
DETACHED = "detached"
CARRIED_GRADIENT_PREFIX = "carried_grad."
NO_GRADIENT_PREFIX = "no_grad."
UNOPTIMIZED_PREFIX = "unoptimized."

# The `role` of a layer: what the alerts need to know of its class.
RECTIFIER, TANH, SIGMOID, EMBEDDING, NORM = "rectifier", "tanh", "sigmoid", "embedding", "norm"
# Its result depends on `training`, as that of dropout and batch norm does.
MODAL = "modal"
# A leaf without parameters, of a class that is not torch's.
CUSTOM = "custom"

# The reason of a gap whose records had reached the server.
LOST = "lost by the server"

# The rule of the alerts that checks raise.
CHECK_FAILED = "check_failed"

# An id is one segment of a URL: no slash, no control character, and not dots alone.
RUN_ID_PATTERN = r"\A(?!\.+\Z)[^/\x00-\x1f\x7f]+\Z"

Name = Annotated[str, Meta(max_length=limits.NAME_CHARS)]
Text = Annotated[str, Meta(max_length=limits.TEXT_CHARS)]
Key = Annotated[str, Meta(pattern=r"\A[0-9A-Za-z_-]{8,64}\Z")]
RunId = Annotated[str, Meta(pattern=RUN_ID_PATTERN, max_length=limits.RUN_ID_CHARS)]
TrackerName = Literal["wandb", "mlflow"]
Count = Annotated[int, Meta(ge=0, le=limits.LARGEST_COUNT)]
Rank = Annotated[int, Meta(ge=0, le=limits.RANKS)]
Seq = Annotated[int, Meta(ge=1, le=limits.LARGEST_COUNT)]
Time = Annotated[float, Meta(ge=0, le=limits.LARGEST_COUNT)]
Seconds = Annotated[float, Meta(ge=0, le=1e12)]


class Series(Struct, frozen=True, array_like=True):
    """What one sequence of records measures, and how it is split among ranks.

    A whole record has `shards` different shards, and ranks with the same `shard` are replicas. With
    `may_be_split`, they are replicas only where their statistics are equal.
    """

    phase: Phase
    layer: Name
    kind: Kind
    tensor: Name
    shard: Rank = 0
    shards: Rank = 1
    may_be_split: bool = False


class TensorInfo(Struct, frozen=True):
    """The name, dtype and shape of one of a layer's tensors."""

    name: Name
    dtype: Name
    shape: list[Count] | None


class ParameterInfo(TensorInfo, frozen=True):
    """One of a layer's parameters, and whether it is trained."""

    trainable: bool
    in_optimizer: bool
    tied_to: Text | None = None
    group: Count | None = None


class LayerInfo(Struct, frozen=True):
    """One module of the model: its place in execution, its tensors and its role."""

    name: Name
    type: Name
    index: Count
    root: bool = False
    kinds: list[RecordKind] = []
    order: Count | None = None
    sources: list[Name] | None = None
    inputs: list[TensorInfo] = []
    outputs: list[TensorInfo] = []
    parameters: list[ParameterInfo] = []
    role: Name = ""
    boundary: bool = False
    upstream: list[Name] | None = None
    # In a pipeline: its stage, and how many there are.
    stage: Rank = 0
    stages: Rank = 1


class Gap(Struct, frozen=True):
    """Records that were measured and will never arrive."""

    reason: Name
    first_step: Count
    last_step: Count
    records: Count


class Skip(Struct, frozen=True):
    """Tensors that could not be measured."""

    reason: Name
    layer: Name
    kind: RecordKind
    tensor: Name
    count: Count


class OddCall(Struct, frozen=True):
    """A call of a served model that is kept whole, besides being merged into its window."""

    number: Count
    label: Name | None
    reason: Name
    score: Annotated[float, Meta(ge=0, le=1e300)]
    parts: dict[str, bytes]


_Shape = Annotated[list[Count], Meta(min_length=1, max_length=limits.DIMENSIONS)]
_Size = Annotated[float, Meta(ge=1, le=limits.LARGEST_COUNT)]


class Sketch(Struct, frozen=True, omit_defaults=True):
    """The features of one of a model's inputs or outputs, in one call or in several."""

    series: Count
    step: Count
    dtype: Name
    shape: _Shape
    items: _Size
    numel: _Size
    features: bytes
    calls: Annotated[int, Meta(ge=1, le=limits.LARGEST_COUNT)] = 1
    largest_shape: _Shape | None = None
    # In serving, of the first call.
    number: Count | None = None
    label: Name | None = None
    validation: bool = False


class Row(Struct, frozen=True, array_like=True):
    """One item of a step's batch. Its score is how many times it differs from the median row."""

    index: Count
    label: Name | None
    score: Annotated[float, Meta(ge=0, le=NONFINITE_SCORE)]


class OddRows(Struct, frozen=True):
    """The rows that stand out in one step, at the boundary where they do so most."""

    series: Count
    step: Count
    # How far the first stands out, in robust standard deviations.
    deviations: Annotated[float, Meta(ge=0, le=NONFINITE_SCORE)]
    rows: Annotated[list[Row], Meta(min_length=1, max_length=MOST_ODD_ROWS)]


# The columns of inputs; the channels of series or images; a served model's class and confidence,
# or its one value; and how unfamiliar its hidden features are.
ProfileKind = Literal["columns", "channels", "predictions", "scores"]
_Number = Annotated[float, Meta(ge=-1e300, le=1e300)]


class Profile(Struct, frozen=True, omit_defaults=True, tag="profile"):
    """The distribution of each column of a table over some rows, which says nothing of any one."""

    series: Count
    step: Count
    kind: ProfileKind
    width: Annotated[int, Meta(ge=1, le=limits.COLUMNS)]
    rows: Annotated[int, Meta(ge=1, le=limits.LARGEST_COUNT)]
    # By column: its mean, its share of values that are not finite, and evenly spaced quantiles.
    values: bytes
    names: list[Name] | None = None
    # In serving, of the first call.
    number: Count | None = None
    label: Name | None = None


class Feature(Struct, frozen=True, array_like=True):
    """A column or channel that has changed. `measure` says what the two numbers are."""

    index: Count
    name: Name | None
    measure: Name
    observed: _Number | None
    expected: _Number | None


class OddFeatures(Struct, frozen=True, tag="odd_features"):
    """The columns in which one request lies far outside all before it."""

    series: Count
    step: Count
    number: Count
    label: Name | None
    way: Literal["outside", "missing", "blank"]
    # How many there are, and the worst of them.
    count: Count
    features: Annotated[list[Feature], Meta(max_length=limits.FEATURES_NAMED)]


# What travels and is stored beside a step's parts.
Detail = Sketch | OddRows | Profile | OddFeatures


class Baseline(Struct, frozen=True):
    """What a reference run knows of one of the model's inputs or outputs."""

    layer: Name
    kind: RecordKind
    tensor: Name
    sketch: Sketch


class CheckNote(Struct, frozen=True):
    """One of the user's checks has begun to fail, or has passed again for a while."""

    check: Name
    state: Literal["firing", "resolved"]
    step: Count
    severity: Severity = "warning"
    layer: Name | None = None
    message: Text = ""


class AlertNote(Struct, frozen=True):
    """An alert as the server reports it back to the client."""

    id: int
    rule: str
    severity: Severity
    state: Literal["firing", "resolved"]
    step: int
    layer: str | None
    message: str
    rows: list[Row] = []
    rank: int | None = None
    features: list[Feature] = []


class End(Struct, frozen=True):
    """How a stream's process ended."""

    outcome: Outcome
    detail: Text = ""


class _Message(Struct, frozen=True, omit_defaults=True, tag=str.lower):
    """The base of all messages. The class's name in lower case is the `type` on the wire."""


class Hello(_Message, frozen=True):
    """A client's first message, which opens or resumes a stream and names its run."""

    stream: Key
    run: RunId
    name: Name
    project: Name = "default"
    mode: Mode = "train"
    config: str = "{}"
    tags: Annotated[list[Name], Meta(max_length=limits.TAGS)] = []
    start_step: Count = 0
    launch: Key | None = None
    rank: Rank = 0
    world_size: Rank = 1
    environment: dict[Name, Text] = {}
    baseline: RunId | None = None
    owner: Name | None = None
    # By the sender's clock: when the stream began, and when this message left.
    started: Time | None = None
    sent: Time | None = None
    # It comes from a spool, and not from the process that measured it.
    relayed: bool = False
    # A digest of the run's name and config.
    trial: Key | None = None
    match: Match = "id"
    # The sending process, and which of its calls of `watch` this comes from.
    process: Key | None = None
    watch: Count | None = None
    # Its process goes on with another run under this id, which this one does not replace.
    beside: bool = False
    # In serving, the seconds that a step covers.
    window: Annotated[float, Meta(ge=0.001)] = 10.0


class Declare(_Message, frozen=True):
    """A client's names for its series, numbered from `first` on, sent before their parts."""

    stream: Key
    first: Count
    series: list[Series]


class Cost(Struct, frozen=True):
    """What watching has cost the program, as totals since the stream began."""

    seconds: Seconds
    hook_seconds: Seconds
    sender_seconds: Seconds = 0.0
    setup_seconds: Seconds = 0.0
    # A long run on a GPU reads more than the largest count.
    device_bytes: Annotated[float, Meta(ge=0, le=1e30)] = 0.0


class Batch(_Message, frozen=True):
    """A client's numbered message of parts, with all else that it has to report."""

    stream: Key
    seq: Seq
    parts: dict[str, bytes] = {}
    layers: list[LayerInfo] = []
    gaps: list[Gap] = []
    skips: list[Skip] = []
    calls: list[OddCall] = []
    sketches: list[Sketch] = []
    odd_rows: list[OddRows] = []
    profiles: list[Profile] = []
    odd_features: list[OddFeatures] = []
    checks: list[CheckNote] = []
    # The address or the id of the same training in other trackers.
    links: dict[TrackerName, Text] = {}
    step: Count | None = None
    end: End | None = None
    # It also stands for the batches from this one on, which no longer exist.
    first_seq: Seq | None = None
    # A copy, sent ahead of a backlog so that its records can be read. It comes again in its turn.
    early: bool = False
    # The first step that was taken. The largest count means none yet.
    first_taken: Count | None = None
    cost: Cost | None = None


class Heartbeat(_Message, frozen=True):
    """A client's sign of life, when it has no batch to send."""

    stream: Key


class Welcome(_Message, frozen=True):
    """The server's answer to a hello, which says how many batches and series it already has."""

    stream: Key
    attempt: Count
    seq: Count
    series: Count
    baselines: list[Baseline] = []
    table_baselines: list[Profile] = []
    # Why the reference run cannot serve as the baseline.
    baseline_error: str | None = None
    # Where the dashboard is: at `public_url` if there is one, or else on this host.
    http_port: Annotated[int, Meta(ge=1, le=65535)] = limits.DEFAULT_HTTP_PORT
    public_url: str | None = None
    # The run's id, if it is not the one asked for. The reason is any text, as a refusal's code is.
    run: RunId | None = None
    id_reason: str | None = None


class Ack(_Message, frozen=True):
    """The server's word that all batches up to `seq` are stored, with any new alerts."""

    stream: Key
    seq: Count
    alerts: list[AlertNote] = []
    # How often a user has accepted the stream's inputs as the new normal.
    accepted: Count = 0


class Refusal(_Message, frozen=True):
    """The server's answer to a message that it did not accept."""

    # Any text, so that a later server may add codes.
    code: str
    detail: str
    stream: str | None = None
    seq: int | None = None


ClientMessage = Hello | Declare | Batch | Heartbeat
ServerMessage = Welcome | Ack | Refusal
