"""Finds a plain loop's models and optimizers, just before its first training pass.

An optimizer's making is too early, since the model may yet be wrapped, sharded or moved. So while
any optimizer waits for its model, and only then, every module's call comes by here first.
"""

import os
import weakref
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from layerwatch._base.notices import guarded
from layerwatch._launcher.patches import after, before, replace
from layerwatch._launcher.runs import Runs

if TYPE_CHECKING:
    from layerwatch._launcher.search import Search

# Without a torch optimizer of its own, a model is found from this call of `backward`.
_BACKWARDS = 3


def patch(_: ModuleType, runs: Runs) -> None:
    finder = Finder(runs)
    if runs.options.get("mode") == "serve":
        finder.listen_to_calls()
        os.register_at_fork(after_in_child=finder.listen_to_calls)
    else:
        after(Optimizer, "add_param_group", finder.note_optimizer)
        finder.stop_counting = before(Tensor, "backward", finder.note_backward)
    replace(torch, "compile", finder.around_compile(torch.compile))


class Finder:
    """Holds the patches. It loads the rest of layerwatch only once there is something to find."""

    def __init__(self, runs: Runs) -> None:
        self.stop_counting: Callable[[], object] = bool
        self._runs = runs
        # In the order of their making, with the parameters that they were given. DeepSpeed swaps
        # those for its own.
        self._waiting = weakref.WeakKeyDictionary[Optimizer, set[int]]()
        self._stop_listening: Callable[[], None] | None = None
        self._search: Search | None = None
        self._backwards = 0
        self._is_busy = False

    def note_optimizer(self, _: object, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        if not self._runs.is_left_alone:
            ids = self._waiting.setdefault(optimizer, set())
            ids.update(map(id, optimizer.param_groups[-1]["params"]))
            self._runs.obstacle = "the program made an optimizer, but never ran its model to train"
            if self._search is not None:
                self._search.forget()
            self.listen_to_calls()

    def note_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if torch.compiler.is_compiling():
            return
        self._backwards += 1
        if self._runs.has_found or self._backwards > _BACKWARDS:
            self.stop_counting()
        elif self._backwards == _BACKWARDS:
            self._runs.obstacle = "what the program trains belongs to no `torch.nn.Module`"
            self._searcher().after_backward(loss, _BACKWARDS)
            self.listen_to_calls()

    def listen_to_calls(self) -> None:
        if self._stop_listening is not None:
            return
        original, look = nn.Module.__call__, guarded(self._look)

        @wraps(original)
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                look(module)
            return original(module, *args, **kwargs)

        self._stop_listening = replace(nn.Module, "__call__", call)

    def around_compile(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """A compiled function calls its modules in a graph, where it is too late to hook them."""
        look = guarded(self._look)

        def announced(compiled: Any) -> Any:
            if isinstance(compiled, nn.Module | type):
                return compiled

            @wraps(compiled)
            def call(*args: Any, **kwargs: Any) -> Any:
                if not torch.compiler.is_compiling() and self._stop_listening is not None:
                    look(None)
                return compiled(*args, **kwargs)

            return call

        @wraps(original)
        def compile(model: Any = None, **options: Any) -> Any:
            if model is None:
                return lambda given: compile(given, **options)
            # Torch compiles functions of its own, and modules' methods.
            is_programs = not str(getattr(model, "__module__", "")).startswith("torch")
            compiled = original(model, **options)
            return announced(compiled) if is_programs else compiled

        return compile

    def _look(self, module: nn.Module | None) -> None:
        """None stands for a compiled function, which may call any module."""
        if self._is_busy or self._stop_listening is None:
            return
        self._is_busy, is_done = True, True
        try:
            is_done = self._runs.is_left_alone or self._searcher().before_call(module)
        finally:
            self._is_busy = False
            if self._runs.has_found:
                self.stop_counting()
            if is_done and self._stop_listening is not None:
                self._stop_listening()
                self._stop_listening = None

    def _searcher(self) -> "Search":
        if self._search is None:
            from layerwatch._launcher.search import Search

            self._search = Search(self._runs, self._waiting)
        return self._search
