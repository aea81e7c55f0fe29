"""Ends the runs that a program leaves open, and keeps them out of its forks."""

import atexit
import multiprocessing.util
import os
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Protocol

from layerwatch._base.text import as_text
from layerwatch._run.capture import Capture
from layerwatch._run.exit_code import ExitCode
from layerwatch._run.sigterm import Sigterm
from layerwatch._steps.by_time import StepsByTime
from layerwatch._transport.sender import Flush, Sender
from layerwatch._transport.thread import sender_thread
from layerwatch_proto.masking import masked_text
from layerwatch_proto.messages import End

# For all runs together. With Python's own ending, the process is gone within 10 seconds.
_EXIT_SECONDS, _SIGTERM_SECONDS = 7.5, 3.0
_NO_TASK = ("multiprocessing.", Sigterm.__module__)


class OpenRun(Protocol):
    """What the process's end needs of a run."""

    _capture: Capture
    _sender: Sender
    _is_closed: bool

    def _finish_as_abandoned(self) -> None: ...
    def _usual_end(self) -> End: ...
    def _begin_closing(self, end: End) -> Callable[[float], None]: ...
    def _after_fork(self) -> None: ...


@dataclass
class _Registration:
    """What is known of an open run's place among the others."""

    # The last uncaught exception from before it began.
    earlier_error: object
    # The run that began after it, and its own time in hooks by then.
    successor: tuple[OpenRun, float] | None = None


_runs: dict[OpenRun, _Registration] = {}
# A fork keeps them, since freeing their memory could call a driver that it must not.
_inherited: list[OpenRun] = []
# SIGTERM may come while the program ends by itself, as it does in a pool.
_ending = threading.RLock()


def finish_abandoned() -> None:
    """A run whose model is gone can record no more, as when a sweep goes on to its next trial."""
    for run in [run for run in list(_runs) if not run._capture.has_model]:
        run._finish_as_abandoned()


def register(run: OpenRun) -> None:
    # Only a server needs to hear of the end, and hearing SIGTERM takes a socket.
    if _has_server(run) and not any(map(_has_server, list(_runs))):
        _sigterm.install()
        _exit_code.install()
    # A multiprocessing child leaves through os._exit, which skips atexit.
    if not _runs and multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, _end_at_exit, exitpriority=100)
    for earlier, known in list(_runs.items()):
        if known.successor is None and earlier._capture.steps.last_step is not None:
            known.successor = run, earlier._capture.stopwatch.seconds
    _runs[run] = _Registration(getattr(sys, "last_value", None))


def unregister(run: OpenRun, by_the_program: bool) -> None:
    """A run that the program closes was a part of the open ones' work, and no next trial."""
    if _runs.pop(run, None) is None:
        return
    for known in list(_runs.values()) if by_the_program else ():
        if known.successor is not None and known.successor[0] is run:
            known.successor = None
    if _has_server(run) and not any(map(_has_server, list(_runs))):
        _sigterm.uninstall()
        _exit_code.uninstall()


def ending(error: BaseException | None, otherwise: End) -> End:
    if _sigterm.was_received:
        return End("preempted", "SIGTERM")
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return otherwise
    cause = masked_text(f"{type(error).__name__}: {error}".removesuffix(": "))
    return End("failed", as_text(cause))


def _has_server(run: OpenRun) -> bool:
    return run._sender.destination is not None


def _was_over(run: OpenRun, known: _Registration) -> bool:
    """It has done nothing since a later run began, so what ends the process is not its fault."""
    if known.successor is None or isinstance(run._capture.steps, StepsByTime):
        return False
    return known.successor[1] == run._capture.stopwatch.seconds


def _end_all(error_of: Callable[[_Registration], BaseException | None], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    if _ending.acquire(timeout=seconds):
        try:
            _end_all_by(error_of, deadline)
        finally:
            _ending.release()


def _end_all_by(error_of: Callable[[_Registration], BaseException | None], deadline: float) -> None:
    is_idle = _is_idle_pool_worker()
    own = [run._sender for run in list(_runs) if not run._is_closed]
    waits = [
        run._begin_closing(
            run._usual_end()
            if is_idle or _was_over(run, known)
            else ending(error_of(known), run._usual_end())
        )
        for run, known in list(_runs.items())
    ]
    # Runs that have finished, or are closing, may still have records on their way.
    others = [job for job in sender_thread().jobs if isinstance(job, Sender) and job not in own]
    flushes = [(sender, sender.ask(Flush(0))) for sender in others]
    for wait in waits:
        wait(deadline)
    for sender, flush in flushes:
        is_stored = sender.wait_for_end(flush, deadline)
        sender.stop()
        if not is_stored:
            sender.say_what_is_left()


def _is_idle_pool_worker() -> bool:
    """A pool ends its workers by SIGTERM, also when all of their tasks have returned."""
    frame: FrameType | None = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None and (caller := frame.f_back) is not None:
        if caller.f_globals.get("__name__") == "multiprocessing.pool":
            # Between tasks, the worker calls only its queues, or has our handler called on it.
            return str(frame.f_globals.get("__name__")).startswith(_NO_TASK)
        frame = caller
    return "PoolWorker" in multiprocessing.current_process().name


def _end_at_exit() -> None:
    """An uncaught exception is in `sys.last_value`, or in a child, still on its way up."""
    last = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    raised = sys.exception() or (
        None if multiprocessing.parent_process() else _exit_code.uncaught()
    )
    _end_all(lambda known: raised if last is known.earlier_error else last, _EXIT_SECONDS)


def _after_fork() -> None:
    global _ending
    _ending = threading.RLock()
    _inherited.extend(_runs)
    for run in list(_runs):
        run._after_fork()
    _runs.clear()
    _sigterm.uninstall()
    _exit_code.uninstall()


def _holds_lock() -> bool:
    locks = (_ending, *(run._capture.buffers.lock for run in list(_runs)))
    return any(lock._is_owned() for lock in locks)  # type: ignore[attr-defined]


_sigterm = Sigterm(lambda: _end_all(lambda _: None, _SIGTERM_SECONDS), _holds_lock)
_exit_code = ExitCode()
atexit.register(_end_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
