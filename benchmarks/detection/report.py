"""Tables of results, in Markdown."""

from collections.abc import Iterator, Mapping, Sequence

from benchmarks.detection.cases import Alarm, Case
from benchmarks.detection.faults import FAULTS

Results = Mapping[Case, Sequence[Alarm]]


def summary(columns: Mapping[str, Results]) -> Iterator[str]:
    scores = {name: _scores(results) for name, results in columns.items()}
    yield from _heading("", *columns)
    for row in next(iter(scores.values())):
        yield _row(row, *(each[row] for each in scores.values()))


def smallest_caught(columns: Mapping[str, Results]) -> Iterator[str]:
    """The last of a fault's sizes up to which every case was caught."""
    yield from _heading("fault", "sizes tried", *columns)
    for name, fault in FAULTS.items():
        cells = []
        for results in columns.values():
            own = {
                case: alarms
                for case, alarms in results.items()
                if case.name == name and case.onset is not None
            }
            missed = {case.size for case, alarms in own.items() if not case.catches(alarms)}
            tried = [size for size in fault.sizes if size in {case.size for case in own}]
            caught = tried[: min(map(tried.index, missed), default=len(tried))]
            plain = [bool(case.catches(alarms)) for case, alarms in own.items() if case.is_plain]
            size = "all" if len(fault.sizes) == 1 else f"{caught[-1]:g}" if caught else ""
            cells.append(size if caught else f"{sum(plain)} of {len(plain)}")
        sizes = ", ".join(f"{size:g}" for size in fault.sizes) if len(fault.sizes) > 1 else ""
        yield _row(name, sizes, *cells)


def mistakes(results: Results) -> Iterator[str]:
    for case, alarms in results.items():
        if false := case.false_alarms(alarms):
            yield f"false alarm at {false[0]}: {case}"
        if case.is_plain and not (catches := case.catches(alarms)):
            yield f"missed: {case}"
        elif case.is_plain and case.origins and catches[0][1] not in case.origins:
            yield f"origin {catches[0][1]!r}: {case}"


def _scores(results: Results) -> dict[str, str]:
    faulty = {c: c.catches(alarms) for c, alarms in results.items() if c.onset is not None}
    plain = {case: catches for case, catches in faulty.items() if case.is_plain}
    placed = [
        bool(catches) and catches[0][1] in c.origins for c, catches in plain.items() if c.origins
    ]
    healthy = [bool(alarms) for case, alarms in results.items() if case.onset is None]
    early = [bool(case.false_alarms(alarms)) for case, alarms in results.items() if case.onset]
    return {
        "faults caught within 100 steps": share([bool(each) for each in plain.values()]),
        "the same, with the smaller sizes": share([bool(each) for each in faulty.values()]),
        "right origin, where there is one": share(placed),
        "caught with one alert": share([len(each) == 1 for each in plain.values() if each]),
        "healthy runs with a warning": share(healthy),
        "warnings before a fault began": share(early),
    }


def share(outcomes: Sequence[bool]) -> str:
    count = sum(outcomes)
    return f"{count / len(outcomes):.0%} ({count} of {len(outcomes)})" if outcomes else ""


def _heading(*names: str) -> Iterator[str]:
    yield _row(*names)
    yield "|" + "---|" * len(names)


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
