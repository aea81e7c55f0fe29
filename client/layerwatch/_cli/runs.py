"""`layerwatch runs`, and finding the run that a user means."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import Any

from rich.text import Text

from layerwatch._base.text import nearest
from layerwatch._cli import output
from layerwatch._cli.output import CommandError
from layerwatch._query.client import Client
from layerwatch._query.http import Json
from layerwatch_proto.configs import flattened
from layerwatch_proto.messages import SEVERITIES

SEVERITY_STYLES = {"info": "cyan", "warning": "yellow", "critical": "bold red"}
_STATE_STYLES = {"running": "cyan", "failed": "bold red", "lost": "yellow", "preempted": "yellow"}
_COLUMN = re.compile(r"(config|last|best|min|max)\..")
_SHORT_ID, _MOST_NAMED, _MOST_SEARCHED = 8, 5, 200


def find_run(client: Client, given: str, project: str | None) -> Json:
    """A whole id wins, then a name, and then the start of an id."""
    if not given:
        raise CommandError("name a run: `layerwatch runs` lists them")
    begun = list(islice(client._runs(project=project, id_prefix=given), _MOST_SEARCHED))
    found = [run for run in begun if run["id"] == given]
    found = found or [r for r in client._runs(project=project, name=given) if r["name"] == given]
    found = found or begun
    if len(found) > 1:
        ids = ", ".join(
            f"{run['id']} ({output.ago(run['created'])})" for run in found[:_MOST_NAMED]
        )
        raise CommandError(f"several runs go by {given!r}, so give an id: {ids}")
    if not found:
        recent = islice(client._runs(project=project, limit=_MOST_SEARCHED), _MOST_SEARCHED)
        hint = nearest(given, list(dict.fromkeys(run["name"] for run in recent)))
        raise CommandError(f"{client.url} has no run {given!r}: `layerwatch runs` lists them{hint}")
    return found[0]


def find_runs(client: Client, given: Sequence[str], project: str | None) -> list[Json]:
    """All are found before any is changed."""
    found = (find_run(client, each, project) for each in given)
    return list({run["id"]: run for run in found}.values())


def require_project(client: Client, project: str | None) -> None:
    """Otherwise a misspelt project would seem to be in good health."""
    names = [] if project is None else [each["name"] for each in client.projects()]
    if project is not None and project not in names:
        raise CommandError(f"there is no project {project!r} with runs{nearest(project, names)}")


def require_records(client: Client, run: Json, layer: str | None, rank: int | None) -> None:
    if rank is not None and rank >= run["world_size"]:
        ranks = [stream["rank"] for stream in client.run(run["id"])["streams"]]
        if rank > (last := max(run["world_size"] - 1, *ranks)):
            raise CommandError(f"the run's last rank is {last}")
    if layer is not None and not client.names(run["id"], layer=layer):
        layers = list(dict.fromkeys(name["layer"] for name in client.names(run["id"])))
        raise CommandError(f"no recorded layer matches {layer!r}{nearest(layer, layers)}")


def list_runs(
    client: Client, limit: int, is_json: bool, columns: list[str], sort: str | None, **filters: Any
) -> None:
    if wrong := [each for each in columns if not _COLUMN.match(each)]:
        raise CommandError(
            f"`--column`: {wrong[0]!r} is not like config.lr, last.loss or best.loss"
        )
    if _COLUMN.match(key := (sort or "").removeprefix("-")) and key not in columns:
        columns = [*columns, key]
    found = client._runs(limit=min(limit + 1, 1000), sort=sort, details=True, **filters)
    runs = list(islice(found, limit + 1))
    if is_json:
        output.print_json(runs[:limit])
    elif runs:
        width = _id_width([run["id"] for run in runs])
        headings = ("id", "project", "name", "state", "alerts", "owner", output.numbers("step"))
        rows = ([*_row(run, width), *(_cell(run, x) for x in columns)] for run in runs[:limit])
        output.print_table(
            (*headings, "started", *map(output.visible, columns)), rows, may_wrap=False
        )
        for column in columns:
            if all(_cell(run, column) == "-" for run in runs):
                output.say(_lacking(column, runs), is_error=True)
    else:
        output.say(
            f"{client.url} has no runs that match. `layerwatch.watch` starts one.", is_error=True
        )
    if len(runs) > limit:
        output.say(f"These are the first {limit}: `--limit` shows more.", is_error=True)


def state_of(run: Json) -> Text:
    return output.styled(run["state"], _STATE_STYLES.get(run["state"], ""))


def _row(run: Json, id_width: int) -> list[output.Cell]:
    names = (run["id"][:id_width], run["project"], run["name"])
    step = "-" if run["last_step"] is None else str(run["last_step"])
    facts = (run["owner"] or "-", step, output.ago(run["created"]))
    return [*names, state_of(run), _alerts_of(run) or "-", *facts]


def _cell(run: Json, column: str) -> str:
    prefix, _, key = column.partition(".")
    if prefix == "config":
        config = dict(flattened(run["config"]))
        return json.dumps(config[key], ensure_ascii=False) if key in config else "-"
    if (metric := run["metrics"].get(key)) is None:
        return "-"
    return "not finite" if metric[prefix] is None else output.number(metric[prefix], 4)


def _lacking(column: str, runs: list[Json]) -> str:
    prefix, _, key = column.partition(".")
    known = [dict(flattened(x["config"])) if prefix == "config" else x["metrics"] for x in runs]
    names = sorted({name for each in known for name in each})
    return f"None of these runs has {key!r}{nearest(key, names)}"


def _alerts_of(run: Json) -> Text:
    """Those that fire or did to the end, the gravest that are over, and what is not watched."""
    lasting: Counter[str] = Counter(run["firing"]) + Counter(run["firing_at_end"])
    pieces = [
        Text(f"{lasting[severity]} {severity}", SEVERITY_STYLES[severity])
        for severity in reversed(SEVERITIES)
        if lasting[severity]
    ]
    status = run["health"]["status"]
    if (over := run["raised"].get(status, 0) - lasting[status]) > 0:
        pieces.append(Text(f"{over} {status} over", "dim"))
    if status == "partial":
        pieces.append(Text("partly watched", "dim"))
    return Text(", ").join(pieces)


def _id_width(ids: list[str]) -> int:
    """Enough to tell these apart."""
    width = _SHORT_ID
    while len({each[:width] for each in ids}) < len(set(ids)):
        width += 1
    return width
