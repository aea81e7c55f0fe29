"""The `layerwatch` command. Commands import what they need, so that help appears at once."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from layerwatch._cli import managing
from layerwatch._cli import run as run_command
from layerwatch._cli.common import (
    RUN_HELP,
    AlertsArgument,
    JsonOption,
    KindOption,
    LayerOption,
    NoteOption,
    ProjectOption,
    RankOption,
    RunArgument,
    StepOption,
    TokenOption,
    UrlOption,
    UserOption,
    connected,
    in_one_line,
)
from layerwatch_proto import extras

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def _commands() -> None:
    """See inside PyTorch models while they train or serve."""


app.command(context_settings=run_command.SETTINGS, no_args_is_help=True)(run_command.run)


app.add_typer(managing.app)


@app.command()
def show(
    run: RunArgument,
    layer: LayerOption = None,
    kind: Annotated[
        list[str] | None, Option(help="By default, output and grad_output. Repeat it for several.")
    ] = None,
    field: Annotated[str | None, Option(help="Such as rms, l2, max or zero_share.")] = None,
    rank: RankOption = None,
    project: ProjectOption = None,
    json: JsonOption = False,
    url: UrlOption = None,
    token: TokenOption = None,
) -> None:
    """Show a run's metrics and layers as sparklines, and its alerts."""
    from layerwatch._cli.runs import find_run
    from layerwatch._cli.show import show

    with connected(url, token) as client:
        show(client, find_run(client, run, project)["id"], kind or (), field, json, layer, rank)


@app.command()
def alerts(
    run: Annotated[str | None, Argument(help=f"{RUN_HELP} By default, all runs.")] = None,
    follow: Annotated[
        bool, Option("--follow", "-f", help="Go on printing changes, until the run ends.")
    ] = False,
    fail_on: Annotated[
        Literal["info", "warning", "critical"] | None,
        Option(help="Exit with 1 if an alert is this grave, or graver."),
    ] = None,
    state: Literal["firing", "resolved"] | None = None,
    project: ProjectOption = None,
    json: JsonOption = False,
    url: UrlOption = None,
    token: TokenOption = None,
) -> None:
    """List alerts, the oldest first."""
    from layerwatch._cli import alerts
    from layerwatch._cli.runs import find_run, require_project

    with connected(url, token) as client:
        require_project(client, project)
        run_id = None if run is None else find_run(client, run, project)["id"]
        listing = alerts.follow if follow else alerts.list_alerts
        for alert in listing(client, run_id, project, state, json):
            if fail_on and alerts.is_as_grave(alert, fail_on):
                raise typer.Exit(1)


@app.command()
def acknowledge(
    alerts: AlertsArgument,
    note: NoteOption = "",
    user: UserOption = None,
    json: JsonOption = False,
    url: UrlOption = None,
    token: TokenOption = None,
) -> None:
    """Say that you are on these alerts."""
    from layerwatch._cli.alerts import remark_on

    with connected(url, token) as client:
        remark_on(client.acknowledge, alerts, note, user, json)


@app.command()
def accept(
    run: RunArgument,
    project: ProjectOption = None,
    url: UrlOption = None,
    token: TokenOption = None,
) -> None:
    """Take a live run's present inputs as the new normal."""
    from layerwatch._cli.runs import find_run

    with connected(url, token) as client:
        client.accept_shift(find_run(client, run, project)["id"])
    print("Accepted. The baseline is learnt afresh.")


@app.command()
def pin(
    run: RunArgument,
    project: ProjectOption = None,
    url: UrlOption = None,
    token: TokenOption = None,
) -> None:
    """Keep a live run's baseline as it is now."""
    from layerwatch._cli.runs import find_run

    with connected(url, token) as client:
        client.pin_baseline(find_run(client, run, project)["id"])
    print("Pinned.")


@app.command()
def close(
    alerts: AlertsArgument,
    note: NoteOption = "",
    user: UserOption = None,
    json: JsonOption = False,
    url: UrlOption = None,
    token: TokenOption = None,
) -> None:
    """Resolve these alerts by hand."""
    from layerwatch._cli.alerts import remark_on

    with connected(url, token) as client:
        remark_on(client.close_alert, alerts, note, user, json)


