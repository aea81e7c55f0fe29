"""The fused kernels against the least that a pass over a tensor can cost.

On a CPU that is `torch.sum`. On a GPU it is a device copy, counting the bytes read and written.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from rich.console import Console
from rich.table import Table

from benchmarks import harness
from layerwatch._kernels.choice import kernel_for

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int64)
_MEGABYTES = {"cpu": (64,), "cuda": (64, 2048)}
_CALLS = 10


def seconds(work: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    synchronize()
    started = time.perf_counter()
    for _ in range(_CALLS):
        work()
    synchronize()
    return (time.perf_counter() - started) / _CALLS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=_MEGABYTES, default="cpu")
    on_gpu = parser.parse_args().device == "cuda"
    device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    torch.set_num_threads(1)
    kernel = kernel_for(device)
    ratio = "of a copy's bandwidth" if on_gpu else "time against torch.sum"
    table = Table(
        "dtype", "MB", "GB/s", ratio, title=f"{kernel.name}: {harness.machine(device.type)}"
    )
    for megabytes in _MEGABYTES[device.type]:
        for dtype in (dtype for dtype in _DTYPES if dtype in kernel.dtypes):
            tensor = (torch.randn((megabytes << 20) // dtype.itemsize, device=device) * 9).to(dtype)
            floor = partial(torch.empty_like(tensor).copy_, tensor) if on_gpu else tensor.sum
            scan = partial(kernel.scan, tensor)
            pairs = [(seconds(scan, device), seconds(floor, device)) for _ in range(8)][1:]
            kernel.collect()
            slowdown = statistics.median(ours / least for ours, least in pairs)
            speed = tensor.nbytes / statistics.median(ours for ours, _ in pairs) / 1e9
            shown = f"{1 / (2 * slowdown):.0%}" if on_gpu else f"{slowdown:.1f}x"
            table.add_row(str(dtype).removeprefix("torch."), str(megabytes), f"{speed:.1f}", shown)
    Console(width=100).print(table)


if __name__ == "__main__":
    main()
