"""The `layerwatch` command. Commands import what they need, so that help appears at once."""

import sys

import typer

from layerwatch_proto import extras

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def _commands() -> None:
    """See inside PyTorch models while they train or serve."""


@app.command()
def demo() -> None:
    """Train a healthy and two faulty networks against a temporary server, and show what it saw."""
    extras.require("demo", "the demo")
    from layerwatch._demo.show import run_demo

    run_demo()


def main() -> None:
    try:
        app(prog_name="layerwatch")
    except extras.MissingExtraError as error:
        sys.exit(f"layerwatch: {error}")
