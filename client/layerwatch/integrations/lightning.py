"""layerwatch for Lightning, under either of its names."""

from collections import ChainMap
from contextlib import ExitStack
from typing import Any

from torch import Tensor

import layerwatch
from layerwatch._base.notices import guarded, one_line
from layerwatch.integrations import _lightning, _shared

__all__ = ["LayerwatchCallback"]

_SETTINGS = ("max_epochs", "max_steps", "accumulate_grad_batches", "precision")


class LayerwatchCallback(*_lightning.CALLBACKS):  # type: ignore[misc]
    """Watches the module during `fit`, and logs what the module logs, also in a later `test`.

    Keyword arguments go to `layerwatch.watch`. Checkpoints hold the run's id and step, so a
    training that resumes from one continues its run. `run` is the `Run`, once training has begun.

    With `stop_on`, an alert of that severity or worse stops all ranks at the same step.
    """

    def __init__(self, **options: Any) -> None:
        self.run: layerwatch.Run | None = None
        self._options = _shared.checked(options)
        self._watch: _shared.Watch = _shared.watch_training
        self._id: str | None = None
        self._is_fitting = False
        # A step ends with a batch in which any optimizer steps. Lightning counts each one's steps.
        self._steps = self._global_step = 0
        self._logged: dict[str, object] = {}
        self._logged_by_step: set[str] = set()
        self._labelling = ExitStack()

    def state_dict(self) -> dict[str, Any]:
        run_id = _shared.current_id(self.run) if self.run and self._is_fitting else self._id
        return {"id": run_id, "steps": self._steps, "global_step": self._global_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # A checkpoint that a trial rolls back to is this training's own.
        if not self._is_fitting:
            self._id = state_dict["id"]
            self._steps = state_dict.get("steps", 0)
            self._global_step = state_dict.get("global_step", 0)

    def on_sanity_check_start(self, trainer: Any, module: Any) -> None:
        self.on_train_start(trainer, module)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if self._is_fitting:
            return
        if not trainer.global_step or self._global_step != trainer.global_step:
            self._steps = trainer.global_step // max(len(trainer.optimizers), 1)
        settings = {name: getattr(trainer, name) for name in _SETTINGS}
        found = {
            "start_step": self._steps,
            "id": _shared.resumed_id(self._id if trainer.global_step else None),
            "scaler": getattr(trainer.precision_plugin, "scaler", None),
            "config": ChainMap({"trainer": settings}, module.hparams),
        }
        self.run = run = self._watch(module, trainer.optimizers, found | self._options)
        if run is None:
            return
        if (loop := run._capture.loop) is not None:
            # A tuner takes the callbacks away for its trials, and then rolls those back.
            loop.is_paused = lambda: self not in trainer.callbacks
        self._metrics = _shared.TrainerMetrics(run)
        self._steps, self._global_step = run.step, trainer.global_step
        self._is_fitting, self._logged = True, dict(trainer.callback_metrics)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        # The last epoch's metrics are complete only after every `on_train_epoch_end`.
        self._log(trainer)

    @guarded
    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, *place: Any) -> None:
        self._log(trainer)
        self._global_step = trainer.global_step
        if self.run is not None and self._is_fitting:
            self.run.set_step(self._steps)
            self._label(self.run, batch)

    def on_train_batch_end(self, trainer: Any, module: Any, *batch: Any) -> None:
        self._labelling.close()
        self._log(trainer, is_of_batch=True)
        if self.run is None or self._global_step == trainer.global_step:
            return
        self._steps, self._global_step = self._steps + 1, trainer.global_step
        if _shared.is_time_to_agree(self._options, self._steps):
            agree = trainer.strategy.reduce_boolean_decision
            trainer.should_stop |= agree(self.run.should_stop, all=False)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        self._log(trainer)

    def on_test_end(self, trainer: Any, module: Any) -> None:
        self._log(trainer)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._log(trainer)

    @guarded
    def on_fit_end(self, trainer: Any, module: Any) -> None:
        was_fitting, self._is_fitting = self._is_fitting, False
        if self.run is not None and was_fitting:
            self.run._finish()
            self._id = _shared.current_id(self.run)

    @guarded
    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._labelling.close()
        was_fitting, self._is_fitting = self._is_fitting, False
        if self.run is not None and was_fitting:
            self.run._close(exception)
            self._id = _shared.current_id(self.run)

    def _label(self, run: layerwatch.Run, batch: Any) -> None:
        self._labelling.close()
        if (column := self._options.get("label_column")) is None:
            return
        try:
            labels = batch[column]
        except (LookupError, TypeError):
            said = f"`label_column`: the batch has no {column!r}, so rows have no labels"
            run._notices.warn("labels", one_line(said), about=str(column))
        else:
            self._labelling.enter_context(run.label(labels))

    @guarded
    def _log(self, trainer: Any, is_of_batch: bool = False) -> None:
        """Lightning keeps each metric's last value for ever, so only new ones are logged."""
        if self.run is None or self.run._is_closed:
            return
        known, self._logged = self._logged, dict(trainer.callback_metrics)
        fresh = {n: value for n, value in self._logged.items() if _is_new(value, known.get(n))}
        # A metric that is logged by step and by epoch has a suffix for each, and under its bare
        # name whichever came last.
        if is_of_batch:
            self._logged_by_step.update(name for name in fresh if f"{name}_step" in fresh)
        else:
            means = {name for name in self._logged_by_step if f"{name}_step" not in fresh}
            fresh = {name: value for name, value in fresh.items() if name not in means}
        if fresh and not trainer.sanity_checking:
            self._metrics.log(fresh)


def _is_new(value: object, known: object) -> bool:
    """Lightning wraps the same memory anew each time that it is asked."""
    if isinstance(value, Tensor) and isinstance(known, Tensor):
        return value.data_ptr() != known.data_ptr()
    return value is not known