@app.command()
def diff(
    a: RunArgument,
    b: RunArgument,
    tolerance: Annotated[float, Option(min=0, max=1, help="Relative.")] = 1e-4,
    layer: LayerOption = None,
    kind: KindOption = None,
    project: ProjectOption = None,
    json: JsonOption = False,
    url: UrlOption = None,
    token: TokenOption = None,
) -> None:
    """Show how two runs' configs differ, and where their numbers first part."""
    from layerwatch._cli.diff import diff
    from layerwatch._cli.runs import find_run

    with connected(url, token) as client:
        first, second = (find_run(client, each, project) for each in (a, b))
        diff(client, first, second, json, tolerance=tolerance, layer=layer, kind=kind)


@app.command()
def export(
    run: RunArgument,
    path: Annotated[Path, Argument(help="A file, or - for standard output.")] = Path("-"),
    format: Annotated[
        Literal["parquet", "arrow", "csv", "jsonl"] | None,
        Option(help="By default the file's suffix, or csv in a pipe."),
    ] = None,
    layer: LayerOption = None,
    kind: KindOption = None,
    tensor: str | None = None,
    phase: Literal["train", "eval"] | None = None,
    rank: RankOption = None,
    min_step: StepOption = None,
    max_step: StepOption = None,
    histograms: Annotated[bool, Option("--histograms", help="Include them.")] = False,
    project: ProjectOption = None,
    json: JsonOption = False,
    url: UrlOption = None,
    token: TokenOption = None,
) -> None:
    """Save a run's records."""
    from layerwatch._cli.bulk import export
    from layerwatch._cli.runs import find_run, require_records

    with connected(url, token) as client:
        filters = {"layer": layer, "kind": kind, "tensor": tensor, "phase": phase, "rank": rank}
        filters |= {"min_step": min_step, "max_step": max_step, "histograms": histograms}
        require_records(client, found := find_run(client, run, project), layer, rank)
        export(client, found["id"], path, format, json, **filters)


@app.command()
def sql(
    query: Annotated[str, Argument(help="One SELECT, or - to read it from standard input.")],
    run: Annotated[list[str] | None, Option(help="The views hold only these runs.")] = None,
    limit: Annotated[int, Option(min=1, help="The most rows.")] = 1000,
    project: ProjectOption = None,
    json: JsonOption = False,
    url: UrlOption = None,
    token: TokenOption = None,
) -> None:
    """Query the views runs, records, metrics, layers and alerts."""
    from layerwatch._cli.bulk import sql
    from layerwatch._cli.runs import find_run

    with connected(url, token) as client:
        ids = [find_run(client, each, project)["id"] for each in run or ()]
        sql(client, query, ids, project, limit, json)


@app.command("open")
def open_dashboard(
    run: Annotated[str | None, Argument(help=f"{RUN_HELP} By default, the list of runs.")] = None,
    project: ProjectOption = None,
    url: UrlOption = None,
    token: TokenOption = None,
) -> None:
    """Print a link to the dashboard, and open it. On your private server, it signs you in."""
    from layerwatch._cli import dashboard, output
    from layerwatch._cli.runs import find_run

    with connected(url, token) as client:
        client.me()
        run_id = None if run is None else find_run(client, run, project)["id"]
        output.say(dashboard.link(client, run_id))
        dashboard.open_in_browser(client, run_id)


@app.command("token")
def print_token(url: UrlOption = None, token: TokenOption = None) -> None:
    """Print the bearer token for curl. For your private server, it holds until that stops."""
    with connected(url, token) as client:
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
    json: JsonOption = False,
    url: UrlOption = None,
    token: TokenOption = None,
) -> None:
    """Check the server, the token, the kernel, the spool and a run. A problem exits with 1."""
    from layerwatch._base import places
    from layerwatch._cli.doctor import doctor

    with in_one_line():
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
    token: TokenOption = None,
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


def main() -> None:
    try:
        app(prog_name="layerwatch")
    except extras.MissingExtraError as error:
        print(f"layerwatch: {error}", file=sys.stderr)
        sys.exit(2)
