"""What the control store holds about alerts. Each class's fields are its table's columns."""

from msgspec import Struct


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
