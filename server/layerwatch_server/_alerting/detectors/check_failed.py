"""The checks that a user runs in the watched process."""

from collections.abc import Sequence

from layerwatch_proto import limits
from layerwatch_proto.messages import CHECK_FAILED, CheckNote
from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding


class CheckFailed(Detector[Settings]):
    """One of the checks that `watch` was given has failed."""

    name = CHECK_FAILED
    defaults = Settings()
    caused_by = ("non_finite",)
    has_one_cause = False
    modes = ("train", "serve")

    def on_checks(self, notes: Sequence[CheckNote]) -> None:
        for note in notes:
            if note.state == "resolved":
                self.clear(note.step, note.check)
            elif len(self.findings) < limits.CHECKS:
                finding = Finding(
                    step=note.step,
                    since=note.step,
                    severity=note.severity,
                    layer=note.layer,
                    summary=note.message,
                    advice="",
                )
                self.report(finding, note.check)
