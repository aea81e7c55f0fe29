"""Everything in the process that reads a run's records."""

from collections.abc import Callable, Sequence
from functools import partial

from layerwatch._base.notices import Notices
from layerwatch._local.frames import Frames
from layerwatch._local.history import History
from layerwatch._local.listeners import Listener, Listeners
from layerwatch._local.tensorboard import TensorBoardWriter
from layerwatch._trackers.trackers import Trackers
from layerwatch._transport.source import Draft
from layerwatch_proto.messages import Series, TrackerName
from layerwatch_proto.parts import Parts


class Readers:
    """A run's history, listeners, TensorBoard files and trackers. The sender thread feeds them."""

    def __init__(
        self,
        series: Sequence[Series],
        layers: Callable[[], list[str]],
        listeners: Sequence[Listener],
        board: TensorBoardWriter | None,
        trackers: Trackers,
        kept_steps: int,
        rank: int,
        queue_bytes: int,
        notices: Notices,
    ) -> None:
        self._history = History(kept_steps)
        self.frames = Frames(self._history, series, layers)
        self.trackers = trackers
        self._board = board
        listeners = [*listeners, *([board] if board else [])]
        self._listeners = Listeners(listeners, series, rank, queue_bytes, notices)

    def add(self, draft: Draft, is_flush: bool) -> None:
        if (step := draft.restart_at) is not None:
            self._history.forget_from(step)
            self._listeners.add(Parts(), is_flush=True)
            if self._board is not None:
                self._listeners.then(partial(self._board.restart, step))
        self._history.add(draft.parts)
        self._listeners.add(draft.parts, is_flush)
        self.trackers.add(draft.parts, is_flush)

    def links(self) -> dict[TrackerName, str]:
        return self.trackers.links()

    def rest(self) -> None:
        """The run has ended. It may never be closed, so it lets go of the writer's thread."""
        if self._board is not None:
            self._listeners.then(self._board.close)

    def wait(self, deadline: float | None) -> bool:
        return self._listeners.wait(deadline)

    def close(self, deadline: float) -> None:
        self._listeners.close(deadline)
