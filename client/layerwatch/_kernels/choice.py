"""Which kernel serves which device."""

from collections.abc import Callable
from importlib.util import find_spec

import torch

from layerwatch._base.notices import one_line, process_notices
from layerwatch._kernels.base import Kernel
from layerwatch._kernels.portable import TorchKernel


def _numba(device: torch.device) -> Kernel:
    if find_spec("numba") is None:
        raise ImportError("numba is missing: install layerwatch's `cpu` extra")
    from layerwatch._kernels.cpu import NumbaKernel

    return NumbaKernel()


def _triton(device: torch.device) -> Kernel:
    if torch.version.hip:
        raise ImportError("the Triton kernel is for NVIDIA GPUs")
    from layerwatch._kernels.gpu import TritonKernel

    return TritonKernel(device)


FUSED: dict[str, Callable[[torch.device], Kernel]] = {"cpu": _numba, "cuda": _triton}


def kernel_for(device: torch.device) -> Kernel:
    if device.type not in FUSED:
        return TorchKernel(device)
    try:
        return FUSED[device.type](device)
    except Exception as error:
        return fall_back(device, error)


def fall_back(device: torch.device, cause: Exception) -> Kernel:
    process_notices.warn(
        f"kernel {device.type}",
        f"using slower, plain torch operations on {device.type} ({one_line(cause)})",
    )
    return TorchKernel(device)
