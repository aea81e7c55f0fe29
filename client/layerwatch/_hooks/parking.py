"""Takes the layers' hooks off during an unsampled pass, since torch calls a bare module faster."""

import threading
from collections.abc import Sequence

from layerwatch._torch.compiler import compile_listeners
from layerwatch._torch.module_hooks import Placed


class Parking:
    """Holds one run's idle hooks while a pass is under way.

    It stops for good where a pass might miss a hook: with a second thread, or a compiler. A graph
    that was traced without hooks would never report, and one that was traced with them would be
    traced again.
    """

    def __init__(self, key: int) -> None:
        self.parked: Sequence[Placed] = ()
        self.key = key
        self._lock = threading.RLock()
        self._owner: int | None = None
        self._is_stopped = False
        compile_listeners.add(self)

    def begin_pass(self, idle: Sequence[Placed]) -> None:
        has_compiled = compile_listeners.renew()
        if self._is_stopped:
            return
        with self._lock:
            # Ctrl-C, or a model that calls itself, can leave hooks parked.
            if self.parked:
                self.put_back()
            thread = threading.get_ident()
            self._is_stopped = self._owner not in (None, thread) or has_compiled
            self._owner = thread
            if not self._is_stopped:
                self.parked, key = idle, self.key
                for reference, _ in idle:
                    if table := reference():
                        table.pop(key, None)

    def put_back(self) -> None:
        with self._lock:
            key = self.key
            for reference, hook in self.parked:
                if (table := reference()) is not None:
                    table[key] = hook
            self.parked = ()

    def on_compile(self) -> None:
        with self._lock:
            self._is_stopped = True
            self.put_back()

    def close(self) -> None:
        self.on_compile()
        compile_listeners.remove(self)

    def after_fork(self) -> None:
        """The lock may be held by a thread that is gone."""
        self._lock = threading.RLock()
