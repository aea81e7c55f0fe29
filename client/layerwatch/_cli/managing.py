"""The commands that list, change, delete and save runs."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from layerwatch._cli.common import (
    RUN_HELP,
    JsonOption,
    ProjectOption,
    RunArgument,
    TokenOption,
    UrlOption,
    connected,
)

app = typer.Typer()

_Runs = Annotated[list[str], Argument(help=f"{RUN_HELP} Give several to change them all.")]
_Several = list[str] | None


@app.command()
def runs(
    project: ProjectOption = None,
    name: Annotated[str | None, Option(help="A name or a glob.")] = None,
    owner: str | None = None,
    tag: Annotated[_Several, Option(help="Repeat it to require all.")] = None,
    state: Annotated[_Several, Option(help="Such as running or failed.")] = None,
    health: Annotated[_Several, Option(help="healthy, partial, warning or critical.")] = None,
    config: Annotated[_Several, Option(help="A condition, such as 'lr<0.01'.")] = None,
    where: Annotated[_Several, Option(help="Also on a metric: 'best.val_loss<0.2'.")] = None,
    sort: Annotated[str | None, Option(help="Such as -health, config.lr or best.loss.")] = None,
    column: Annotated[_Several, Option(help="To show, such as config.lr or last.loss.")] = None,
    limit: Annotated[int, Option(min=1)] = 100,
    json: JsonOption = False,
    url: UrlOption = None,
    token: TokenOption = None,
) -> None:
    """List runs, the newest first."""
    from layerwatch._cli.runs import list_runs

    with connected(url, token) as client:
        filters = {"tag": tag, "state": state, "health": health, "config": config, "where": where}
        names = {"project": project, "name": name, "owner": owner}
        list_runs(client, limit, json, column or [], sort, **names, **filters)


@app.command()
def rename(
    run: RunArgument,
    name: str,
    project: ProjectOption = None,
    url: UrlOption = None,
    token: TokenOption = None,
) -> None:
    """Give a run another name."""
    from layerwatch._cli.runs import find_run

    with connected(url, token) as client:
        client.rename(find_run(client, run, project)["id"], name)


@app.command()
def tag(
    runs: _Runs,
    add: Annotated[_Several, Option(help="A tag. Repeat it for several.")] = None,
    remove: Annotated[_Several, Option(help="Likewise.")] = None,
    project: ProjectOption = None,
    url: UrlOption = None,
    token: TokenOption = None,
) -> None:
    """Add tags to runs, or remove them."""
    from layerwatch._cli.runs import find_runs

    with connected(url, token) as client:
        if not (add or remove):
            raise ValueError("give --add or --remove")
        for each in find_runs(client, runs, project):
            client.tag(each["id"], add or (), remove=remove or ())


@app.command()
def note(
    runs: _Runs,
    note: Annotated[str, Option("--note", "-m", help="It replaces any earlier one.")],
    project: ProjectOption = None,
    url: UrlOption = None,
    token: TokenOption = None,
) -> None:
    """Write a note on runs."""
    from layerwatch._cli.runs import find_runs

    with connected(url, token) as client:
        for each in find_runs(client, runs, project):
            client.note(each["id"], note)


@app.command()
def delete(
    runs: _Runs,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask.")] = False,
    project: ProjectOption = None,
    url: UrlOption = None,
    token: TokenOption = None,
) -> None:
    """Delete runs for good, with their records and alerts."""
    from layerwatch._cli import output
    from layerwatch._cli.runs import find_runs

    with connected(url, token) as client:
        found = find_runs(client, runs, project)
        named = output.visible(", ".join(f"{each['name']} ({each['id']})" for each in found))
        if not (yes or sys.stdin.isatty()):
            raise ValueError(f"this would delete {named} for good: add --yes")
        if yes or typer.confirm(f"Delete {named} for good?"):
            for each in found:
                client.delete(each["id"])
                output.say(f"Deleted {each['name']} ({each['id']}).")


@app.command()
def report(
    run: RunArgument,
    path: Annotated[Path | None, Argument(help="By default, named after the run's id.")] = None,
    alert: Annotated[int | None, Option(min=0, help="Only the steps around this alert.")] = None,
    project: ProjectOption = None,
    url: UrlOption = None,
    token: TokenOption = None,
) -> None:
    """Save a run or an incident as one HTML file, for someone who has no access."""
    from layerwatch._cli import output
    from layerwatch._cli.runs import find_run

    with connected(url, token) as client, output.waiting("Drawing"):
        run_id = find_run(client, run, project)["id"]
        path = path or Path(f"layerwatch-{run_id}{'' if alert is None else f'-{alert}'}.html")
        client.report(run_id, path, alert)
    output.say(f"Saved {path}.")
