"""The recorder's short way for one site's usual tensor.

A hook runs with caches that the model has just emptied, where each further call, lookup and object
costs about a microsecond. So all that can be decided once is, and anything unusual is declined.
"""

from weakref import ref

from torch import Tensor

from layerwatch._hooks.layers import Site
from layerwatch._hooks.observer import Moment
from layerwatch._kernels.base import sample_size
from layerwatch._recording.journal import Journal
from layerwatch._recording.lane import Lane
from layerwatch._recording.page import NO_REQUEST

# Rows without samples fill a page slowly.
_ROWS_BETWEEN_CHECKS = 1024


class Express:
    __slots__ = ("_histograms_every", "_is_on", "_is_trusted", "_journal", "_lane", "_series")

    def __init__(
        self, journal: Journal, lane: Lane, site: Site, series: int, histograms_every: int
    ) -> None:
        self._journal = journal
        self._lane = lane
        self._series = series
        self._histograms_every = histograms_every
        self._is_trusted = is_trusted(site)
        self._is_on = True

    def take(self, tensor: Tensor, moment: Moment) -> bool:
        journal, lane, step = self._journal, self._lane, moment.step
        with journal.lock:
            page, kernel = journal.page, lane.kernel
            latest = page.latest
            if latest is not None and latest[0]() is tensor and self._is_trusted:
                _, version, then, tickets = latest
                if then is moment and tensor._version == version and len(tickets) == 1:
                    if kernel.may_know_of_nonfinite:
                        return False
                    page.entries += (self._series, step, moment.time, tickets[0], NO_REQUEST)
                    return True
            if not self._is_on or (row := kernel.scan_if_simple(tensor)) is None:
                return False
            if kernel.may_know_of_nonfinite and kernel.is_known_nonfinite(row):
                # The long way looks for their cause. A mask would always be read twice.
                self._is_on = False
                return False
            ticket = lane.base + row
            page.entries += (self._series, step, moment.time, ticket, NO_REQUEST)
            try:
                page.latest = (ref(tensor), tensor._version, moment, (ticket,))
            except RuntimeError:  # Under `inference_mode`, a tensor has no version.
                page.latest = None
            if self._histograms_every and not step % self._histograms_every:
                journal.meter.keep_sample(
                    lane, kernel.gather((tensor,)), (row,), [sample_size(tensor)]
                )
                journal.seal_if_full()
            elif not (row + 1) % _ROWS_BETWEEN_CHECKS:
                journal.seal_if_full()
        return True


def is_trusted(site: Site) -> bool:
    """Whether a tensor that was just measured, and has the same version, has the same values.

    Users' code can write through `.data`, which no version counts. Gradients pass untouched.
    """
    is_torchs = site.layer.module_type.__module__.startswith("torch.nn.")
    return site.kind.startswith("grad") or (site.kind == "output" and is_torchs)
