"""`layerwatch alerts`, `acknowledge` and `close`."""

import getpass
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from layerwatch._cli import output
from layerwatch._cli.runs import SEVERITY_STYLES
from layerwatch._query.client import Client
from layerwatch._query.http import Json, QueryError
from layerwatch_proto.messages import SEVERITIES

_POLL_SECONDS = 0.5
# A lost run may come back after an outage, but a killed job never says that it has ended.
_SILENT_SECONDS = 600
_NEWSWORTHY = ("severity", "rule", "layer", "since", "label")


def list_alerts(
    client: Client, run: str | None, project: str | None, state: str | None, is_json: bool
) -> list[Json]:
    found = client.alerts(run, project=project, state=state if run is None else None)
    alerts = [alert for alert in found if _is_in(state, alert, run)]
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
        findings = [alert["cause"], *(each for each in alert["effects"] if each["separate"])]
        gist = [alert["state"], *([each[name] for name in _NEWSWORTHY] for each in findings)]
        if shown.get(alert["id"]) != gist and _is_in(state, alert, run):
            if is_json:
                output.print_json(alert, indent=None)
            else:
                print_alert(alert)
            yield alert
        shown[alert["id"]] = gist


def remark_on(
    action: Callable[..., Json], ids: Sequence[str], note: str, user: str | None, is_json: bool
) -> None:
    """Acknowledge or close each alert. An id may be written as it is printed, with a `#`."""
    for wrong in (each for each in ids if not each.removeprefix("#").isdecimal()):
        raise output.CommandError(
            f"{wrong!r} is not an alert's number, as `layerwatch alerts` lists them; "
            "a note goes after --note"
        )
    # A container's user may have no name.
    with suppress(KeyError, OSError):
        user = user or getpass.getuser()
    for each in ids:
        alert = action(int(each.removeprefix("#")), note, user=user)
        if is_json:
            output.print_json(alert, indent=None)
        else:
            print_alert(alert)


def is_as_grave(alert: Json, severity: str) -> bool:
    return SEVERITIES.index(alert["severity"]) >= SEVERITIES.index(severity)


def print_alert(alert: Json) -> None:
    has_lasted = alert["resolution"] in (None, "run_ended")
    style = SEVERITY_STYLES[alert["severity"]] if has_lasted else "dim"
    state = "resolved" if alert["resolution"] == "recovered" else alert["resolution"] or "firing"
    latest = alert["trigger"] or alert
    layer = latest["layer"]
    origin = {"": ", input", None: ""}.get(layer, f", layer {layer}")
    output.say(
        output.styled(f"#{alert['id']} {alert['severity']} {state}", style),
        output.styled(f" {latest['rule']}", "bold"),
        f" after {alert['rule']}" if latest["rule"] != alert["rule"] else "",
        f" in {alert['project']}/{alert['run_name']}, step {latest['step']}{origin}: ",
        alert["message"],
        *(_remark("Acknowledged", each) for each in alert["acknowledgements"]),
        _remark("Closed", alert["closed"]) if alert["closed"] else "",
    )


def _remark(verb: str, remark: Json) -> output.Cell:
    who = f" by {remark['user']}" if remark["user"] else ""
    note = f": {remark['note']}" if remark["note"] else ""
    return output.styled(f" [{verb}{who}{note}]", "dim")


def _is_in(state: str | None, alert: Json, run: str | None) -> bool:
    """A script that asks whether a run's alerts fire must not pass because the run has ended."""
    has_lasted = run is not None and alert["resolution"] == "run_ended"
    return state in (None, alert["state"]) or (state == "firing" and has_lasted)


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
