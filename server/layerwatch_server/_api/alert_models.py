"""The shapes of requests and answers about alerts."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from layerwatch_proto.fields import FieldName
from layerwatch_proto.messages import Phase, RecordKind, Severity
from layerwatch_server._alerting.incident import Resolution
from layerwatch_server._alerting.rule import Name, Rule
from layerwatch_server._alerting.user_input import UserInput
from layerwatch_server._api.models import Row
from layerwatch_server._store.alert_rows import BaselineAction

AlertState = Literal["firing", "resolved"]
_YEAR_SECONDS = 366 * 86_400


class Plot(BaseModel):
    """The filters and the field with which `/series` shows a finding. Null stands for any."""

    kind: RecordKind
    field: FieldName
    layer: str | None = Field(description="If null, the finding's `layer` is the one to look at.")
    tensor: str | None
    phase: Phase | None


class Feature(BaseModel):
    """A column or a channel that has changed."""

    index: int = Field(description="Among the columns of all inputs that come together.")
    name: str | None
    measure: str = Field(description="What `observed` and `expected` are values of.")
    observed: float | None
    expected: float | None


class BaselineChange(UserInput):
    """What a live run's inputs are to be measured against from now on."""

    action: BaselineAction = Field(
        description="`accept` learns the baseline afresh, and `pin` keeps it as it is."
    )


class _Finding(BaseModel):
    """The fields that a finding and an incident share."""

    rule: str
    severity: Severity
    state: AlertState
    step: int = Field(description="Where it first fired.")
    since: int = Field(description="The first step that showed the fault.")
    layer: str | None = Field(
        description="The origin. Empty for the model's input, and null where none is shown."
    )
    message: str
    advice: str = Field(description="What to check. An alert's message ends with it.")
    measure: str | None = Field(description="What `observed` and `expected` are values of.")
    observed: float | None
    expected: float | None
    label: str | None = Field(description="In serving, that of the first request concerned.")
    rank: int | None = Field(description="Whose evidence this is. Null with one process.")
    rows: list[Row] = Field(description="Those that stand out in the batch, worst first.")
    features: list[Feature] = Field(description="The columns that changed, worst first.")
    plot: Plot | None = Field(default=None, description="The records that show it, if any do.")


class Effect(_Finding):
    """One detector's finding."""

    separate: bool = Field(
        description="Graver or newer than the cause, so it is announced and silenced by itself."
    )


class Incident(_Finding):
    """A finding, with the other findings that have the same cause."""

    attempt: int
    resolution: Resolution | None = Field(description="Why it no longer fires.")
    resolved_step: int | None
    cause: Effect = Field(description="The finding that leads, with its own severity and words.")
    effects: list[Effect] = Field(description="The other findings with the same cause.")
    trigger: Effect | None = Field(description="The effect that the message begins with, if any.")
    earlier: list[Effect] = Field(description="Past occurrences: the first, and the latest nine.")


class Remark(BaseModel):
    """Who acknowledged or closed an alert, when, and what they wrote."""

    time: float
    user: str | None
    note: str


class Alert(Incident):
    """An incident that a run has raised, and what has become of it."""

    id: int
    run_id: str
    run_name: str
    project: str
    fired: float
    resolved: float | None
    acknowledged: float | None = Field(description="Null again once there is news.")
    acknowledgements: list[Remark] = Field(description="All that it has had, the oldest first.")
    note: str = Field(description="The latest that an acknowledgement had.")
    closed: Remark | None
    silenced: bool = Field(description="Whether nothing of it gets through.")
    silences: list["Silence"] = Field(description="Those in force that mute any of it.")


class NewRemark(UserInput):
    """What to record when acknowledging or closing an alert."""

    note: str = Field(default="", max_length=2000)
    user: Name | None = Field(default=None, description="Counts only on a server without tokens.")


class _Matchers(BaseModel):
    """The fields by which a silence selects alerts."""

    project: Name = Field(default="*", description="One project's name, or `*` for all.")
    run: Name = Field(default="*", description="A glob for the run's name or id.")
    rule: Name = "*"
    layer: Name = "*"
    severity: Severity = Field(default="critical", description="The gravest that it mutes.")
    comment: str = Field(default="", max_length=2000)


class NewSilence(_Matchers, UserInput):
    """A request to keep matching alerts from the destinations for a while."""

    seconds: float = Field(gt=0, le=_YEAR_SECONDS)


class Silence(_Matchers):
    """A period in which matching alerts are kept from the destinations."""

    id: int
    created: float
    until: float


class RuleInForce(Rule):
    """A user's own rule, and whether it comes from the configuration file or the API."""

    source: Literal["file", "api"]


class Detector(BaseModel):
    """A built-in detector, with its settings."""

    name: str
    description: str
    settings: dict[str, Any] = Field(description="Those in force for the project.")
    tuned: dict[str, Any] = Field(description="Of those, the ones that were set for it over HTTP.")
    settings_schema: dict[str, Any] = Field(description="As JSON Schema.")


class Backtest(UserInput):
    """The rules and detectors to replay on a stored run. With neither, all that are in force."""

    rules: list[Rule] = Field(default=[], max_length=100)
    detectors: dict[str, dict[str, Any]] = Field(default={}, description="Settings, by detector.")


class BacktestResult(BaseModel):
    """The incidents that a backtest raised, and the error of each rule that failed."""

    items: list[Incident]
    next: None = None
    rule_errors: dict[str, str]


class Destination(BaseModel):
    """How delivery to one destination is going. Its address, often a secret, is not shown."""

    name: str
    type: str
    state: Literal["ok", "retrying", "gone"]
    delivered: int
    failed: int = Field(description="Events that were given up.")
    last_error: str | None
