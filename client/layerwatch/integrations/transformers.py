"""layerwatch for the Transformers `Trainer`."""

import copy
from numbers import Real
from typing import Any

import layerwatch
from layerwatch._base.notices import guarded
from layerwatch.integrations import _shared
from layerwatch_proto import extras as _extras

_extras.require("transformers", __name__)

import torch  # noqa: E402
from accelerate.utils import reduce  # noqa: E402
from transformers import TrainerCallback  # noqa: E402

__all__ = ["LayerwatchCallback"]

_STATE_KEY = "layerwatch"


class LayerwatchCallback(TrainerCallback):
    """Watches the trainer's model, and logs what the trainer logs, also after training.

    Keyword arguments go to `layerwatch.watch`. Checkpoints hold the run's id, so a training that
    resumes from one continues its run. `run` is the `Run`, once training has begun.

    With `stop_on`, an alert of that severity or worse stops all ranks at the same step.
    """

    def __init__(self, **options: Any) -> None:
        self.run: layerwatch.Run | None = None
        self._options = _shared.checked(options)
        self._watch: _shared.Watch = _shared.watch_training
        # From the trainer's count to the run's, which `start_step` may set apart.
        self._offset = 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **context: Any) -> None:
        model = context["model"]
        # After running out of memory, the trainer begins again with a smaller batch.
        if self.run is not None:
            self.run._close_as_replaced()
        used = copy.copy(args)
        if state.train_batch_size:
            used.per_device_train_batch_size = state.train_batch_size // max(args.n_gpu, 1)
        found = {
            "id": _shared.resumed_id(state.stateful_callbacks.get(_STATE_KEY, {}).get("id")),
            "name": args.run_name if args.run_name != args.output_dir else None,
            "start_step": state.global_step,
            "config": {"training": used, "model": getattr(model, "config", None)},
        }
        self.run = self._watch(model, context["optimizer"], found | self._options)
        if self.run is None:
            return
        state.stateful_callbacks[_STATE_KEY] = {"id": _shared.current_id(self.run)}
        self._metrics = _shared.TrainerMetrics(self.run)
        self._offset = self.run.step - state.global_step

    @guarded
    def on_step_begin(self, args: Any, state: Any, control: Any, **context: Any) -> None:
        if self.run is not None:
            self.run.set_step(state.global_step + self._offset)

    def on_step_end(self, args: Any, state: Any, control: Any, **context: Any) -> None:
        if self.run is None:
            return
        # The server may have given the run another id since, and a checkpoint may follow.
        state.stateful_callbacks[_STATE_KEY] = {"id": _shared.current_id(self.run)}
        if _shared.is_time_to_agree(self._options, state.global_step):
            votes = reduce(torch.tensor(float(self.run.should_stop), device=args.device), "sum")
            control.should_training_stop |= bool(votes)

    @guarded
    def on_log(self, args: Any, state: Any, control: Any, **context: Any) -> None:
        # Every rank holds the same values, which the trainer has already reduced.
        if self.run is not None and not self.run._is_closed and state.is_world_process_zero:
            values = context.get("logs") or {}
            self._metrics.log({name: v for name, v in values.items() if isinstance(v, Real)})

    @guarded
    def on_train_end(self, args: Any, state: Any, control: Any, **context: Any) -> None:
        if self.run is not None:
            self.run._finish()
