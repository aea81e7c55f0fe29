"""The `layerwatch` command. Commands import what they need, so that help appears at once."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from layerwatch._cli import run as run_command
from layerwatch_proto import extras

if TYPE_CHECKING:
    from layerwatch._query.client import Client

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

# 1 is kept for what a command found.
_ERROR, _PIPE_CLOSED = 2, 141
_RUN = "A run's name, its id, or the start of that."
_Run = Annotated[str, Argument(help=_RUN)]
_Url = Annotated[str | None, Option(envvar="LAYERWATCH_URL", help="The server's HTTP address.")]
_Token = Annotated[str | None, Option(envvar="LAYERWATCH_TOKEN", help="If the server needs one.")]
_Project = Annotated[str | None, Option(help="Only this project.")]
_Layer = Annotated[str | None, Option(help="Only this layer, or those that match this glob.")]
_Kind = Annotated[str | None, Option(help="Only this kind, such as output or param_grad.")]
_Step = Annotated[int | None, Option(min=0)]
_Rank = Annotated[int | None, Option(min=0, help="By default, ranks are merged.")]
_Json = Annotated[bool, Option("--json", help="Print JSON.")]
_Alerts = Annotated[list[str], Argument(help="Their numbers, as `layerwatch alerts` lists them.")]
_Note = Annotated[str, Option("--note", "-m", help="What others should know.")]
_User = Annotated[
    str | None, Option(help="Your name, on a server without tokens. By default, your login name.")
]


@app.callback()
def _commands() -> None:
    """See inside PyTorch models while they train or serve."""


app.command(context_settings=run_command.SETTINGS, no_args_is_help=True)(run_command.run)


@app.command()
def runs(
    project: _Project = None,
    name: Annotated[str | None, Option(help="A name or a glob.")] = None,
    owner: str | None = None,
    tag: Annotated[list[str] | None, Option(help="Repeat it to require all.")] = None,
    state: Annotated[list[str] | None, Option(help="Such as running or failed.")] = None,
    config: Annotated[list[str] | None, Option(help="A condition, such as 'lr<0.01'.")] = None,
    sort: Annotated[str | None, Option(help="Such as name, -last_step or config.lr.")] = None,
    limit: Annotated[int, Option(min=1)] = 100,
    json: _Json = False,
    url: _Url = None,
    token: _Token = None,
) -> None:
    """List runs, the newest first."""
    from layerwatch._cli.runs import list_runs

    with _connected(url, token) as client:
        filters = {"tag": tag, "state": state, "config": config, "sort": sort}
        list_runs(client, limit, json, project=project, name=name, owner=owner, **filters)


@app.command()
def show(
    run: _Run,
    layer: _Layer = None,
    kind: Annotated[
        list[str] | None, Option(help="By default, output and grad_output. Repeat it for several.")
    ] = None,
    field: Annotated[str | None, Option(help="Such as rms, l2, max or zero_share.")] = None,
    rank: _Rank = None,
    project: _Project = None,
    json: _Json = False,
    url: _Url = None,
    token: _Token = None,
) -> None:
    """Show a run's metrics and layers as sparklines, and its alerts."""
    from layerwatch._cli.runs import find_run
    from layerwatch._cli.show import show

    with _connected(url, token) as client:
        show(client, find_run(client, run, project)["id"], kind or (), field, json, layer, rank)


@app.command()
def alerts(
    run: Annotated[str | None, Argument(help=f"{_RUN} By default, all runs.")] = None,
    follow: Annotated[
        bool, Option("--follow", "-f", help="Go on printing changes, until the run ends.")
    ] = False,
    fail_on: Annotated[
        Literal["info", "warning", "critical"] | None,
        Option(help="Exit with 1 if an alert is this grave, or graver."),
    ] = None,
    state: Literal["firing", "resolved"] | None = None,
    project: _Project = None,
    json: _Json = False,
    url: _Url = None,
    token: _Token = None,
) -> None:
    """List alerts, the oldest first."""
    from layerwatch._cli import alerts
    from layerwatch._cli.runs import find_run, require_project

    with _connected(url, token) as client:
        require_project(client, project)
        run_id = None if run is None else find_run(client, run, project)["id"]
        listing = alerts.follow if follow else alerts.list_alerts
        for alert in listing(client, run_id, project, state, json):
            if fail_on and alerts.is_as_grave(alert, fail_on):
                raise typer.Exit(1)


