"""Puts a report together from the API's own objects."""

import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, tostring

from layerwatch_proto.boundaries import NONFINITE_SCORE
from layerwatch_proto.configs import flattened
from layerwatch_server._reading import history
from layerwatch_server._reading.records import RunReader, RunSlice
from layerwatch_server._report import figures, pictures
from layerwatch_server._report.markup import Content, h, number, prose, table

Json = Mapping[str, Any]

POLICY = "default-src 'none'; style-src 'unsafe-inline'"
MOST_ALERTS = 50
_STEPS_AROUND = 100
_STYLE = Path(__file__).with_name("report.css")


def of_run(reader: RunReader, run: Json, alerts: Sequence[Json]) -> str:
    ends = history.visible_ends(reader.streams, None)
    # The steps from which later attempts hide each one.
    hidden = {each.attempt: ends.get(each.number, 0) for each in reader.streams}
    onsets = [
        x["since"] for x in alerts if x["severity"] != "info" and x["since"] < hidden[x["attempt"]]
    ]
    restarts = {each.start_step for each in reader.streams if each.attempt}
    axis = pictures.Axis(
        run["start_step"], run["last_step"] or run["start_step"], onsets, [*restarts]
    )
    more = sum(run["raised"].values()) - len(alerts)
    return _page(
        run["name"],
        run,
        map(_alert, alerts),
        h("p.faint", f"{more} more alerts are left out.") if more > 0 else None,
        figures.curves(reader, RunSlice(), axis),
        figures.layers(reader, RunSlice(), axis),
    )


def of_incident(reader: RunReader, run: Json, alert: Json) -> str:
    own = [each for each in reader.streams if each.attempt == alert["attempt"]]
    first = max(alert["since"] - _STEPS_AROUND, min(each.start_step for each in own))
    last = min(alert["step"] + _STEPS_AROUND, max(each.last_step or 0 for each in own))
    axis = pictures.Axis(first, max(last, first), [alert["since"]], [])
    run_slice = RunSlice(alert["rank"], alert["attempt"], axis.first, axis.last)
    return _page(
        f"{alert['rule']} in {run['name']}",
        run,
        _alert(alert),
        figures.boundaries(reader, run_slice, axis),
        figures.curves(reader, run_slice, axis),
        figures.layers(reader, run_slice, axis),
    )


def _page(title: str, run: Json, *content: Content) -> str:
    head = h(
        "head",
        h("meta", charset="utf-8"),
        h("meta", http_equiv="Content-Security-Policy", content=POLICY),
        h("meta", name="viewport", content="width=device-width, initial-scale=1"),
        h("title", f"{title} · layerwatch"),
        h("style", _STYLE.read_text("utf-8")),
    )
    config = [(key, json.dumps(x, ensure_ascii=False)) for key, x in flattened(run["config"])]
    settings = h("section", h("h2", "Config"), table(["Key", "Value"], config)) if config else None
    body = h("body", h("h1", title), _about(run), content, _key(), settings)
    return f"<!doctype html>{tostring(h('html', head, body, lang='en'), 'unicode', method='html')}"


def _about(run: Json) -> Content:
    facts = {
        "Project": run["project"],
        "Id": run["id"],
        "State": run["state"],
        "Health": run["health"]["status"],
        "Last step": str(run["last_step"]),
        "Ranks": str(run["world_size"]),
        "Tags": ", ".join(run["tags"]),
        "Started": _when(run["created"]),
        "Saved": _when(None),
    }
    gaps = [f"{count:,} records were dropped: {why}." for why, count in run["dropped"].items()]
    gaps += [f"{count:,} tensors were skipped: {why}." for why, count in run["skipped"].items()]
    for key, said in (("lacking", "lack their data"), ("disabled", "are off")):
        if names := run["health"][key]:
            gaps.append(f"These detectors {said}: {', '.join(names)}.")
    note = h("p.note", run["note"]) if run["note"] else None
    return table(list(facts), [list(facts.values())]), note, [h("p.faint", each) for each in gaps]


def _alert(alert: Json) -> Element:
    ending = alert.get("resolution") or alert["state"]
    place = f"since step {alert['since']:,} of attempt {alert['attempt']}"
    place += f", on rank {alert['rank']}" * (alert["rank"] is not None)
    rows = [(str(x["index"]), x["label"], _score(x["score"])) for x in alert["rows"]]
    features = [
        (x["name"] or str(x["index"]), x["measure"], number(x["observed"]), number(x["expected"]))
        for x in alert["features"]
    ]
    remarks = [("Acknowledged", each) for each in alert["acknowledgements"]]
    remarks += [("Closed", alert["closed"])] if alert["closed"] else []
    return h(
        "section",
        h(f"h2.{alert['severity']}", f"{alert['severity']}: {alert['rule']}"),
        h("p.faint", f"{place}; {ending.replace('_', ' ')}"),
        h("p", prose(alert["message"])),
        table(["Row", "Label", "Differs from the median row"], rows) if rows else None,
        table(["Column", "Measure", "Observed", "Expected"], features) if features else None,
        [h("p", f"With it, {x['rule']}: ", prose(x["message"])) for x in alert["effects"]],
        [
            h("p", f"{verb} by {x['user'] or 'someone'}, {_when(x['time'])}. {x['note']}")
            for verb, x in remarks
        ],
    )


def _key() -> Element:
    meanings = {0: "16 times smaller", 4: "usual", 8: "16 times larger"}
    keys = [(pictures.SHADES[at], text) for at, text in meanings.items()]
    keys.append((pictures.NONFINITE, "NaN or infinite"))
    return h(
        "p.faint",
        [(h("span", "■ ", style=f"color: {colour}"), f"{text}. ") for colour, text in keys],
        "White was not measured. Dotted lines mark alerts, and dashed ones new attempts.",
    )


def _when(time: float | None) -> str:
    moment = datetime.now(UTC) if time is None else datetime.fromtimestamp(time, UTC)
    return f"{moment:%Y-%m-%d %H:%M} UTC"


def _score(score: float) -> str:
    return "not finite" if score >= NONFINITE_SCORE else f"{number(score)} times"
