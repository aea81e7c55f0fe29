"""What the adapters have in common."""

import inspect
from typing import Any

from torch import Tensor, nn

from layerwatch._kernels.at_once import measure
from layerwatch._run.run import Run
from layerwatch._run.watch import Beside, watch
from layerwatch._torch.modes import unobtrusive


class SideRun:
    """The run that an adapter starts if it is given `server=`, beside any other of the model."""

    def __init__(self, server: object, options: dict[str, Any]) -> None:
        inspect.signature(watch).bind(None, **options)
        if options and not server:
            raise TypeError(f"`{next(iter(options))}` is an option of a run, which needs `server=`")
        self.run: Run | None = None
        self._options = {"server": server, **options} if server else None

    def start(self, model: nn.Module, **found: Any) -> None:
        if self._options is not None:
            self.run = watch(Beside({"": model}), **found | self._options)

    def close(self, error: BaseException | None = None) -> None:
        if self.run is not None:
            self.run._close(error)


def plain_statistics(tensor: Tensor) -> dict[str, float]:
    """As the older tools have them: one NaN makes them all NaN. Empty without elements."""
    found = measure(tensor)
    if not found.numel:
        return {}
    if found.is_finite:
        moments = {"mean": found.mean, "min": found.min, "max": found.max}
        return moments | {"l2_norm": found.l2, "std": found.std}
    with unobtrusive():
        values = tensor.detach().cpu().to_dense().double()
        moments = {"mean": values.mean(), "min": values.min(), "max": values.max()}  # type: ignore[dict-item]
        spreads = {"l2_norm": values.norm(), "std": float("nan")}
    return {name: float(value) for name, value in (moments | spreads).items()}


def finite_values(tensor: Tensor) -> Tensor:
    """What the histograms of TensorBoard and W&B can take."""
    values = tensor.detach().cpu().to_dense()
    values = values.abs().double() if values.is_complex() else values.double()
    return values[values.isfinite()]


class Average:
    """The mean of the values added so far."""

    def __init__(self) -> None:
        self.count = 0
        self._total = 0.0

    def add(self, value: float) -> None:
        self.count += 1
        self._total += value

    @property
    def value(self) -> float:
        return self._total / self.count if self.count else float("nan")
