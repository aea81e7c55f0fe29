"""Copies between host and device that neither the training thread nor the sender waits for."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from layerwatch._kernels.isolation import isolated
from layerwatch_proto.parts import Array

_HOST_DTYPES = {torch.float32: np.float32, torch.float64: np.float64, torch.int64: np.int64}


def to_device(values: Array, device: torch.device) -> Tensor:
    with isolated():
        tensor = torch.from_numpy(values)
        if device.type == "cuda":
            with torch.cuda.device(device):
                tensor = tensor.pin_memory()
        return tensor.to(device, non_blocking=True)


class Download:
    """Host copies of tensors of one device, which come in one transfer, in stream order.

    Four more bytes then set a flag in host memory. Polling that takes no call to the driver,
    whereas querying an event from another thread would break a CUDA graph capture.
    """

    def __init__(self, tensors: Sequence[Tensor], device: torch.device) -> None:
        """The tensors are contiguous, and of the dtypes in `_HOST_DTYPES`."""
        self.arrays: list[Array] = []
        with isolated():
            words = [tensor.view(-1).view(torch.int32) for tensor in tensors]
            joined = torch.cat([*words, torch.ones(1, dtype=torch.int32, device=device)])
            pinned = device.type == "cuda"
            host = torch.empty(len(joined), dtype=torch.int32, device="cpu", pin_memory=pinned)
            received = host.numpy()
            received[-1], self._flag = 0, received[-1:]
            host[:-1].copy_(joined[:-1], non_blocking=True)
            host[-1:].copy_(joined[-1:], non_blocking=True)
            start = 0
            for tensor, own in zip(tensors, words, strict=True):
                stretch, start = received[start : start + len(own)], start + len(own)
                self.arrays.append(stretch.view(_HOST_DTYPES[tensor.dtype]).reshape(tensor.shape))

    def ready(self) -> bool:
        return bool(self._flag[0])
