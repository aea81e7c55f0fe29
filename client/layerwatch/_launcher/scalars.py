"""Picks up the scalars that the program logs to TensorBoard, W&B or MLflow."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from numbers import Real
from types import FrameType, ModuleType
from typing import Any

from wrapt import register_post_import_hook

from layerwatch._base.notices import guarded
from layerwatch._launcher.patches import after
from layerwatch._launcher.runs import Runs

# What these log, our callbacks have already.
_TRAINERS = (
    "transformers.integrations",
    "lightning.pytorch.trainer.connectors.logger_connector",
    "pytorch_lightning.trainer.connectors.logger_connector",
)
_NOT_THE_PROGRAM = ("layerwatch._trackers", "layerwatch._local", "mlflow.system_metrics")
_DEEPEST = 8


def listen(runs: Runs) -> None:
    for module, patch in {
        "torch.utils.tensorboard.writer": _tensorboard,
        "tensorboardX.writer": _tensorboard,
        "wandb.sdk.wandb_run": _wandb,
        "mlflow.tracking.client": _mlflow,
    }.items():
        register_post_import_hook(guarded(partial(patch, _Log(runs))), module)


class _Log:
    """Logs at the step of the run that is training, whichever step the program has named."""

    def __init__(self, runs: Runs) -> None:
        self._runs = runs

    def __call__(self, values: Mapping[str, Any]) -> None:
        if (run := self._runs.latest) is not None and not _is_known(self._runs.is_trainers):
            run.log(dict(_scalars(values)))


def _tensorboard(log: _Log, module: ModuleType) -> None:
    def one(
        _: object, writer: object, tag: str, scalar_value: Any, *rest: Any, **more: Any
    ) -> None:
        log({tag: scalar_value})

    def several(
        _: object, writer: object, main_tag: str, tag_scalar_dict: Any, *rest: Any, **more: Any
    ) -> None:
        log({main_tag: tag_scalar_dict})

    after(module.SummaryWriter, "add_scalar", one)
    after(module.SummaryWriter, "add_scalars", several)


def _wandb(log: _Log, module: ModuleType) -> None:
    def row(_: object, run: object, data: Mapping[str, Any], *rest: Any, **more: Any) -> None:
        log(data)

    after(module.Run, "log", row)


def _mlflow(log: _Log, module: ModuleType) -> None:
    def one(
        _: object, client: object, run_id: str, key: str, value: Any, *rest: Any, **more: Any
    ) -> None:
        log({key: value})

    def several(
        _: object, client: object, run_id: str, metrics: Sequence[Any] = (), *rest: Any, **more: Any
    ) -> None:
        log({each.key: each.value for each in metrics})

    after(module.MlflowClient, "log_metric", one)
    after(module.MlflowClient, "log_batch", several)


def _scalars(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping) and prefix.count("/") < _DEEPEST:
            yield from _scalars(value, f"{prefix}{key}/")
        elif isinstance(value, Real) or getattr(value, "shape", None) in ((), (1,)):
            yield f"{prefix}{key}", value


def _is_known(has_callback: bool) -> bool:
    senders = _NOT_THE_PROGRAM + _TRAINERS * has_callback
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith(senders):
            return True
        frame = frame.f_back
    return False
