"""One rank that keeps all the others waiting.

Ranks meet in the backward pass, so their steps take equally long. The time until then differs.
"""

from statistics import median

from msgspec import field
from pydantic import Field

from layerwatch_proto import signals
from layerwatch_server._alerting.detector import Detector
from layerwatch_server._alerting.finding import Finding, Plot, number
from layerwatch_server._alerting.peers import Digest, TimingDigest
from layerwatch_server._alerting.waste import WINDOW_STEPS, Waste, WasteSettings


class StragglerSettings(WasteSettings):
    """The settings of `straggler`."""

    share: float = Field(default=0.25, gt=0, description="Of a step, by which a rank is late.")


class Straggler(Detector[StragglerSettings]):
    """One rank reaches its backward pass well after the others, and minutes have been lost."""

    name = "straggler"
    plot = Plot.of_signal(signals.WAIT_SECONDS, field="max")
    defaults = StragglerSettings()
    caused_by = ("starved_model", "memory_creep")
    can_lag = worsens = True
    has_effects = False

    # For each step of the open window: its number, its seconds, and those until its backward pass.
    window: list[tuple[int, float, float]] = []
    waste: Waste = field(default_factory=Waste)

    def on_digest(self, digest: Digest) -> None:
        if not isinstance(digest, TimingDigest):
            return
        self.window.append(digest)
        if len(self.window) < WINDOW_STEPS:
            return
        (steps, totals, leads), self.window = zip(*self.window, strict=True), []
        rank, known = self.context.rank, self.context.peers.leads
        own = known[rank] = median(leads)
        if len(known) < 2:
            return
        usual = median(each for other, each in known.items() if other != rank)
        is_late = own - usual > self.settings.share * median(totals)
        self.waste.add(steps[0], (own - usual) * len(steps) * is_late)
        if self.waste.since is None:
            self.clear(digest.step)
        elif self.waste.seconds > self.settings.seconds and not self.findings:
            finding = Finding(
                step=digest.step,
                since=self.waste.since,
                uncertainty=WINDOW_STEPS,
                summary=f"Rank {rank} straggles: it takes {number(own)} seconds to reach its "
                f"backward pass, and the others {number(usual)}. That has cost {self.waste}.",
                advice="Check that rank's device and data, and what only it does, such as logging.",
                measure="seconds until the backward pass",
                observed=own,
                expected=usual,
            )
            self.report(finding)
