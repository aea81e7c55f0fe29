"""Keeps layerwatch's own tensor operations out of the host's sight."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def isolated() -> Iterator[None]:
    """No autograd, no autocast and no modes: selective checkpointing, for one, counts operators."""
    with (
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch.no_grad(),
    ):
        yield
