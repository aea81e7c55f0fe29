"""All set-ups. Importing a stack's file adds its own."""

from benchmarks.mistakes import (  # noqa: F401
    with_architectures,
    with_baselines,
    with_diffusers,
    with_geometric,
    with_lightning,
    with_trainer,
    with_trl,
)
from benchmarks.mistakes.setups import SETUPS, STEPS, Setup

__all__ = ["SETUPS", "Setup", "is_named", "warnings_in"]


def warnings_in(alerts: list[dict]) -> list[dict]:
    return [alert for alert in alerts if alert["severity"] != "info"]


def is_named(setup: Setup, alerts: list[dict]) -> bool:
    """Whether a warning has the mistake's detector among its findings, in time."""
    findings = [
        each for alert in warnings_in(alerts) for each in (alert["cause"], *alert["effects"])
    ]
    return any(each["rule"] == setup.rule and each["step"] < STEPS for each in findings)
