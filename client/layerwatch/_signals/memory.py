"""The memory that the training holds between two steps."""

import psutil
import torch

from layerwatch._base.stopwatch import now
from layerwatch._hooks.layers import LayerTree
from layerwatch._hooks.subscriptions import StepListener, Subscription
from layerwatch._recording.signal_log import SignalLog, Value
from layerwatch._steps.moment import Moment
from layerwatch_proto.signals import HOST_MEMORY, MEMORY

# Reading it takes a call to the system, so quicker steps share a reading.
_FRESH_SECONDS = 0.05


class Memory(StepListener):
    """Records the tensors on the model's GPU, if it has one, and the process's own memory."""

    def __init__(self, log: SignalLog, tree: LayerTree) -> None:
        self._log = log
        self._tree = tree
        self._process = psutil.Process()
        self._device: torch.device | None = None
        self._values: list[Value] = []
        self._read_at = 0.0

    def subscription(self) -> Subscription:
        return Subscription(1, 1, reaches_layers=False, listener=self)

    def step_ended(self, moment: Moment) -> None:
        if now() - self._read_at > _FRESH_SECONDS:
            self._read_at, self._values = now(), self._read()
        self._log.add(moment, *self._values)

    def _read(self) -> list[Value]:
        self._device = device = self._device or self._tree.device()
        info = self._process.memory_info()
        # Pages of files, as of a dataset that is mapped, are the system's to take back.
        own = float(info.rss - getattr(info, "shared", 0))
        if device.type != "cuda":
            return [Value(MEMORY, own)]
        return [Value(MEMORY, float(torch.cuda.memory_allocated(device))), Value(HOST_MEMORY, own)]
