"""The shapes of the analytical routes' requests and answers."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from layerwatch_proto import limits
from layerwatch_proto.messages import Phase, RecordKind
from layerwatch_server._alerting.rule import FieldName
from layerwatch_server._api.models import Request

MOST_RUNS = 200


class SeriesName(BaseModel):
    phase: Phase
    layer: str
    kind: RecordKind
    tensor: str


class Series(SeriesName):
    run_id: str
    rank: int | None = Field(description="Null when ranks are merged.")
    records: int = Field(description="How many the points were chosen from.")
    steps: list[int]
    values: list[float | None]
    nonfinite: list[int] = Field(description="The positions of points with NaN or infinities.")
    incomplete: list[int] = Field(description="Those of points that lack a rank's shard.")


class _Columns(BaseModel):
    steps: list[int] = Field(description="The first step in each column.")
    last_steps: list[int]


class Matrix(_Columns):
    rows: list[SeriesName] = Field(description="In the order of execution.")
    values: list[list[float | None]] = Field(description="By row, and then by column.")
    nonfinite: list[list[int]] = Field(description="Each row's columns with NaN or infinities.")
    incomplete: list[list[int]] = Field(description="Those that lack a rank's shard.")


class Histograms(SeriesName, _Columns):
    lower: list[float]
    upper: list[float]
    counts: list[list[float]] = Field(description="By column, and then by bucket.")


class Ranked(SeriesName):
    value: float
    step: int | None = Field(description="Where it had that value. Null for a mean.")
    records: int = Field(description="Those in which the field is defined.")
    nonfinite: int = Field(description="Records with NaN or infinities.")
    incomplete: int = Field(description="Records that lack a rank's shard.")


class ConfigDifference(BaseModel):
    key: str = Field(description="Nested keys are joined by dots.")
    a: Any
    b: Any
    only_in: Literal["a", "b"] | None


class Difference(SeriesName):
    step: int
    field: FieldName
    a: float | None
    b: float | None
    records: int = Field(description="How many differ at this step.")


class Diff(BaseModel):
    config: list[ConfigDifference]
    first_difference: Difference | None
    last_agreed_step: int | None
    compared: int = Field(description="Records that both runs have, up to the first difference.")
    layers_only_in_a: list[str] = Field(description="The first 1,000.")
    layers_only_in_b: list[str]


class SqlQuery(Request):
    query: str = Field(min_length=1, max_length=100_000, examples=["SELECT * FROM runs"])
    project: Annotated[str, Field(max_length=limits.NAME_CHARS)] | None = None
    runs: list[Annotated[str, Field(max_length=limits.NAME_CHARS)]] | None = Field(
        default=None, max_length=10_000, description="The views hold only these, by id."
    )
    limit: int = Field(default=10_000, ge=1, le=1_000_000, description="The most rows.")


class SqlColumn(BaseModel):
    name: str
    type: str


class SqlResult(BaseModel):
    columns: list[SqlColumn]
    rows: list[list[Any]]
    truncated: bool = Field(description="Whether there were more rows than `limit`.")
