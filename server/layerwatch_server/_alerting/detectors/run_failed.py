"""An uncaught exception."""

from layerwatch_proto.messages import End
from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding


class RunFailed(Detector[Settings]):
    """The process has ended with an exception other than Ctrl-C."""

    name = "run_failed"
    defaults = Settings()
    can_lag = True
    modes = ("train", "serve")

    def on_end(self, end: End, step: int) -> None:
        if end.outcome == "failed" and not end.detail.startswith("KeyboardInterrupt"):
            cause = end.detail[:500].rstrip(".") or "no cause was given"
            is_raised = not cause.startswith("SystemExit")
            finding = Finding(
                step=step,
                since=step,
                severity="critical",
                summary=f"The run failed at step {step}: {cause}.",
                advice="Its own log has the traceback." if is_raised else "See its own log.",
            )
            self.report(finding)
