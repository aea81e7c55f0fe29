"""What the server's commands share."""

from pathlib import Path
from typing import Annotated

import typer

Data = Annotated[Path, typer.Option(envvar="LAYERWATCH_DATA", help="The data folder.")]
DEFAULT_DATA = Path("layerwatch-data")
Store = Annotated[
    str,
    typer.Option(
        envvar="LAYERWATCH_STORE",
        help="Where records are kept: duckdb, "
        "clickhouse://USER:PASSWORD@HOST/DATABASE or chdb://PATH.",
    ),
]
