"""Makes a trainer's callback begin its run as the launcher does."""

from typing import TYPE_CHECKING, Any

from layerwatch._launcher.runs import Runs

if TYPE_CHECKING:
    from layerwatch import Run

# What the callback itself acts on. `watch` gets all options from the launcher.
_OF_CALLBACKS = ("stop_on", "every", "label_column")


def launched(callback_class: type, runs: Runs) -> Any:
    callback = callback_class(**{k: v for k, v in runs.options.items() if k in _OF_CALLBACKS})
    callback._watch = _watch
    return callback


def _watch(model: Any, optimizer: Any, options: dict[str, Any]) -> "Run | None":
    """It finds the launcher by itself, since Lightning may pickle it for another process."""
    runs = Runs.of_process
    if runs is None or runs.is_left_alone:
        return None
    run = runs.begin(model, optimizer, options, f"{type(model).__name__} under its trainer")
    if run is not None:
        run._awaits_trainer = runs.is_trainers = True
    return run
