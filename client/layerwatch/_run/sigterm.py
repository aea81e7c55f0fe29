"""Notices SIGTERM, while the host keeps its own handler, or its death by the signal."""

import contextlib
import ctypes
import os
import selectors
import signal
import socket
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

# How long the main thread has to run the handler before it counts as stuck in native code.
_GRACE_SECONDS = 1.0


class Sigterm:
    """The process's handler for SIGTERM, and a watchdog for when the main thread is stuck."""

    def __init__(self, before_dying: Callable[[], None], holds_lock: Callable[[], bool]) -> None:
        self._was_received = False
        self._before_dying = before_dying
        self._holds_lock = holds_lock
        self._handler: Any = object()
        self._host_handler: Any = None
        self._wakeup: socket.socket | None = None
        self._ear: socket.socket | None = None
        self._dying = threading.Lock()

    @property
    def was_received(self) -> bool:
        # A program can exit before the watchdog has had its turn, so look at what awaits that.
        with contextlib.suppress(OSError):
            if self._ear is not None and signal.SIGTERM in self._ear.recv(64, socket.MSG_PEEK):
                return True
        return self._was_received

    def install(self) -> None:
        self._was_received = False
        current = signal.getsignal(signal.SIGTERM)
        if not _is_main_thread() or current in (signal.SIG_IGN, None) or self._is_installed():
            return

        # A host's handler may still call ours from an earlier run, so each keeps its own chain.
        def handler(number: int, frame: FrameType | None) -> None:
            self._was_received = True
            if callable(current):
                current(number, frame)
            elif signal.getsignal(number) is handler:
                self._die_soon()

        self._host_handler, self._handler = current, handler
        signal.signal(signal.SIGTERM, handler)
        self._start_watchdog()

    def uninstall(self) -> None:
        if not _is_main_thread():
            return
        if self._is_installed():
            signal.signal(signal.SIGTERM, self._host_handler)
        if self._wakeup is not None:
            current = signal.set_wakeup_fd(-1)
            if current != self._wakeup.fileno():
                signal.set_wakeup_fd(current)
            self._wakeup.close()
            self._ear = self._wakeup = None

    def _is_installed(self) -> bool:
        return signal.getsignal(signal.SIGTERM) is self._handler

    def _start_watchdog(self) -> None:
        """Python's handlers wait for the main thread, which a hung collective never frees.

        The wakeup socket hears the signal at once, also under a handler that replaced ours.
        """
        if self._wakeup is not None:
            return
        ear, bell = socket.socketpair()
        bell.setblocking(False)
        if (taken := signal.set_wakeup_fd(bell.fileno(), warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(taken)
            ear.close()
            bell.close()
            return
        ear.setblocking(False)
        self._ear, self._wakeup = ear, bell
        threading.Thread(
            target=self._watch, args=[ear], name="layerwatch-sigterm", daemon=True
        ).start()

    def _watch(self, ear: socket.socket) -> None:
        with ear, selectors.DefaultSelector() as selector:
            selector.register(ear, selectors.EVENT_READ)
            while selector.select() and (numbers := ear.recv(64, socket.MSG_PEEK)):
                self._was_received |= signal.SIGTERM in numbers
                ear.recv(len(numbers))
                if self._was_received and self._is_installed() and not callable(self._host_handler):
                    time.sleep(_GRACE_SECONDS)
                    self._die()

    def _die_soon(self) -> None:
        thread = threading.Thread(target=self._die, daemon=False)
        thread.start()
        # The signal may have interrupted a hook or the exit, which must go on for records to leave.
        if not self._holds_lock():
            thread.join()

    def _die(self) -> None:
        with self._dying:
            try:
                self._before_dying()
            finally:
                # `signal.signal` works only on the main thread.
                ctypes.pythonapi.PyOS_setsig(signal.SIGTERM, ctypes.c_void_p(int(signal.SIG_DFL)))
                os.kill(os.getpid(), signal.SIGTERM)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
