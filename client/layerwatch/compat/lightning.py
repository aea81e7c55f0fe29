"""Stands in for the data monitors of Lightning Bolts."""

import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from layerwatch._base import arguments
from layerwatch._base.text import nearest
from layerwatch._checks.attachment import Attachment
from layerwatch._hooks.calls import Call
from layerwatch._hooks.walk import named_outputs
from layerwatch._run.run import Run
from layerwatch._torch.tensors import map_nested
from layerwatch.compat._shared import SideRun, finite_values
from layerwatch.integrations._lightning import CALLBACKS

__all__ = ["DataMonitorBase", "ModuleDataMonitor", "TrainingDataMonitor"]


class DataMonitorBase(*CALLBACKS):  # type: ignore[misc]
    """The base of the data monitors. A subclass calls `log_histograms` from any of its hooks."""

    def __init__(
        self, log_every_n_steps: int | None = None, *, server: str | None = None, **options: Any
    ) -> None:
        if log_every_n_steps is not None:
            arguments.whole_number("log_every_n_steps", log_every_n_steps, 1)
        self._every = log_every_n_steps
        self._side_run = SideRun(server, options)
        self._trainer: Any = None
        self._batches = 0
        self._is_due = False

    @property
    def run(self) -> Run | None:
        return self._side_run.run

    def log_histograms(self, batch: Any, group: str = "") -> None:
        """Of each tensor in a nested batch, if this training batch is due."""
        if not self._is_due:
            return
        batch = map_nested(np.ndarray, _as_tensor, batch)
        for key, tensor in (
            [("", batch)] if isinstance(batch, Tensor) else named_outputs(batch, "/")
        ):
            self.log_histogram(
                tensor, "/".join(filter(None, (group, key, str(list(tensor.shape)))))
            )

    def log_histogram(self, tensor: Tensor, name: str) -> None:
        """Override this to log in another way."""
        values = finite_values(tensor)
        for logger in self._trainer.loggers if len(values) else ():
            if _is_a(logger, "TensorBoardLogger"):
                logger.experiment.add_histogram(name, values, self._trainer.global_step)
            elif _is_a(logger, "WandbLogger"):
                histogram = import_module("wandb").Histogram(values.numpy())
                logger.experiment.log({name: histogram}, commit=False)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._trainer = trainer
        is_overridden = type(self).log_histogram is not DataMonitorBase.log_histogram
        if not is_overridden and not any(
            _is_a(logger, "TensorBoardLogger", "WandbLogger") for logger in trainer.loggers
        ):
            said = f"{type(self).__name__} logs no histograms without a TensorBoard or W&B logger"
            warnings.warn(said, stacklevel=1)
        self._side_run.start(
            pl_module,
            optimizer=trainer.optimizers,
            scaler=getattr(trainer.precision_plugin, "scaler", None),
            start_step=trainer.global_step // max(len(trainer.optimizers), 1),
        )

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        # Counted across epochs, so that short ones log too.
        self._batches += 1
        every = self._every or trainer.log_every_n_steps
        self._is_due = bool(every) and self._batches % every == 0

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._is_due = False

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self.on_exception(trainer, pl_module, None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException | None) -> None:
        self._is_due = False
        self._side_run.close(exception)


class ModuleDataMonitor(DataMonitorBase):
    """Logs histograms of the inputs and outputs of the root, of all modules, or of named ones.

    With `server`, the module is also watched, and `options` go to `layerwatch.watch`.
    """

    def __init__(
        self,
        submodules: bool | Sequence[str] | None = None,
        log_every_n_steps: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(log_every_n_steps, **options)
        self._submodules = [submodules] if isinstance(submodules, str) else submodules
        self._attachment: Attachment | None = None
        self._has_seen_a_call = False

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        super().on_train_start(trainer, pl_module)
        self._attachment = attachment = Attachment(pl_module)
        known, wanted = [layer.name for layer in attachment.layers], self._submodules
        names = known if wanted is True else [""] if wanted is None or wanted is False else wanted
        for name in names:
            if name not in known:
                said = f"{name!r} is not a submodule, and is skipped{nearest(name, known)}"
                warnings.warn(said, stacklevel=1)
        names = [name for name in names if name in known]
        attachment.before(names, self._on_call)
        attachment.tap("forward", names, self._on_return)
        attachment.attach()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException | None) -> None:
        attachment, self._attachment = self._attachment, None
        if attachment is not None:
            attachment.detach()
        super().on_exception(trainer, pl_module, exception)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        super().on_train_end(trainer, pl_module)
        if self._batches and not self._has_seen_a_call:
            said = "no monitored module was called: name those that `training_step` calls"
            warnings.warn(said, stacklevel=1)

    def _on_call(self, call: Call) -> None:
        self._has_seen_a_call = True
        group = f"input/{call.layer.name}".removesuffix("/")
        self.log_histograms(call.args[0] if len(call.args) == 1 else call.args, group)
        self.log_histograms(call.kwargs, group)

    def _on_return(self, call: Call) -> None:
        self.log_histograms(call.output, f"output/{call.layer.name}".removesuffix("/"))


class TrainingDataMonitor(DataMonitorBase):
    """Logs histograms of the batch that `training_step` gets."""

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, *args: Any, **kwargs: Any
    ) -> None:
        super().on_train_batch_start(trainer, pl_module)
        self.log_histograms(batch, "training_step")


def _as_tensor(array: np.ndarray[Any, Any]) -> Tensor | None:
    return torch.tensor(array.copy()) if array.dtype.kind in "biuf" else None


def _is_a(logger: object, *names: str) -> bool:
    """By name, since each of Lightning's two packages has its own classes."""
    return any(each.__name__ in names for each in type(logger).__mro__)
