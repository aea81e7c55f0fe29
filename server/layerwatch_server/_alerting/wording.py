"""Words an alert by the findings that matter most, or by those that a receiver has not heard of.

An alert groups findings under their cause. Each one that is graver or newer than the cause is still
an event of its own: it is announced, silenced and routed apart.
"""

from collections.abc import Sequence
from typing import Any

from layerwatch_proto.messages import SEVERITIES

Json = dict[str, Any]
# What makes a finding news to someone who has heard of others.
Identity = tuple[str, str, str | None, int, str | None]

_MOST_IN_MESSAGE = 3
_EVIDENCE = ("since", "layer", "label", "rank", "measure", "observed", "expected", "plot")


def distinct(alert: Json) -> list[Json]:
    """Its separate effects, and its cause for all the rest. The gravest and newest come first."""
    cause, effects = alert["cause"], alert["effects"]
    if any(each["state"] == "firing" and not each["separate"] for each in effects):
        cause = cause | {"state": "firing"}
    return sorted(
        [cause, *(each for each in effects if each["separate"])],
        key=lambda each: (level(each), each["state"] == "firing", each["since"], each["step"]),
        reverse=True,
    )


def level(finding: Json) -> int:
    return SEVERITIES.index(finding["severity"])


def identity(finding: Json) -> Identity:
    return (
        finding["rule"],
        finding["severity"],
        finding["layer"],
        finding["since"],
        finding["label"],
    )


def headed_by(alert: Json, findings: Sequence[Json]) -> Json:
    """The alert, with a `trigger` and a `message` that put these of its findings first."""
    trigger = findings[0] if findings[0]["separate"] else None
    return alert | {"trigger": trigger, "message": _message(alert, findings, alert["advice"])}


def about(alert: Json, findings: Sequence[Json]) -> Json:
    """The alert as a notification of these findings shows it: with the first one's fields."""
    first = findings[0]
    # The alert's own step stays as its cause is corrected.
    is_later = first["separate"] or first["since"] > alert["step"]
    advice = first["advice"] or alert["advice"]
    own = {name: first[name] for name in ("rule", "severity", *_EVIDENCE)}
    own |= {"step": (first if is_later else alert)["step"], "advice": advice}
    own["rows"] = (first if first["separate"] else alert)["rows"]
    own["features"] = first["features"] or alert["features"]
    return headed_by(alert, findings) | own | {"message": _message(alert, findings, advice)}


def _message(alert: Json, findings: Sequence[Json], advice: str) -> str:
    first, cause = findings[0], alert["cause"]
    effects = [each for each in findings if each["separate"]]
    sentences = [_sentence(each) for each in effects[:_MOST_IN_MESSAGE]]
    if left_out := len(effects[_MOST_IN_MESSAGE:]):
        sentences.append(f"And {left_out} more.")
    if first["separate"]:
        sentences.append(f"It began with this: {_sentence(cause)}")
    else:
        sentences.insert(0, _sentence(cause))
    if cause["since"] > alert["step"]:
        sentences.append(f"The alert first fired at step {alert['step']}.")
    return " ".join(filter(None, (*sentences, advice)))


def _sentence(finding: Json) -> str:
    rank = "" if finding["rank"] is None else f"Rank {finding['rank']}: "
    return f"{rank}{finding['message']}"