@app.command()
def acknowledge(
    alerts: _Alerts,
    note: _Note = "",
    user: _User = None,
    json: _Json = False,
    url: _Url = None,
    token: _Token = None,
) -> None:
    """Say that you are on these alerts."""
    from layerwatch._cli.alerts import remark_on

    with _connected(url, token) as client:
        remark_on(client.acknowledge, alerts, note, user, json)


@app.command()
def accept(run: _Run, project: _Project = None, url: _Url = None, token: _Token = None) -> None:
    """Take a live run's present inputs as the new normal."""
    from layerwatch._cli.runs import find_run

    with _connected(url, token) as client:
        client.accept_shift(find_run(client, run, project)["id"])


@app.command()
def pin(run: _Run, project: _Project = None, url: _Url = None, token: _Token = None) -> None:
    """Keep a live run's baseline as it is now."""
    from layerwatch._cli.runs import find_run

    with _connected(url, token) as client:
        client.pin_baseline(find_run(client, run, project)["id"])


@app.command()
def close(
    alerts: _Alerts,
    note: _Note = "",
    user: _User = None,
    json: _Json = False,
    url: _Url = None,
    token: _Token = None,
) -> None:
    """Resolve these alerts by hand."""
    from layerwatch._cli.alerts import remark_on

    with _connected(url, token) as client:
        remark_on(client.close_alert, alerts, note, user, json)


@app.command()
def diff(
    a: _Run,
    b: _Run,
    tolerance: Annotated[float, Option(min=0, max=1, help="Relative.")] = 1e-4,
    layer: _Layer = None,
    kind: _Kind = None,
    project: _Project = None,
    json: _Json = False,
    url: _Url = None,
    token: _Token = None,
) -> None:
    """Show how two runs' configs differ, and where their numbers first part."""
    from layerwatch._cli.diff import diff
    from layerwatch._cli.runs import find_run

    with _connected(url, token) as client:
        first, second = (find_run(client, each, project) for each in (a, b))
        diff(client, first, second, json, tolerance=tolerance, layer=layer, kind=kind)


@app.command()
def export(
    run: _Run,
    path: Annotated[Path, Argument(help="A file, or - for standard output.")] = Path("-"),
    format: Annotated[
        Literal["parquet", "arrow", "csv", "jsonl"] | None,
        Option(help="By default the file's suffix, or csv in a pipe."),
    ] = None,
    layer: _Layer = None,
    kind: _Kind = None,
    tensor: str | None = None,
    phase: Literal["train", "eval"] | None = None,
    rank: _Rank = None,
    min_step: _Step = None,
    max_step: _Step = None,
    histograms: Annotated[bool, Option("--histograms", help="Include them.")] = False,
    project: _Project = None,
    json: _Json = False,
    url: _Url = None,
    token: _Token = None,
) -> None:
    """Save a run's records."""
    from layerwatch._cli.bulk import export
    from layerwatch._cli.runs import find_run, require_records

    with _connected(url, token) as client:
        filters = {"layer": layer, "kind": kind, "tensor": tensor, "phase": phase, "rank": rank}
        filters |= {"min_step": min_step, "max_step": max_step, "histograms": histograms}
        require_records(client, found := find_run(client, run, project), layer, rank)
        export(client, found["id"], path, format, json, **filters)


@app.command()
def sql(
    query: Annotated[str, Argument(help="One SELECT, or - to read it from standard input.")],
    run: Annotated[list[str] | None, Option(help="The views hold only these runs.")] = None,
    limit: Annotated[int, Option(min=1, help="The most rows.")] = 1000,
    project: _Project = None,
    json: _Json = False,
    url: _Url = None,
    token: _Token = None,
) -> None:
    """Query the views runs, records, metrics, layers and alerts."""
    from layerwatch._cli.bulk import sql
    from layerwatch._cli.runs import find_run

    with _connected(url, token) as client:
        ids = [find_run(client, each, project)["id"] for each in run or ()]
        sql(client, query, ids, project, limit, json)


