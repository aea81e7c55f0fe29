"""Ends open runs with the process, and keeps them out of its forks."""

import atexit
import multiprocessing.util
import os
import sys
from typing import Protocol

from layerwatch._base.text import as_text
from layerwatch._run.sigterm import Sigterm
from layerwatch_proto.messages import End

_SIGTERM_SECONDS = 3.0


class OpenRun(Protocol):
    _has_server: bool

    def _end(self, end: End, timeout: float = ...) -> None: ...
    def _abandon(self) -> None: ...
    def _is_recording_here(self) -> bool: ...


# Each open run, with the last uncaught exception from before it began.
_runs: dict[OpenRun, object] = {}


def register(run: OpenRun) -> None:
    # Only a server needs to hear of SIGTERM, and hearing it takes a socket.
    if run._has_server and not any(each._has_server for each in _runs):
        _sigterm.install()
    # A multiprocessing child leaves through os._exit, which skips atexit.
    if not _runs and multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, _end_at_exit, exitpriority=100)
    _runs[run] = getattr(sys, "last_value", None)


def unregister(run: OpenRun) -> None:
    _runs.pop(run, None)
    if run._has_server and not any(each._has_server for each in _runs):
        _sigterm.uninstall()


def ending(error: BaseException | None) -> End:
    if _sigterm.was_received:
        return End("preempted", "SIGTERM")
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return End("finished")
    return End("failed", as_text(f"{type(error).__name__}: {error}".removesuffix(": ")))


def _end_at_exit() -> None:
    """An uncaught exception is in `sys.last_value`, or in a child, still on its way up."""
    last = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    for run, earlier in list(_runs.items()):
        run._end(ending(sys.exception() if last is earlier else last))


def _end_before_dying() -> None:
    for run in list(_runs):
        run._end(ending(None), _SIGTERM_SECONDS)


def _after_fork() -> None:
    for run in list(_runs):
        run._abandon()
    _runs.clear()
    _sigterm.uninstall()


_sigterm = Sigterm(_end_before_dying, lambda: any(run._is_recording_here() for run in _runs))
atexit.register(_end_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
