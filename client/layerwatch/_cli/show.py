"""`layerwatch show`: a run's metrics and layers as sparklines, and its alerts."""

from collections.abc import Iterator, Sequence

from rich.table import Column

from layerwatch._cli import dashboard, output
from layerwatch._cli.alerts import print_alert
from layerwatch._cli.output import Cell
from layerwatch._cli.runs import require_records, state_of
from layerwatch._cli.sparklines import sparkline
from layerwatch._query.client import Client
from layerwatch._query.http import Json

_USUAL_FIELDS = {"update": "ratio", "statistic": "mean", "signal": "mean"}
_USUAL_FIELDS |= dict.fromkeys(("grad_output", "grad_input", "param_grad"), "l2")
_USUAL_KINDS = ("output", "grad_output")
_NAME_WIDTH, _NUMBER_WIDTH, _PANEL_WIDTH, _FEWEST_COLUMNS, _MOST_COLUMNS = 22, 13, 27, 8, 50


def show(
    client: Client,
    run_id: str,
    kinds: Sequence[str],
    field: str | None,
    is_json: bool,
    layer: str | None = None,
    rank: int | None = None,
) -> None:
    room = output.console().width - _NAME_WIDTH
    with output.progress() as bar:
        task = bar.add_task("Reading", total=None)
        run, names = client.run(run_id), client.names(run_id)
        require_records(client, run, layer, rank)
        present = list(
            dict.fromkeys(n["kind"] for n in names if n["kind"] not in ("metric", "signal"))
        )
        kinds = kinds or [kind for kind in _USUAL_KINDS if kind in present] or present[:2]
        abreast = max(min(len(kinds), room // _PANEL_WIDTH), 1)
        columns = min(max(room // abreast - _NUMBER_WIDTH, _FEWEST_COLUMNS), _MOST_COLUMNS)
        metrics = _panel(client, run_id, "mean", columns, kind="metric", rank=rank)
        panels = []
        for kind in bar.track(kinds, task_id=task):
            shown = field or _USUAL_FIELDS.get(kind, "rms")
            panels.append(_panel(client, run_id, shown, columns, kind=kind, layer=layer, rank=rank))
        own = _panel(client, run_id, "mean", columns, kind="signal", layer="", rank=rank)
        alerts, coverage = client.alerts(run_id), client.coverage(run_id)
        boundaries = [each["name"] for each in client.layers(run_id) if each.get("boundary")]
    if is_json:
        series = {"metrics": metrics, "signals": own, "layers": panels}
        facts = {"alerts": alerts, "boundaries": boundaries, "coverage": coverage}
        output.print_json({"run": run, **series, **facts})
        return
    _print_header(run)
    if boundaries:
        listed = ", ".join(name or "the model" for name in boundaries)
        output.say(output.styled(f"Measured at every step: {listed}.", "dim"))
    _print_panels("metric", [metrics])
    if "signal" not in kinds:
        _print_panels("signal", [own])
    for start in range(0, len(panels), abreast):
        _print_panels("layer", panels[start : start + abreast])
    output.say()
    for _, line in coverage_lines(coverage):
        output.say(output.styled(line, "dim"))
    for alert in alerts:
        print_alert(alert)
    if not alerts:
        output.say("No alerts.")
    output.say(output.styled(dashboard.link(client, run_id), "dim"))


def coverage_lines(coverage: Sequence[Json]) -> Iterator[tuple[bool, str]]:
    """Each with whether it is of detectors that are working."""
    if working := [each["group"] for each in coverage if each["status"] == "working"]:
        yield True, f"Detectors at work: {', '.join(working)}."
    for each in coverage:
        if each["status"] != "working":
            yield False, f"No data for the detectors of {each['group']}. {each['remedy']}"


def _panel(client: Client, run_id: str, field: str, columns: int, **filters: object) -> Json:
    """A matrix, with each row's `last` value, and the `last_nans` and `last_infs` beside that."""
    matrix = client.matrix(run_id, field, columns=columns, **filters)
    ends = [
        max((at for at, value in enumerate(row) if value is not None or at in broken), default=-1)
        for row, broken in zip(matrix["values"], matrix["nonfinite"], strict=True)
    ]
    # A column holds its steps' extreme, and not its latest value.
    filters |= {"min_step": min((matrix["steps"][end] for end in ends if end >= 0), default=0)}

    def lasts(name: str) -> list[Json]:
        ranked = client.top(run_id, name, reduce="last", limit=10_000, **filters)
        by_key = {_key(each): each for each in ranked}
        return [by_key.get(_key(row), {}) for row in matrix["rows"]]

    # Counts are always defined, so theirs is the step of the last record.
    nans, infs = lasts("nans"), lasts("infs")
    last = [
        each.get("value") if each.get("step") == count.get("step") else None
        for each, count in zip(lasts(field), nans, strict=True)
    ]
    counts = {"last_nans": nans, "last_infs": infs}
    counted = {name: [int(each.get("value", 0)) for each in own] for name, own in counts.items()}
    return {"kind": filters["kind"], "field": field, "last": last} | counted | dict(matrix)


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
            output.say(output.styled(f"{count or 'Some'} {noun} {name}: {reason}", "yellow"))
    if count := run["skipped_steps"]:
        output.say(output.styled(f"Steps whose update was skipped: {count}", "yellow"))
    if (cost := run["cost"]) and cost["hook_share"] is not None:
        spent = "Hooks took {hook_share:.1%} of the time, and sending {sender_share:.1%}."
        output.say(output.styled(spent.format(**cost), "dim"))


def _print_panels(heading: str, panels: Sequence[Json]) -> None:
    cells = [dict(_cells(panel)) for panel in panels]
    if not (names := dict.fromkeys(name for each in cells for name in each)):
        return
    headings: list[Cell | Column] = [heading]
    for panel in panels:
        title = "" if heading != "layer" else f"{panel['kind']} {panel['field']}"
        headings += [Column(title, no_wrap=True), output.numbers("last")]
    output.say()
    rows = ([name, *(c for each in cells for c in each.get(name, ("", "")))] for name in names)
    output.print_table(headings, rows)


def _cells(panel: Json) -> Iterator[tuple[str, tuple[Cell, Cell]]]:
    is_ascii = output.console().options.ascii_only
    for at, row in enumerate(panel["rows"]):
        last, nans, infs = (panel[name][at] for name in ("last", "last_nans", "last_infs"))
        # Statistics cover only the finite values, and would make a broken tensor look well.
        is_broken = bool(nans or (infs and panel["nonfinite"][at]))
        text = (
            output.styled("NaN" if nans else "inf", "magenta") if is_broken else output.number(last)
        )
        name = output.series_name(row["layer"], row["kind"], row["tensor"])
        yield name, (sparkline(panel["values"][at], panel["nonfinite"][at], is_ascii), text)