@app.command("open")
def open_dashboard(
    run: Annotated[str | None, Argument(help=f"{_RUN} By default, the list of runs.")] = None,
    project: _Project = None,
    url: _Url = None,
    token: _Token = None,
) -> None:
    """Print a link to the dashboard, and open it. On your private server, it signs you in."""
    from layerwatch._cli import dashboard, output
    from layerwatch._cli.runs import find_run

    with _connected(url, token) as client:
        client.me()
        run_id = None if run is None else find_run(client, run, project)["id"]
        output.say(dashboard.link(client, run_id))
        dashboard.open_in_browser(client, run_id)


@app.command("token")
def print_token(url: _Url = None, token: _Token = None) -> None:
    """Print the bearer token for curl. For your private server, it holds until that stops."""
    with _connected(url, token) as client:
        client.me()
        print(client._http.auth.bearer or "")


@app.command()
def doctor(
    run: Annotated[
        str | None, Argument(help="Whose coverage to give. By default, the newest run's.")
    ] = None,
    server: Annotated[
        str | None, Option(envvar="LAYERWATCH_SERVER", help="The ingest address that jobs use.")
    ] = None,
    json: _Json = False,
    url: _Url = None,
    token: _Token = None,
) -> None:
    """Check the server, the token, the kernel, the spool and a run. A problem exits with 1."""
    from layerwatch._base import places
    from layerwatch._cli.doctor import doctor

    with _in_one_line():
        is_well = doctor(url, places.token(token), server and server.strip(), run, json)
    raise typer.Exit(0 if is_well else 1)


@app.command()
def sync(
    server: Annotated[
        str | None,
        Option(
            envvar="LAYERWATCH_SERVER",
            help="An ingest address, or `local`. By default, the one that each job was given.",
        ),
    ] = None,
    token: _Token = None,
    spool: Annotated[
        Path | None,
        Option(exists=True, file_okay=False, help="A copy of a spool folder to read instead."),
    ] = None,
) -> None:
    """Upload what offline or interrupted jobs left in the spool. It is safe to repeat."""
    from layerwatch._cli.sync import sync_all

    raise typer.Exit(0 if sync_all(server, token, spool) else 1)


@app.command()
def demo(
    stay: Annotated[
        bool | None, Option(help="Keep the dashboard up until Ctrl-C. By default, on a terminal.")
    ] = None,
    compiled: Annotated[
        bool, Option("--compile", help="Train under torch.compile, which needs a C++ compiler.")
    ] = False,
) -> None:
    """Train and serve healthy and faulty networks, and open them in a temporary dashboard."""
    extras.require("demo", "the demo")
    from layerwatch._cli.demo.show import run_demo

    run_demo(sys.stdout.isatty() if stay is None else stay, compiled)


@contextmanager
def _in_one_line() -> Iterator[None]:
    from layerwatch._cli import output
    from layerwatch._query.http import QueryError

    try:
        yield
    except (QueryError, output.CommandError, ValueError) as error:
        output.say(f"layerwatch: {' '.join(str(error).splitlines())}", is_error=True)
        raise typer.Exit(_ERROR) from None
    except OSError as error:
        # Python would try again to write the rest as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            raise typer.Exit(_PIPE_CLOSED) from None
        output.say(f"layerwatch: {error}", is_error=True)
        raise typer.Exit(_ERROR) from None


@contextmanager
def _connected(url: str | None, token: str | None) -> Iterator["Client"]:
    from layerwatch._query.client import Client

    with _in_one_line(), Client(url, token) as client:
        yield client


def main() -> None:
    try:
        app(prog_name="layerwatch")
    except extras.MissingExtraError as error:
        print(f"layerwatch: {error}", file=sys.stderr)
        sys.exit(2)
