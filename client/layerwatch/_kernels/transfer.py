"""Copies between host and device that neither the training thread nor the sender waits for."""

from collections.abc import Sequence

import torch
from torch import Tensor

from layerwatch._kernels.isolation import isolated
from layerwatch_proto.parts import Array


def to_device(values: Array, device: torch.device) -> Tensor:
    with isolated():
        tensor = torch.from_numpy(values)
        if device.type == "cuda":
            with torch.cuda.device(device):
                tensor = tensor.pin_memory()
        return tensor.to(device, non_blocking=True)


class Download:
    """Host copies of tensors of one device, which fill in stream order.

    The last copy sets a flag in host memory. Polling that takes no call to the driver, whereas
    querying an event from another thread would break a CUDA graph capture.
    """

    def __init__(self, tensors: Sequence[Tensor], device: torch.device) -> None:
        self.is_from_device = device.type != "cpu"
        self._flag: Array | None = None
        with isolated():
            self.arrays: list[Array] = [
                tensor.to("cpu", non_blocking=True).numpy() for tensor in tensors
            ]
            if self.is_from_device:
                pinned = device.type == "cuda"
                flag = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=pinned)
                flag.copy_(torch.ones(1, dtype=torch.int32, device=device), non_blocking=True)
                self._flag = flag.numpy()

    def ready(self) -> bool:
        return self._flag is None or bool(self._flag[0])
