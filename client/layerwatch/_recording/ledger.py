"""Names series, and enters measurements in the journal's open page. Hold the journal's lock."""

from collections.abc import Iterable, Sequence
from itertools import chain, repeat

from torch import Tensor

from layerwatch._base.text import as_name
from layerwatch._hooks.layers import Layer, Weight
from layerwatch._hooks.observer import Moment
from layerwatch._kernels.pieces import UnmeasurableError
from layerwatch._recording import layouts
from layerwatch._recording.journal import Journal
from layerwatch._recording.page import NO_REQUEST
from layerwatch._recording.placement import Placement, Placements
from layerwatch_proto.messages import Kind, Series

_NUMBERS = ("metric", "statistic", "state")


class Ledger:
    def __init__(self, journal: Journal, placements: Placements, histograms_every: int) -> None:
        self.journal = journal
        self._meter = journal.meter
        self._placements = placements
        self.histograms_every = histograms_every
        self._numbers: dict[tuple[object, ...], int] = {}

    def record(
        self, layer: Layer | None, kind: Kind, name: str, value: float | Tensor, moment: Moment
    ) -> list[int]:
        """Measure a value and enter it, or count it as skipped. Returns its tickets."""
        with_sample = kind not in _NUMBERS and self.has_histograms(moment)
        # A hook runs with cold caches, where each call costs microseconds. This is the usual case.
        if type(value) is Tensor and not with_sample and (lane := self._meter.cpu):
            known = self._numbers.get((layer, kind, name, moment.phase, None))
            if known is not None and (row := lane.kernel.scan_if_simple(value)) is not None:
                ticket, number = (
                    lane.base + row,
                    NO_REQUEST if moment.request is None else moment.request.number,
                )
                self.journal.page.entries += (known, moment.step, moment.time, ticket, number)
                return [ticket]
        try:
            series = self.series(layer, kind, name, value, moment)
            tickets = self.measure(value, with_sample)
        except UnmeasurableError as error:
            if kind != "state":
                self.journal.skip(str(error), layer.name if layer else "", kind, name)
            return []
        for ticket in tickets:
            self.enter(series, ticket, moment)
        return tickets

    def measure(self, value: float | Tensor, with_sample: bool = False) -> list[int]:
        if not isinstance(value, Tensor):
            return [self._meter.number(float(value))]
        if layouts.is_plain(value):
            return self._meter.measure(value, with_sample)
        plain, zeros = layouts.plain_elements(value)
        tickets = [ticket for each in plain for ticket in self._meter.measure(each, with_sample)]
        return [*tickets, self._meter.zeros(zeros, with_sample)] if zeros else tickets

    def enter(self, series: int, ticket: int, moment: Moment) -> None:
        request = NO_REQUEST if moment.request is None else moment.request.number
        self.journal.page.entries += (series, moment.step, moment.time, ticket, request)

    def enter_many(self, series: Iterable[int], tickets: Iterable[int], moment: Moment) -> None:
        """Outside of serving."""
        entries = zip(series, repeat(moment.step), repeat(moment.time), tickets, repeat(NO_REQUEST))
        self.journal.page.entries += chain.from_iterable(entries)

    def known_series(self, layer: Layer, kind: Kind, name: str, moment: Moment) -> int | None:
        """Of a plain tensor, if one has been seen there."""
        return self._numbers.get((layer, kind, name, moment.phase, None))

    def all_known(self, weights: Sequence[Weight], kind: Kind, moment: Moment) -> list[int] | None:
        """`known_series` of each, or None if one is not."""
        numbers, phase = self._numbers, moment.phase
        try:
            return [numbers[layer, kind, name, phase, None] for layer, name, _ in weights]
        except KeyError:
            return None

    def series(
        self, layer: Layer | None, kind: Kind, name: str, value: object, moment: Moment
    ) -> int:
        placement: Placement | None = None
        if type(value) not in layouts.PLAIN_TYPES and layouts.is_distributed(value):
            placement = self._placements.of_distributed(kind, value)
        key = (layer, kind, name, moment.phase, placement)
        number = self._numbers.get(key)
        if number is None:
            layer_name = as_name(layer.name) if layer else ""
            placement = placement or self._placements.of_plain(kind)
            series = Series(moment.phase, layer_name, kind, as_name(name), *placement)
            number = self.journal.add_series(series)
            if number is None:
                raise UnmeasurableError("too many series in one run")
            self._numbers[key] = number
        return number

    def has_histograms(self, moment: Moment) -> bool:
        if not self.histograms_every:
            return False
        count = moment.step if moment.request is None else moment.request.number
        return moment.is_validation or count % self.histograms_every == 0
