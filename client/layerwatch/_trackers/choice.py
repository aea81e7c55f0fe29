"""The argument `tracker`."""

from typing import Any, get_args

from layerwatch._base.text import require_among
from layerwatch._trackers.mlflow import Mlflow, RunInfo
from layerwatch._trackers.tracker import Tracker
from layerwatch._trackers.wandb import Wandb
from layerwatch_proto.messages import TrackerName


def chosen_trackers(given: object) -> dict[TrackerName, Tracker]:
    """By their names. Raises `TypeError` or `ValueError`."""
    listed = given if isinstance(given, list | tuple) else [] if given is None else [given]
    return dict(map(_named, listed))


def _named(given: Any) -> tuple[TrackerName, Tracker]:
    if isinstance(given, str):
        require_among("tracker", given, get_args(TrackerName))
        return ("wandb", Wandb()) if given == "wandb" else ("mlflow", Mlflow())
    classes = {(each.__module__.partition(".")[0], each.__name__) for each in type(given).__mro__}
    if ("wandb", "Run") in classes:
        return "wandb", Wandb(given)
    if ("mlflow", "Run") in classes:
        return "mlflow", Mlflow(RunInfo(given.info.run_id, given.info.experiment_id))
    # Lightning's, which makes no run the active one.
    if any(name == "MLFlowLogger" for _, name in classes):
        # On other ranks than the first, it has no run.
        run = given.run_id and RunInfo(given.run_id, given.experiment_id)
        return "mlflow", Mlflow(run or None, given.experiment.tracking_uri if run else None)
    raise TypeError(
        f'`tracker` must be "wandb", "mlflow" or a run of either, not {type(given).__name__}'
    )
