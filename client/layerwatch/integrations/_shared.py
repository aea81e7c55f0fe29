"""What the callbacks have in common."""

import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import layerwatch
from layerwatch._base.arguments import job_id
from layerwatch_proto.trials import is_derived

# Begins a run. The launcher has its own, which gives None where `watch` would raise.
Watch = Callable[[Any, Any, dict[str, Any]], "layerwatch.Run | None"]


def checked(options: dict[str, Any]) -> dict[str, Any]:
    """A misspelt option raises now, and not once training starts."""
    inspect.signature(layerwatch.watch).bind(None, None, **options)
    return options


def watch_training(model: Any, optimizer: Any, options: dict[str, Any]) -> "layerwatch.Run":
    """The run counts as failed, unless the callback says that training has reached its end."""
    run = layerwatch.watch(model, optimizer, **options)
    run._awaits_trainer = True
    return run


def resumed_id(saved: str | None) -> str | None:
    """The job's own id outranks the one in a checkpoint, unless that is one of its trials'."""
    own = job_id()
    return saved if own is None or (saved is not None and is_derived(saved, own)) else None


def current_id(run: "layerwatch.Run") -> str:
    """Unlike `run.id`, it never waits."""
    return run._id.current


def is_time_to_agree(options: dict[str, Any], steps_taken: int) -> bool:
    """Asking the other ranks waits for the device, so it is done only if asked for, and seldom."""
    return "stop_on" in options and steps_taken % options.get("every", 10) == 0


class TrainerMetrics:
    """Logs a trainer's metrics, and keeps one from after training apart from the last step's own.

    By then the model may be another, such as the best checkpoint's.
    """

    def __init__(self, run: "layerwatch.Run") -> None:
        self._run, self._step = run, run.step
        self._names: set[str] = set()

    def log(self, values: Mapping[str, Any]) -> None:
        if self._step != self._run.step:
            self._step, self._names = self._run.step, set()
        if self._run._has_ended:
            values = {self._unused(name): value for name, value in values.items()}
        self._names.update(values)
        self._run.log(values)

    def _unused(self, name: str) -> str:
        numbered = (f"final{number}/{name}" for number in itertools.count(2))
        names = itertools.chain([name, f"final/{name}"], numbered)
        return next(each for each in names if each not in self._names)
