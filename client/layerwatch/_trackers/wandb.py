"""Weights & Biases, through the run that the program has begun."""

import sys
from typing import Any

from layerwatch._trackers.summary import Summary
from layerwatch._trackers.tracker import OnError, OnLink
from layerwatch_proto.messages import AlertNote

PREFIX = "layerwatch/"
_LEVELS = {"info": "INFO", "warning": "WARN", "critical": "ERROR"}
# W&B refuses longer ones.
_TITLE_CHARS, _TEXT_CHARS = 64, 4096


class Wandb:
    """A `Tracker` for one W&B run, by default the active one."""

    def __init__(self, run: Any = None) -> None:
        self._run = run or _active()

    def open(self, on_link: OnLink, on_error: OnError) -> bool:
        self._run = run = self._run or _active()
        if run is None:
            return False
        run.define_metric(f"{PREFIX}*", step_metric=f"{PREFIX}step")
        on_link(run.id if run.offline else run.url or run.id)
        return True

    def link(self, run_id: str, url: str | None) -> None:
        self._note({"run_id": run_id} | ({"url": url} if url else {}))

    def alert(self, note: AlertNote) -> None:
        title = f"layerwatch: {note.rule} at step {note.step}"[:_TITLE_CHARS]
        self._run.alert(title, note.message[:_TEXT_CHARS], _LEVELS[note.severity], 0)
        self._note({f"alert/{note.id}": f"{note.severity} {note.rule}: {note.message}"})

    def summarize(self, summary: Summary) -> None:
        numbers = summary.numbers | {"step": summary.step}
        # They join the program's next row, since a row of their own would move its step on.
        self._run.log({PREFIX + name: value for name, value in numbers.items()}, commit=False)
        self._note(summary.layers)

    def close(self) -> None:
        """W&B's own process sends what is left."""

    def _note(self, texts: dict[str, str]) -> None:
        self._run.summary.update({PREFIX + name: text for name, text in texts.items()})


def _active() -> Any:
    return getattr(sys.modules.get("wandb"), "run", None)
