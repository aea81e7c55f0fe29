"""What a destination is, and what all notifiers share."""

import email.utils
import os
import time
from abc import ABC, abstractmethod
from typing import Annotated, Any, ClassVar, NamedTuple

import httpx
from pydantic import AfterValidator, Field

from layerwatch_proto.messages import Severity
from layerwatch_server._alerting.public import Json
from layerwatch_server._alerting.user_input import UserInput, plain_name

_ENDINGS = {
    "recovered": "resolved",
    "run_ended": "run ended",
    "superseded": "run restarted",
    "rule_changed": "rule changed",
    "rule_removed": "rule removed",
    "closed": "closed",
}


def _from_environment(text: str) -> str:
    name = text.removeprefix("env:")
    if name != text and not os.environ.get(name):
        raise ValueError(f"the environment variable {name} is not set")
    return (text if name == text else os.environ[name]).strip()


# `env:NAME` stands for that environment variable, which keeps a secret out of the file.
Secret = Annotated[str, AfterValidator(_from_environment)]


class Destination(UserInput):
    """One `[[destinations]]` table of the configuration file: where alerts go, and which."""

    name: str = Field(min_length=1, max_length=100)
    type: Annotated[str, AfterValidator(plain_name)]
    url: Secret
    secret: Secret | None = None
    projects: list[str] = Field(default=["*"])
    severity: Severity = "warning"
    # An alert's cause is often known only a moment after its first symptom.
    wait_seconds: float = Field(default=5.0, ge=0, le=3600)
    timeout_seconds: float = Field(default=10.0, gt=0, le=300)


class Notification(NamedTuple):
    """One event of an alert, as a notifier is given it to send."""

    # The same for every retry.
    id: str
    type: str
    time: float
    # With the fields of the finding that is the news.
    alert: Json
    # The alert once for each finding that the destination should now have, and that it had.
    findings: list[Json]
    previous: list[Json]
    link: str


class DeliveryError(Exception):
    """Why a notification was not delivered. It never shows the address, which may be a secret."""

    def __init__(
        self, cause: str, is_refusal: bool = False, is_gone: bool = False, wait: float = 0.0
    ) -> None:
        super().__init__(cause)
        self.is_refusal = is_refusal
        self.is_gone = is_gone
        self.wait = wait


class Notifier(ABC):
    """Sends notifications to one destination, on that destination's delivery thread.

    Given a wrong destination, it raises a ValueError that begins with the field's name.
    """

    # The receiver forgets an alert that is not repeated.
    repeats: ClassVar[bool] = False
    pause_seconds: ClassVar[float] = 0.0

    def __init__(self, destination: Destination) -> None:
        self.destination = destination

    @abstractmethod
    def send(self, notification: Notification) -> None:
        """Raises DeliveryError."""


class HttpNotifier(Notifier):
    """The base of notifiers that POST to the destination's URL."""

    def __init__(self, destination: Destination) -> None:
        super().__init__(destination)
        try:
            url = httpx.URL(destination.url)
        except httpx.InvalidURL:
            url = httpx.URL()
        if url.scheme not in ("http", "https") or not url.host:
            raise ValueError("`url` must be an http:// or https:// address")

    def post(self, url: str, **request: Any) -> None:
        # A proxy cannot reach this machine's own loopback.
        direct = {"all://127.0.0.1": None, "all://localhost": None}
        try:
            with (
                httpx.Client(timeout=self.destination.timeout_seconds, mounts=direct) as client,
                # The body is not read, so a receiver cannot hold the thread by sending it slowly.
                client.stream("POST", url, **request) as response,
            ):
                status, retry_after = response.status_code, response.headers.get("retry-after", "")
        except httpx.HTTPError as error:
            raise DeliveryError(type(error).__name__) from None
        if not 200 <= status < 300:
            is_refusal = status < 500 and status not in (408, 429)
            raise DeliveryError(f"HTTP {status}", is_refusal, status == 410, _seconds(retry_after))


def headline(alert: Json) -> str:
    state = _ENDINGS.get(alert["resolution"], alert["severity"])
    return one_line(f"[{state}] {alert['rule']} in {alert['project']}/{alert['run_name']}")[:200]


def one_line(text: str) -> str:
    return "".join(each if each.isprintable() else " " for each in text)


def _seconds(retry_after: str) -> float:
    if retry_after.isdecimal():
        return float(retry_after[:9])
    date = email.utils.parsedate_tz(retry_after)
    return max(email.utils.mktime_tz(date) - time.time(), 0.0) if date else 0.0
