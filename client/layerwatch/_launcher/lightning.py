"""Gives each Lightning trainer the callback, unless the program has done so."""

from types import ModuleType
from typing import Any

from layerwatch._launcher.callbacks import launched
from layerwatch._launcher.patches import before
from layerwatch._launcher.runs import Runs


def patch(module: ModuleType, runs: Runs) -> None:
    def add_callback(trainer: Any, *args: Any, **kwargs: Any) -> None:
        from layerwatch.integrations.lightning import LayerwatchCallback

        callbacks = trainer.callbacks
        if not (runs.is_left_alone or any(isinstance(x, LayerwatchCallback) for x in callbacks)):
            # Checkpoints must stay last.
            callbacks.insert(0, launched(LayerwatchCallback, runs))

    before(module.Trainer, "fit", add_callback)
