"""Copies between host and device that neither the training thread nor the sender waits for."""

import os
import threading
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from layerwatch._torch.modes import isolated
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
    whereas querying an event from another thread would break a CUDA graph capture. Freeing pinned
    memory calls the driver too, so it belongs to `_pinned`, and others get only copies.
    """

    def __init__(self, tensors: Sequence[Tensor], device: torch.device) -> None:
        """The tensors are contiguous, and of the dtypes in `_HOST_DTYPES`."""
        free_spent_downloads()
        self._forms = [(_HOST_DTYPES[each.dtype], each.shape, each.nbytes // 4) for each in tensors]
        self._words: Array | None = None
        self._is_spent = False
        with isolated():
            words = [tensor.view(-1).view(torch.int32) for tensor in tensors]
            joined = torch.cat([*words, torch.ones(1, dtype=torch.int32, device=device)])
            host = allocate_pinned(len(joined), device)
            (received := host.numpy())[-1] = 0
            copy_in_stream(host[:-1], joined[:-1])
            copy_in_stream(host[-1:], joined[-1:])
        with _lock:
            _pinned[self] = received

    def ready(self) -> bool:
        with _lock:
            return self._words is not None or (self in _pinned and bool(_pinned[self][-1]))

    def arrays(self) -> list[Array]:
        """In ordinary memory. Call once it is ready, on any thread."""
        with _lock:
            if self._words is None:
                self._words, self._is_spent = _pinned[self].copy(), True
        found, start = [], 0
        for dtype, shape, words in self._forms:
            found.append(self._words[start : start + words].view(dtype).reshape(shape))
            start += words
        return found

    def discard(self) -> None:
        """Nobody will read it."""
        self._is_spent = True


# The only references to pinned memory, so that no garbage collection frees any, as in a fork.
_pinned: dict[Download, Array] = {}
_lock = threading.RLock()


def free_spent_downloads() -> None:
    """Only the program's own threads may call this."""
    with _lock:
        for download in [each for each in _pinned if each._is_spent]:
            del _pinned[download]


def allocate_pinned(words: int, device: torch.device) -> Tensor:
    return torch.empty(words, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")


def copy_in_stream(target: Tensor, source: Tensor) -> None:
    target.copy_(source, non_blocking=True)


def _after_fork() -> None:
    """A child must never free its parent's pinned memory, and the lock's holder may be gone."""
    global _lock
    _lock = threading.RLock()
    _inherited.extend(_pinned.values())
    _pinned.clear()


_inherited: list[Array] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
