"""`layerwatch show`: a run's metrics and layers as sparklines, and its alerts."""

from collections.abc import Iterator, Sequence
from urllib.parse import quote

from rich.table import Column

from layerwatch._query.client import Client
from layerwatch._query.http import Json
from layerwatch._terminal import output
from layerwatch._terminal.alerts import print_alert
from layerwatch._terminal.output import Cell, CommandError
from layerwatch._terminal.runs import state_of
from layerwatch._terminal.sparklines import sparkline
from layerwatch._text import nearest

_USUAL_FIELDS = {"update": "ratio", "grad_output": "l2", "grad_input": "l2", "param_grad": "l2"}
_USUAL_KINDS = ("output", "grad_output")
_NAME_WIDTH, _NUMBER_WIDTH, _FEWEST_COLUMNS, _MOST_COLUMNS = 26, 13, 8, 50


def show(
    client: Client,
    run_id: str,
    kinds: Sequence[str],
    field: str | None,
    is_json: bool,
    layer: str | None = None,
    rank: int | None = None,
) -> None:
    with output.progress() as bar:
        task = bar.add_task("Reading", total=None)
        run, names = client.run(run_id), client.names(run_id)
        layers = list(dict.fromkeys(name["layer"] for name in names))
        if layer is not None and not client.names(run_id, layer=layer):
            raise CommandError(f"no recorded layer matches {layer!r}{nearest(layer, layers)}")
        present = list(dict.fromkeys(n["kind"] for n in names if n["kind"] != "metric"))
        kinds = kinds or [kind for kind in _USUAL_KINDS if kind in present] or present[:2]
        room = (output.console().width - _NAME_WIDTH) // max(len(kinds), 1) - _NUMBER_WIDTH
        columns = min(max(room, _FEWEST_COLUMNS), _MOST_COLUMNS)
        metrics = _panel(client, run_id, "metric", "mean", columns, rank=rank)
        panels = []
        for kind in bar.track(kinds, task_id=task):
            shown = field or _USUAL_FIELDS.get(kind, "rms")
            panels.append(_panel(client, run_id, kind, shown, columns, layer=layer, rank=rank))
        alerts = client.alerts(run_id)
    if is_json:
        output.print_json({"run": run, "metrics": metrics, "layers": panels, "alerts": alerts})
        return
    _print_header(run)
    _print_panels("metric", [metrics])
    _print_panels("layer", panels)
    output.say()
    for alert in alerts:
        print_alert(alert)
    if not alerts:
        output.say("No alerts.")
    output.say(output.styled(f"{client.url}/#/runs/{quote(run_id, safe='')}", "dim"))


def _panel(
    client: Client, run_id: str, kind: str, field: str, columns: int, **filters: object
) -> Json:
    """A matrix, with the `last` value of each row."""
    matrix = client.matrix(run_id, field, kind=kind, columns=columns, **filters)
    ends = [
        max((at for at, value in enumerate(row) if value is not None or at in broken), default=-1)
        for row, broken in zip(matrix["values"], matrix["nonfinite"], strict=True)
    ]
    # A column holds its steps' extreme, and not its latest value.
    first_step = min((matrix["steps"][end] for end in ends if end >= 0), default=0)
    lasts = client.top(
        run_id, field, kind=kind, reduce="last", limit=10_000, min_step=first_step, **filters
    )
    last_of = {_key(each): each["value"] for each in lasts}
    last = [
        None if end < 0 or values[end] is None else last_of.get(_key(row))
        for row, values, end in zip(matrix["rows"], matrix["values"], ends, strict=True)
    ]
    return {"kind": kind, "field": field, "last": last} | matrix


def _key(name: Json) -> tuple[str, ...]:
    return name["phase"], name["layer"], name["tensor"]


def _print_header(run: Json) -> None:
    step = "no step yet" if run["last_step"] is None else f"step {run['last_step']}"
    facts = (step, run["owner"], f"started {output.ago(run['created'])}", f"id {run['id']}")
    title = output.styled(f"{run['project']}/{run['name']}", "bold")
    output.say(title, "  ", state_of(run), "".join(f", {fact}" for fact in facts if fact))
    for stream in run["streams"]:
        if stream["attempt"] == run["attempt"] and stream["state"] == "failed":
            output.say(f"Rank {stream['rank']} failed: {stream['detail']}")
    for name, noun in (("dropped", "records"), ("skipped", "tensors")):
        for reason, count in run[name].items():
            output.say(output.styled(f"{count} {noun} {name}: {reason}", "yellow"))


def _print_panels(heading: str, panels: Sequence[Json]) -> None:
    cells = [dict(_cells(panel)) for panel in panels]
    if not (names := dict.fromkeys(name for each in cells for name in each)):
        return
    headings: list[Cell | Column] = [heading]
    for panel in panels:
        title = "" if panel["kind"] == "metric" else f"{panel['kind']} {panel['field']}"
        headings += [Column(title, no_wrap=True), output.numbers("last")]
    output.say()
    rows = ([name, *(c for each in cells for c in each.get(name, ("", "")))] for name in names)
    output.print_table(headings, rows)


def _cells(panel: Json) -> Iterator[tuple[str, tuple[Cell, Cell]]]:
    is_ascii = output.console().options.ascii_only
    for at, row in enumerate(panel["rows"]):
        values, nonfinite, last = (panel[name][at] for name in ("values", "nonfinite", "last"))
        text = "NaN" if last is None and nonfinite else output.number(last)
        name = output.series_name(row["layer"], row["kind"], row["tensor"])
        yield name, (sparkline(values, nonfinite, is_ascii), text)
