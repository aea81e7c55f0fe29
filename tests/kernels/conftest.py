import os

import pytest
import torch

from layerwatch._kernels.cpu import NumbaKernel
from layerwatch._kernels.portable import TorchKernel


def _triton(device):
    from layerwatch._kernels.gpu import TritonKernel

    return TritonKernel(device)


_KERNELS = {"numba": lambda device: NumbaKernel(), "torch": TorchKernel, "triton": _triton}

# Triton reads this variable as it is imported, so its interpreter needs a process of its own.
if os.environ.get("TRITON_INTERPRET") == "1":
    _CASES = ["triton-cpu"]
else:
    _ON_GPU = [
        pytest.param(f"{name}-cuda:0", marks=pytest.mark.gpu) for name in ("triton", "torch")
    ]
    _CASES = ["numba-cpu", "torch-cpu", *_ON_GPU]


@pytest.fixture(scope="module", params=_CASES)
def case(request):
    return request.param


@pytest.fixture(scope="module")
def device(case):
    return torch.device(case.split("-")[1])


@pytest.fixture(scope="module")
def kernel(case, device):
    return _KERNELS[case.split("-")[0]](device)
