"""A stand-in for a GPU, so that the client's path for one runs on any machine.

As on a GPU, results come later, and only by a download into pinned memory, which must be freed by
the program's own thread.
"""

import threading
import weakref

import torch

from layerwatch._kernels import choice, transfer
from layerwatch._kernels.portable import TorchKernel


class _DeferredKernel(TorchKernel):
    name = "stand-in"

    def __init__(self, device):
        super().__init__(device)
        self.is_deferred = True


class StandInDevice:
    """It takes the CPU's place. While `is_busy`, its copies wait for `catch_up`."""

    def __init__(self, monkeypatch):
        self.is_busy = False
        self.kernels = weakref.WeakSet()
        self.downloads = 0
        # The names of the threads that freed pinned memory, and of those that did any work.
        self.freed_by, self.used_by = [], set()
        self._copies = []
        monkeypatch.setitem(choice.FUSED, "cpu", self._new_kernel)
        monkeypatch.setattr(transfer, "allocate_pinned", self._allocate)
        monkeypatch.setattr(transfer, "copy_in_stream", self._copy)
        for name in ("scan", "collect"):
            monkeypatch.setattr(_DeferredKernel, name, self._noted(getattr(TorchKernel, name)))

    def catch_up(self):
        copies, self._copies = self._copies, []
        for target, source in copies:
            target.copy_(source)

    def _new_kernel(self, device):
        self.kernels.add(kernel := _DeferredKernel(device))
        return kernel

    def _allocate(self, words, device):
        # What was there before must never be taken for results.
        memory = torch.full((words,), -1, dtype=torch.int32).numpy()
        weakref.finalize(memory, lambda: self.freed_by.append(threading.current_thread().name))
        self.downloads += 1
        return torch.from_numpy(memory)

    def _copy(self, target, source):
        self._copies.append((target, source))
        if not self.is_busy:
            self.catch_up()

    def _noted(self, method):
        def noted(*arguments):
            self.used_by.add(threading.current_thread().name)
            return method(*arguments)

        return noted
