"""Torch's threads, its CUDA streams, and the store through which ranks talk."""

import ctypes
from functools import cache
from typing import Any

import torch

from layerwatch._torch.private import find


def parallel_for_address() -> int:
    """Of the C function that runs work on torch's threads. Raises where there is none."""
    function = ctypes.CDLL(torch._C.__file__).torch_parallel_for
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def current_stream(index: int) -> int:
    """A number that stands for the current stream of this CUDA device."""
    return int(_stream_getter()(index))


def default_store() -> Any:
    """That of the default process group, or None if this torch does not show it."""
    name = "torch.distributed.distributed_c10d:_get_default_store"
    return find(name, "agreeing on a run's id among ranks", lambda: None)()


@cache
def _stream_getter() -> Any:
    """Only builds for CUDA have it, so it is looked up on first use."""
    return find(
        "torch:_C._cuda_getCurrentRawStream",
        "the quick way to a CUDA stream",
        lambda index: torch.cuda.current_stream(index).cuda_stream,
    )
