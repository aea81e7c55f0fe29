"""The one collective of layerwatch's, by which all ranks skip a step alike."""

import itertools
import os
import time

import torch
import torch.distributed as dist
from torch import Tensor

from layerwatch._base.notices import Notices
from layerwatch._torch.devices import default_store

# By its first update, a rank has been through a backward pass with the others, so they have called
# `watch` if they ever will. This is for programs whose ranks share no gradients.
_PATIENCE_SECONDS, _POLL_SECONDS = 30.0, 0.02
_ALONE = "`skip_bad_steps` is off, since not every rank has asked for it"
_runs = itertools.count()


class Ranks:
    """A process's place among those that train together."""

    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._count = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
        self._store = default_store() if self._count > 1 else None
        self._do_all_ask: bool | None = None if self._store else True
        if self._store is not None:
            restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
            self._key = f"layerwatch/skip/{restart}/{next(_runs)}"
            self._store.add(self._key, 1)

    def do_all_ask(self) -> bool:
        """A collective that one rank never joins would hang the job. All get the same answer."""
        if self._do_all_ask is None and (store := self._store) is not None:
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while store.add(self._key, 0) < self._count and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            own = "all" if store.add(self._key, 0) >= self._count else "some"
            self._do_all_ask = store.compare_set(f"{self._key}/answer", "", own) == b"all"
            if not self._do_all_ask:
                self._notices.warn("skipping", _ALONE)
        return bool(self._do_all_ask)

    def worst(self, code: Tensor) -> Tensor:
        if self._count == 1:
            return code
        is_elsewhere = code.is_cpu and dist.get_backend() == "nccl"
        shared = code.to(torch.device("cuda") if is_elsewhere else code.device, copy=True)
        dist.all_reduce(shared, dist.ReduceOp.MAX)
        return shared.to(code.device)
