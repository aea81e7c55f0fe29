"""Gives each Transformers trainer the callback, unless the program has done so."""

from types import ModuleType
from typing import Any

from layerwatch._launcher.callbacks import launched
from layerwatch._launcher.patches import before
from layerwatch._launcher.runs import Runs


def patch(module: ModuleType, runs: Runs) -> None:
    def add_callback(trainer: Any, *args: Any, **kwargs: Any) -> None:
        from layerwatch.integrations.transformers import LayerwatchCallback

        callbacks = trainer.callback_handler.callbacks
        if not (runs.is_left_alone or any(isinstance(x, LayerwatchCallback) for x in callbacks)):
            trainer.add_callback(launched(LayerwatchCallback, runs))

    before(module.Trainer, "train", add_callback)
