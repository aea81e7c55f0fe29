"""Takes the layers' hooks off during an unsampled pass, since torch calls a bare module faster."""

import threading
import weakref
from collections.abc import Callable, Sequence

from torch._dynamo.callback import callback_handler
from torch._dynamo.utils import counters

from layerwatch._hooks.module_hooks import Table

Hook = tuple[weakref.ref[Table], Callable[..., None]]


class Parking:
    """It stops for good where a pass might miss a hook: with a second thread, or a compiler.

    A graph that was traced without hooks would never report, and one that was traced with them
    would be traced again.
    """

    def __init__(self, key: int) -> None:
        self._key = key
        self._lock = threading.RLock()
        self._owner: int | None = None
        self._parked: Sequence[Hook] = ()
        self._is_stopped = self.is_in_use = False

    def begin_pass(self, idle: Sequence[Hook]) -> None:
        if self._is_stopped:
            return
        with self._lock:
            # Ctrl-C, or a model that calls itself, can leave hooks parked.
            if self.is_in_use:
                self.end_pass()
            thread = threading.get_ident()
            if self._owner not in (None, thread) or counters["stats"].get("unique_graphs"):
                self._is_stopped = True
            self._owner = thread
            if idle and not self._is_stopped:
                self._parked, self.is_in_use, key = idle, True, self._key
                # `torch.compiler.reset` empties this list, so it cannot be done once.
                callback_handler.start_callbacks.append(self.stop)
                for reference, _ in idle:
                    if table := reference():
                        table.pop(key, None)

    def end_pass(self) -> None:
        with self._lock:
            self._put_back()
            if self.stop in callback_handler.start_callbacks:
                callback_handler.start_callbacks.remove(self.stop)
            self.is_in_use = False

    def stop(self, cause: object = None) -> None:
        """Dynamo calls this from a loop over its callbacks, which must stay as they are."""
        with self._lock:
            self._is_stopped = True
            self._put_back()

    def abandon(self) -> None:
        """In a fork, the lock may be held by a thread that is gone."""
        self._lock = threading.RLock()

    def _put_back(self) -> None:
        key = self._key
        for reference, hook in self._parked:
            if (table := reference()) is not None:
                table[key] = hook
        self._parked = ()
