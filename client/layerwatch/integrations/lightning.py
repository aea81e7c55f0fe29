"""layerwatch for Lightning, under either of its names."""

from typing import Any

from torch import Tensor, nn

import layerwatch
from layerwatch.integrations import _lightning, _shared

__all__ = ["LayerwatchCallback"]


class LayerwatchCallback(*_lightning.CALLBACKS):  # type: ignore[misc]
    """Watches the module during `fit`, and logs what the module logs.

    Keyword arguments go to `layerwatch.watch`. Checkpoints hold the run's id, so a training that
    resumes from one continues its run. `run` is the `Run`, once training has begun.

    With `stop_on`, an alert of that severity or worse stops all ranks at the same step.
    """

    def __init__(self, **options: Any) -> None:
        self.run: layerwatch.Run | None = None
        self._options = _shared.checked(options)
        self._id: str | None = None
        self._fitting: layerwatch.Run | None = None
        self._logged: dict[str, Tensor] = {}
        self._calls_forward: bool | None = None
        self._step = 0

    def state_dict(self) -> dict[str, Any]:
        return {"id": self._id}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._id = state_dict["id"]

    def on_sanity_check_start(self, trainer: Any, module: Any) -> None:
        self.on_train_start(trainer, module)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if self._fitting is not None:
            return
        settings = ("max_epochs", "max_steps", "accumulate_grad_batches", "precision")
        found = {
            # Lightning counts each optimizer's steps.
            "start_step": trainer.global_step // max(len(trainer.optimizers), 1),
            "id": _shared.resumed_id(self._id if trainer.global_step else None),
            "scaler": getattr(trainer.precision_plugin, "scaler", None),
            "config": {**module.hparams, "trainer": {s: getattr(trainer, s) for s in settings}},
        }
        run = layerwatch.watch(module, trainer.optimizers, **found | self._options)
        self.run = self._fitting = run
        self._id, self._logged = run.id, dict(trainer.callback_metrics)
        self._calls_forward = None if _defines_forward(module) else False

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        # A `training_step` that calls only submodules would leave the model without inputs.
        if self._fitting is not None and self._calls_forward is False:
            self._fitting._capture.announce_inputs({"batch": batch})

    def on_train_batch_end(self, trainer: Any, module: Any, *batch: Any) -> None:
        if self._fitting is not None and self._calls_forward is None:
            self._calls_forward = self._fitting._capture.has_trained_through_root
        self._log(trainer)
        run, has_stepped = self._fitting, trainer.global_step != self._step
        self._step = trainer.global_step
        if (
            run is not None
            and has_stepped
            and _shared.is_time_to_agree(
                self._options, self._step // max(len(trainer.optimizers), 1)
            )
        ):
            trainer.should_stop |= trainer.strategy.reduce_boolean_decision(
                run.should_stop, all=False
            )

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        self._log(trainer)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._log(trainer)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._log(trainer)

    def on_fit_end(self, trainer: Any, module: Any) -> None:
        self.on_exception(trainer, module, None)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException | None) -> None:
        run, self._fitting, self._logged = self._fitting, None, {}
        if run is not None:
            run._close(exception)

    def _log(self, trainer: Any) -> None:
        """Lightning keeps each metric's last value for ever. A new one has new memory."""
        if self._fitting is None or trainer.sanity_checking:
            return
        known, self._logged = self._logged, dict(trainer.callback_metrics)
        fresh = {
            name: value
            for name, value in self._logged.items()
            if name not in known or known[name].data_ptr() != value.data_ptr()
        }
        if fresh:
            self._fitting.log(fresh)


def _defines_forward(module: nn.Module) -> bool:
    return type(module).forward.__qualname__ != "LightningModule.forward"
