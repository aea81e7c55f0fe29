"""A run's id. The server has the last word, since only it knows who else has asked for one."""

import threading
import time
import weakref

from layerwatch._base.notices import Notices, logger, one_line
from layerwatch_proto.messages import Match, Welcome
from layerwatch_proto.trials import derived_id

# For this long after `watch`, reading an id that was asked for waits for the server's answer.
_ANSWER_SECONDS = 1.0
_CAUSES = {
    "running": "another job is running under",
    "taken": "another project, user or kind of run has",
}
# For each id from the environment, the first trial of this process, which usually keeps it.
_first_trials: dict[str, str] = {}
_open: weakref.WeakSet["RunId"] = weakref.WeakSet()


class RunId:
    """The id that a run has asked for, and the one that it has. The sender thread corrects it."""

    def __init__(self, asked: str, match: Match, trial: str, may_change: bool, notices: Notices):
        is_later_trial = match == "trial" and _first_trials.setdefault(asked, trial) != trial
        self.current = derived_id(asked, trial) if is_later_trial else asked
        self.asked = asked
        self.has_open_namesake = any(each.asked == asked for each in _open)
        self._notices = notices
        self._answered = threading.Event()
        self._deadline = time.monotonic() + _ANSWER_SECONDS * may_change
        _open.add(self)

    def settled(self) -> str:
        if (seconds := self._deadline - time.monotonic()) > 0:
            self._answered.wait(seconds)
        return self.current

    def follow(self, welcome: Welcome) -> None:
        self.current = welcome.run or self.asked
        if cause := _CAUSES.get(welcome.id_reason or ""):
            news = f"{cause} the id {self.asked!r}, so this run's is {self.current!r}"
            self._notices.warn("id", one_line(news, 400))
        elif welcome.run is not None and not self._answered.is_set():
            logger.info("layerwatch: this trial's id is %r", self.current)
        self._answered.set()

    def release(self) -> None:
        """The run has ended, so the next one with its id continues it."""
        _open.discard(self)
