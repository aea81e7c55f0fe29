"""The shapes of the analytical routes' requests and answers."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from layerwatch_proto import limits
from layerwatch_proto.fields import FieldName
from layerwatch_proto.messages import Phase, ProfileKind, RecordKind
from layerwatch_server._api.models import Request

MOST_RUNS = 200


class SeriesName(BaseModel):
    """What a series measures: one tensor of one layer, in one phase."""

    phase: Phase
    layer: str
    kind: RecordKind
    tensor: str


class Series(SeriesName):
    """One field of one series over the steps, downsampled to real records."""

    run_id: str
    rank: int | None = Field(description="Null when ranks are merged.")
    records: int = Field(description="How many the points were chosen from.")
    steps: list[int]
    last_steps: list[int] | None = Field(
        default=None, description="With `smooth`, the last step of each mean."
    )
    values: list[float | None]
    nonfinite: list[int] = Field(description="The positions of points with NaN or infinities.")
    incomplete: list[int] = Field(description="Those of points that lack a rank's shard.")


class _Columns(BaseModel):
    """The steps that each column of a table covers."""

    steps: list[int] = Field(description="The first step in each column.")
    last_steps: list[int]


class Matrix(_Columns):
    """One field as a table, with a row for each series and a column for each range of steps."""

    rows: list[SeriesName] = Field(description="In the order of execution.")
    values: list[list[float | None]] = Field(description="By row, and then by column.")
    ranks: list[list[int | None]] | None = Field(
        description="Where ranks are merged, the one that held each cell's NaN or largest element."
    )
    nonfinite: list[list[int]] = Field(description="Each row's columns with NaN or infinities.")
    incomplete: list[list[int]] = Field(description="Those that lack a rank's shard.")


class Histograms(SeriesName, _Columns):
    """One series' histograms over the steps, on common buckets."""

    lower: list[float]
    upper: list[float]
    counts: list[list[float]] = Field(description="By column, and then by bucket.")


class Band(BaseModel):
    """One feature of an input over the steps, beside its range in the baseline."""

    usual: float | None = Field(description="The mean of the baseline's calls.")
    usual_low: float | None = Field(description="The least that any of them had.")
    usual_high: float | None
    mean: list[float | None] = Field(description="Of each column's calls.")
    low: list[float | None]
    high: list[float | None]


class OddInput(BaseModel):
    """A batch or request that lay far outside the baseline."""

    step: int
    number: int | None = Field(description="In serving, that of the first call.")
    label: str | None
    score: float
    message: str


class Distribution(BaseModel):
    """One column's values in some profiles."""

    missing: float = Field(description="The share that is NaN or infinite.")
    quantiles: list[float | None] = Field(description="At 1, 10, 25, 50, 75, 90 and 99%.")
    shares: list[float] = Field(description="From each of `edges` up to the next.")


class FeatureHistory(BaseModel):
    """One column in each stretch of its table's steps."""

    mean: list[float | None]
    missing: list[float]
    low: list[float | None] = Field(description="The quantile at 10%.")
    median: list[float | None]
    high: list[float | None] = Field(description="The quantile at 90%.")


class TableFeature(BaseModel):
    """One column or channel, beside its baseline."""

    index: int
    name: str | None
    distance: float | None = Field(
        description="Kolmogorov and Smirnov's, of `latest` from `baseline`: 0 to 1."
    )
    edges: list[float]
    latest: Distribution = Field(description="The last 768 rows of each process, in these steps.")
    baseline: Distribution | None
    history: FeatureHistory


class Table(_Columns):
    """Inputs that come together, or what a served model makes of them."""

    layer: str
    tensor: str = Field(description="The first of its tensors.")
    kind: ProfileKind
    width: int
    rows: int = Field(description="Those that its profiles cover.")
    baseline_run: str | None
    features: list[TableFeature] = Field(description="The farthest from its baseline first.")


class Input(_Columns):
    """One of the model's inputs or outputs over the steps, against its baseline."""

    layer: str
    kind: RecordKind
    tensor: str
    rank: int
    dtype: str = Field(description="Of the latest call.")
    shape: list[int]
    calls: int
    baseline_run: str | None = Field(description="Null while there are too few calls for one.")
    features: dict[str, Band]
    scores: list[float | None] = Field(description="Each column's highest. Odd from 1 on.")
    pattern: list[list[float | None]] = Field(
        description="By region of an item, and then by column: how far the region's mean lies "
        "from the baseline's, in deviations between its calls."
    )
    odd_count: int
    odd: list[OddInput] = Field(description="The first 100.")
    table: Table | None = Field(description="Its columns, and those of inputs that come with it.")


class Ranked(SeriesName):
    """A series, with the value by which it was ranked."""

    value: float
    step: int | None = Field(description="Where it had that value. Null for a mean.")
    records: int = Field(description="Those in which the field is defined.")
    nonfinite: int = Field(description="Records with NaN or infinities.")
    incomplete: int = Field(description="Records that lack a rank's shard.")


class ConfigDifference(BaseModel):
    """One key on which two runs' configs differ."""

    key: str = Field(description="Nested keys are joined by dots.")
    a: Any
    b: Any
    only_in: Literal["a", "b"] | None


class Difference(SeriesName):
    """The first record in which two runs differ."""

    step: int
    field: FieldName
    a: float | None
    b: float | None
    records: int = Field(description="How many differ at this step.")


class Diff(BaseModel):
    """How two runs differ, in their configs, their layers and their records."""

    config: list[ConfigDifference]
    first_difference: Difference | None
    first_departure: Difference | None = Field(
        description="Where one lastingly leaves the other's level, if they never agreed exactly."
    )
    last_agreed_step: int | None
    compared: int = Field(description="Records that both runs have, up to the first difference.")
    layers_only_in_a: list[str] = Field(description="The first 1,000.")
    layers_only_in_b: list[str]


class SqlQuery(Request):
    """One SELECT statement, and the runs that its views hold."""

    query: str = Field(min_length=1, max_length=100_000, examples=["SELECT * FROM runs"])
    project: Annotated[str, Field(max_length=limits.NAME_CHARS)] | None = None
    runs: list[Annotated[str, Field(max_length=limits.NAME_CHARS)]] | None = Field(
        default=None, max_length=10_000, description="The views hold only these, by id."
    )
    limit: int = Field(default=10_000, ge=1, le=1_000_000, description="The most rows.")


class SqlColumn(BaseModel):
    """The name and the DuckDB type of one column of a result."""

    name: str
    type: str


class SqlResult(BaseModel):
    """The columns and rows that a query gave."""

    columns: list[SqlColumn]
    rows: list[list[Any]]
    truncated: bool = Field(description="Whether there were more rows than `limit`.")
    damage: list[str] = Field([], description="Damaged files whose records were left out, if any.")
