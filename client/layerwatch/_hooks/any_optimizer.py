"""One pair of hooks on every optimizer in the process, by which a run finds a new one."""

import os
import threading
from typing import Protocol

from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from layerwatch._torch.compiler import outside_graphs


class StepListener(Protocol):
    """Told of every optimizer's `step`: before that one's own hooks, and after them."""

    def before_any_step(self, optimizer: Optimizer) -> None: ...
    def after_any_step(self, optimizer: Optimizer) -> None: ...


# Replaced and never changed, since other threads may be going through it.
_listeners: tuple[StepListener, ...] = ()
_handles: list[RemovableHandle] = []
_lock = threading.RLock()


def listen(listener: StepListener) -> None:
    global _listeners
    with _lock:
        _listeners = (*_listeners, listener)
        if not _handles:
            _handles.append(register_optimizer_step_pre_hook(_before))
            _handles.append(register_optimizer_step_post_hook(_after))


def stop_listening(listener: StepListener) -> None:
    global _listeners
    with _lock:
        _listeners = tuple(each for each in _listeners if each is not listener)
        # Torch raises if the hooks go while another of the program's threads is among them.
        is_alone = all(t.daemon or t is threading.current_thread() for t in threading.enumerate())
        while _handles and is_alone and not _listeners:
            _handles.pop().remove()


def _after_fork() -> None:
    """The lock's holder may be gone."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@outside_graphs
def _before(optimizer: Optimizer, args: object, kwargs: object) -> None:
    for listener in _listeners:
        listener.before_any_step(optimizer)


@outside_graphs
def _after(optimizer: Optimizer, args: object, kwargs: object) -> None:
    for listener in _listeners:
        listener.after_any_step(optimizer)
