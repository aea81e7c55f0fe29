"""Everything in the process that reads a run's records."""

from collections.abc import Sequence

from layerwatch._base.notices import Notices
from layerwatch._local.frames import Frames
from layerwatch._local.history import History
from layerwatch._local.listeners import Listener, Listeners
from layerwatch._local.tensorboard import TensorBoardWriter
from layerwatch_proto.messages import Series
from layerwatch_proto.parts import Parts


class Readers:
    def __init__(
        self,
        series: Sequence[Series],
        layers: list[str],
        listeners: Sequence[Listener],
        board: TensorBoardWriter | None,
        kept_steps: int,
        rank: int,
        queue_bytes: int,
        notices: Notices,
    ) -> None:
        self._history = History(kept_steps)
        self.frames = Frames(self._history, series, layers)
        self._board = board
        listeners = [*listeners, *([board] if board else [])]
        self._listeners = Listeners(listeners, series, rank, queue_bytes, notices)

    def add(self, parts: Parts, is_flush: bool) -> None:
        self._history.add(parts)
        self._listeners.add(parts, is_flush)

    def wait(self, deadline: float | None) -> bool:
        return self._listeners.wait(deadline)

    def close(self, deadline: float) -> None:
        self._listeners.close(self._board.close if self._board else lambda: None, deadline)
