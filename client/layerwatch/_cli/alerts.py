"""`layerwatch alerts`."""

import time
from collections.abc import Iterator

from layerwatch._cli import output
from layerwatch._cli.runs import SEVERITY_STYLES
from layerwatch._query.client import Client
from layerwatch._query.http import Json, QueryError
from layerwatch_proto.messages import SEVERITIES

_POLL_SECONDS = 0.5
# A lost run may come back after an outage, but a killed job never says that it has ended.
_SILENT_SECONDS = 600


def list_alerts(
    client: Client, run: str | None, project: str | None, state: str | None, is_json: bool
) -> list[Json]:
    alerts = client.alerts(run, project=project, state=state)
    if is_json:
        output.print_json(alerts)
    elif not alerts:
        output.say("No alerts.", is_error=True)
    for alert in () if is_json else alerts:
        print_alert(alert)
    return alerts


def follow(
    client: Client, run: str | None, project: str | None, state: str | None, is_json: bool
) -> Iterator[Json]:
    """Prints and yields the alerts so far, and then each change."""
    shown: dict[int, object] = {}
    for alert in _of_all(client, project) if run is None else _until_it_ends(client, run):
        gist = [alert[name] for name in ("state", "severity", "rule", "layer")]
        if shown.get(alert["id"]) != gist and state in (None, alert["state"]):
            if is_json:
                output.print_json(alert, indent=None)
            else:
                print_alert(alert)
            yield alert
        shown[alert["id"]] = gist


def is_as_grave(alert: Json, severity: str) -> bool:
    return SEVERITIES.index(alert["severity"]) >= SEVERITIES.index(severity)


def print_alert(alert: Json) -> None:
    is_firing = alert["state"] == "firing"
    style = SEVERITY_STYLES[alert["severity"]] if is_firing else "dim"
    origin = {"": ", input", None: ""}.get(alert["layer"], f", layer {alert['layer']}")
    output.say(
        output.styled(f"#{alert['id']} {alert['severity']} {alert['state']}", style),
        output.styled(f" {alert['rule']}", "bold"),
        f" in {alert['project']}/{alert['run_name']}, step {alert['step']}{origin}: ",
        alert["message"],
    )


def _of_all(client: Client, project: str | None) -> Iterator[Json]:
    # The place in the stream is taken first, so that nothing falls between the two.
    after = client._last_event()
    yield from client.alerts(project=project, state="firing")
    yield from (event["alert"] for event in client.follow_alerts(project=project, after=after))


def _until_it_ends(client: Client, run: str) -> Iterator[Json]:
    while True:
        try:
            found = client.run(run)
            has_ended = found["state"] not in ("running", "lost")
            if has_ended:
                # A run's last alerts are stored a moment after its end.
                time.sleep(_POLL_SECONDS)
            yield from client.alerts(run)
            if has_ended:
                return
            if found["state"] == "lost" and time.time() - found["last_seen"] > _SILENT_SECONDS:
                raise output.CommandError("the run has gone silent without ending: see its log")
        except QueryError as error:
            if (error.status or 500) < 500:
                raise
        time.sleep(_POLL_SECONDS)
