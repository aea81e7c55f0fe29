"""The command `layerwatch run`, whose options are those of `watch`."""

import os
from typing import Annotated, Any, Literal, get_args

import typer
from typer import Argument, Option

from layerwatch._base import arguments, places
from layerwatch._base.text import require_among
from layerwatch_proto.messages import RECORD_KINDS, TrackerName

_Text = Annotated[str | None, Option(show_default=False)]
_Count = Annotated[int | None, Option(min=0, show_default=False)]
_Interval = Annotated[int | None, Option(min=1, show_default=False)]
_Patterns = Annotated[list[str] | None, Option(help="A name or a glob. Repeat it for several.")]
# Everything after the program is its own.
SETTINGS = {"allow_interspersed_args": False}


def run(
    program: Annotated[
        str, Argument(help="A script, a module after -m, or a command such as torchrun.")
    ],
    args: Annotated[list[str] | None, Argument(help="The program's own arguments.")] = None,
    module: Annotated[bool, Option("-m", help="Run a module, as python -m does.")] = False,
    name: Annotated[str | None, Option(help="By default, the program's.")] = None,
    project: _Text = None,
    id: _Text = None,
    tags: Annotated[list[str] | None, Option("--tag", "--tags", help="Repeat it.")] = None,
    config: Annotated[list[str] | None, Option(help="KEY=VALUE, to add. Repeat it.")] = None,
    server: Annotated[
        str | None, Option(help="tcp://HOST:PORT, local or offline. By default, yours is found.")
    ] = None,
    token: Annotated[str | None, Option(help="LAYERWATCH_TOKEN keeps it out of `ps`.")] = None,
    tracker: Annotated[list[str] | None, Option(help="wandb or mlflow: send alerts there.")] = None,
    mode: Literal["train", "serve"] | None = None,
    start_step: _Count = None,
    every: Annotated[int | None, Option(min=1, help="Sample one step in this many.")] = None,
    inputs_every: _Interval = None,
    histograms_every: _Count = None,
    kinds_every: Annotated[list[str] | None, Option(help="KIND=STEPS. Repeat it.")] = None,
    dense_steps: _Count = None,
    layers: _Patterns = None,
    exclude: _Patterns = None,
    units: _Patterns = None,
    boundaries: _Patterns = None,
    no_boundaries: Annotated[bool, Option("--no-boundaries", help="No flight recorder.")] = False,
    kinds: Annotated[list[str] | None, Option(help="Such as output. Repeat it.")] = None,
    label_column: _Text = None,
    every_replica: Annotated[bool, Option("--every-replica")] = False,
    skip_bad_steps: Annotated[bool, Option("--skip-bad-steps")] = False,
    stop_on: Annotated[
        Literal["info", "warning", "critical"] | None, Option(help="Stops a trainer.")
    ] = None,
    replay_folder: _Text = None,
    replay_bytes: _Interval = None,
    tensorboard: _Text = None,
    baseline: _Text = None,
    window: Annotated[float | None, Option(min=0.001)] = None,
    feature_names: Annotated[str | None, Option(help="Separated by commas.")] = None,
    feature_layer: _Text = None,
    queue_bytes: _Interval = None,
    spool_bytes: _Count = None,
) -> None:
    """Run a program as python would, and watch what it trains. The options are those of `watch`."""
    given = {
        key: value for key, value in locals().items() if value is not None and value is not False
    }
    from layerwatch._launcher.launch import become

    for key in ("program", "args", "module"):
        given.pop(key, None)
    try:
        become(program, args or [], module, _checked(given))
    except (TypeError, ValueError, OSError) as error:
        typer.echo(f"layerwatch: {error}", err=True)
        raise typer.Exit(2) from None


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    """What can be refused before the program has made its model."""
    from layerwatch._launcher.command_line import value_of

    options = {key: value for key, value in options.items() if value != []}
    places.server(options.get("server"))
    places.url(None)
    arguments.job_id()
    arguments.tags(options.get("tags", ()))
    for key in options.keys() & {"name", "project"}:
        arguments.name(key, options[key])
    for key in options.keys() & {"id", "baseline"}:
        arguments.run_id(key, options[key])
    for key, known in (("kinds", RECORD_KINDS), ("tracker", get_args(TrackerName))):
        for each in options.get(key, ()):
            require_among(key, each, known)
    for key in options.keys() & {"config", "kinds_every"}:
        if wrong := [each for each in options[key] if "=" not in each[1:]]:
            raise ValueError(f"--{key.replace('_', '-')} takes KEY=VALUE, not {wrong[0]!r}")
        options[key] = {k: value_of(v) for k, _, v in (x.partition("=") for x in options[key])}
    arguments.intervals(options.get("kinds_every"))
    # The program may move to another folder.
    for key in options.keys() & {"replay_folder", "tensorboard"}:
        options[key] = os.fspath(arguments.folder(key, options[key]) or "")
    if "feature_names" in options:
        options["feature_names"] = [each.strip() for each in options["feature_names"].split(",")]
    if options.pop("no_boundaries", False):
        options["boundaries"] = False
    return options
