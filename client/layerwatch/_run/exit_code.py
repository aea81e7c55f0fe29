"""Notices the code that a program gives `sys.exit`, which Python does not show to `atexit`."""

import dis
import sys
import threading
from collections.abc import Callable
from functools import wraps
from types import FrameType
from typing import Any, NoReturn


class ExitCode:
    """Wraps `sys.exit` while any run is open, and tells whether a call of it ended the program."""

    def __init__(self) -> None:
        self._wrapped: tuple[Callable[..., NoReturn], Callable[..., NoReturn]] | None = None
        # The latest code, and the main thread's outermost frame then.
        self._latest: tuple[object, FrameType] | None = None

    def install(self) -> None:
        if self._wrapped is not None:
            return
        original = sys.exit

        @wraps(original)
        def exit(status: Any = None, /) -> NoReturn:
            if threading.current_thread() is threading.main_thread():
                frame = sys._getframe()
                while frame.f_back is not None:
                    frame = frame.f_back
                self._latest = status, frame
            original(status)

        self._wrapped, self._latest, sys.exit = (original, exit), None, exit

    def uninstall(self) -> None:
        # Another wrapper may lie around this one by now, and still calls it.
        if self._wrapped is not None and sys.exit is self._wrapped[1]:
            sys.exit, self._wrapped = self._wrapped[0], None
        self._latest = None

    def uncaught(self) -> SystemExit | None:
        """Call at exit. A program that caught it, and went on to its end, has returned."""
        if self._latest is None:
            return None
        status, outermost = self._latest
        last = dis.opname[outermost.f_code.co_code[outermost.f_lasti]]
        return None if last.startswith("RETURN") else SystemExit(status)
