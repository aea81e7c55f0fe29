"""What all of one model's hooks share."""

from dataclasses import dataclass

from layerwatch._base.notices import Notices
from layerwatch._base.stopwatch import Stopwatch
from layerwatch._hooks.layers import LayerTree, Site
from layerwatch._hooks.schedule import Schedule
from layerwatch._hooks.subscriptions import Reporter


@dataclass(frozen=True)
class HookContext:
    """A model's layers, who wants them when, and where the hooks report."""

    tree: LayerTree
    schedule: Schedule
    reporter: Reporter
    notices: Notices
    stopwatch: Stopwatch

    def fail(self, site: Site, error: Exception) -> None:
        """The guard of every hook: only an error that the user asked for goes on."""
        self.notices.internal_error(error)
        self.reporter.skip(site, "", "internal error")
