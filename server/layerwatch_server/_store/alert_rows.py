"""What the control store holds about alerts. Each class's fields are its table's columns."""

from typing import Literal, NamedTuple

from msgspec import Struct

from layerwatch_proto.messages import Severity


class AlertRow(Struct):
    """One alert, as the table `alerts` holds it. All its text is JSON."""

    id: int | None
    run: int
    attempt: int
    step: int
    findings: str
    shown: str
    fired: float
    resolved: float | None = None
    # Of the acknowledgement in force, if one is.
    acknowledged: float | None = None
    earlier: str = "[]"
    acknowledgements: str = "[]"
    closed: str | None = None


class Remark(Struct, frozen=True):
    """Who acknowledged or closed an alert, when, and what they wrote."""

    time: float
    user: str | None
    note: str


class UnattendedAttempt(Struct, frozen=True):
    """An attempt that has firing alerts, and no stream that the server still follows."""

    run: int
    attempt: int
    last_seen: float
    last_step: int
    has_ended_well: bool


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
    severity: Severity


class ToldRow(Struct, frozen=True):
    """The last event of an alert that a destination was sent, and the findings it has heard of."""

    event: EventRow
    findings: str | None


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


BaselineAction = Literal["accept", "pin"]


class BaselineMark(NamedTuple):
    """A user's word on a stream's baseline, which holds from the batch after `seq`."""

    seq: int
    step: int
    action: BaselineAction
