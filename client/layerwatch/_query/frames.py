"""`Client.frames`: the answers as pandas data frames."""

import warnings
from collections.abc import Callable, Iterable
from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol

from layerwatch._query.filters import FILTERS, known
from layerwatch._query.http import Http, QueryError, run_path
from layerwatch_proto import extras
from layerwatch_proto.fields import NAMES

if TYPE_CHECKING:
    from pandas import DataFrame


class _Queries(Protocol):
    """The methods of `Client` whose answers become frames."""

    @property
    def runs(self) -> Callable[..., Any]: ...
    @property
    def series(self) -> Callable[..., Any]: ...
    @property
    def matrix(self) -> Callable[..., Any]: ...
    @property
    def histograms(self) -> Callable[..., Any]: ...
    @property
    def top(self) -> Callable[..., Any]: ...
    @property
    def alerts(self) -> Callable[..., Any]: ...
    @property
    def sql(self) -> Callable[..., Any]: ...


class Frames:
    """A client's answers as data frames. Each method takes the arguments of its namesake there."""

    def __init__(self, client: _Queries, http: Http) -> None:
        self._client = client
        self._http = http

    def runs(self, **filters: Any) -> "DataFrame":
        """With a column for each key of the configs, such as `config.lr`."""
        pandas, runs = _pandas(), self._client.runs(**filters)
        configs = pandas.json_normalize([run.pop("config") for run in runs]).add_prefix("config.")
        return pandas.DataFrame(runs).join(configs)

    def records(self, runs: str | Iterable[str], **options: Any) -> "DataFrame":
        """Of one run or of several. They travel as Arrow, which is far quicker than JSON."""
        pandas, query = _pandas(), known(options, FILTERS | {"histograms"})
        extras.require("pandas", "a data frame of records", "pyarrow")
        frames = []
        for run_id in [runs] if isinstance(runs, str) else runs:
            path = run_path(run_id, "/export")
            with self._http.stream("GET", path, format="arrow", **query) as response:
                content = response.read()
            frames.append(import_module("pyarrow").ipc.open_stream(content).read_pandas())
        return pandas.concat(frames or [pandas.DataFrame()], ignore_index=True)

    def series(self, runs: str | Iterable[str], field: str = "mean", **options: Any) -> "DataFrame":
        """A row for each point."""
        pandas, labels, flags = _pandas(), ("run_id", "rank", *NAMES), ("nonfinite", "incomplete")
        rows = []
        for each in self._client.series(runs, field, **options):
            place, flagged = [each[name] for name in labels], [set(each[flag]) for flag in flags]
            for position, point in enumerate(zip(each["steps"], each["values"], strict=True)):
                rows.append((*place, *point, *(position in own for own in flagged)))
        frame = pandas.DataFrame(rows, columns=[*labels, "step", field, *flags])
        return frame.astype({field: float})

    def matrix(self, run_id: str, field: str = "l2", **options: Any) -> "DataFrame":
        """Rows by layer and tensor, and columns by their first step."""
        pandas, found = _pandas(), self._client.matrix(run_id, field, **options)
        names = pandas.DataFrame(found["rows"], columns=["layer", "tensor"])
        axes = (pandas.MultiIndex.from_frame(names), pandas.Index(found["steps"], name="step"))
        return pandas.DataFrame(found["values"], *axes, dtype=float)

    def histograms(self, run_id: str, **options: Any) -> "DataFrame":
        """Rows by step, and columns by their buckets' edges."""
        pandas, found = _pandas(), self._client.histograms(run_id, **options)
        edges = pandas.MultiIndex.from_arrays(
            [found["lower"], found["upper"]], names=["lower", "upper"]
        )
        return pandas.DataFrame(found["counts"], pandas.Index(found["steps"], name="step"), edges)

    def top(self, run_id: str, field: str = "l2", **options: Any) -> "DataFrame":
        return _pandas().DataFrame(self._client.top(run_id, field, **options))

    def alerts(self, run_id: str | None = None, **filters: Any) -> "DataFrame":
        return _pandas().DataFrame(self._client.alerts(run_id, **filters))

    def sql(self, query: str, **options: Any) -> "DataFrame":
        """A frame cannot say that it was cut short, so more rows than `limit` are an error."""
        pandas, found = _pandas(), self._client.sql(query, **options)
        if found["truncated"]:
            cause = f"the answer has over {len(found['rows'])} rows: raise `limit`, or ask for less"
            raise QueryError(cause, 422)
        for line in found.get("damage", ()):
            warnings.warn(f"layerwatch left out damaged records: {line}", stacklevel=2)
        return pandas.DataFrame(found["rows"], columns=[each["name"] for each in found["columns"]])


def _pandas() -> Any:
    extras.require("pandas", "a data frame")
    return import_module("pandas")
