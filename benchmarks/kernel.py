"""The fused kernels against the least that a pass over a tensor can cost.

On a CPU that is `torch.sum`, and the tensor is the input of a watched model, so its hooks, sketch
and histograms count too. On a GPU it is a device copy, counting the bytes read and written.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from rich.console import Console
from rich.table import Table
from torch import nn

import layerwatch
from benchmarks import harness
from layerwatch._kernels.choice import kernel_for

_DTYPES = (
    *(torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float64),
    *(torch.int64, torch.int32, torch.uint8),
)
_MEGABYTES = {"cpu": (64,), "cuda": (64, 2048)}
_CALLS, _PAIRS = 10, 15

Scan = Callable[[torch.Tensor], object]


class Sink(nn.Module):
    def forward(self, x: torch.Tensor) -> None:
        pass


@contextmanager
def through_watch() -> Iterator[Scan]:
    model = Sink()
    with harness.live_server() as (server, _), layerwatch.watch(model, server=server.ingest) as run:
        yield model
        if len(run.dataframe()) < _CALLS * _PAIRS:
            raise RuntimeError("the input was not measured, so the timing would flatter")


@contextmanager
def directly(device: torch.device) -> Iterator[Scan]:
    kernel = kernel_for(device)
    yield kernel.scan
    kernel.collect().wait()


def seconds(work: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    synchronize()
    started = time.perf_counter()
    for _ in range(_CALLS):
        work()
    synchronize()
    return (time.perf_counter() - started) / _CALLS


def floor_of(tensor: torch.Tensor) -> Callable[[], object]:
    if tensor.is_cuda:
        return partial(torch.empty_like(tensor).copy_, tensor)
    # Torch cannot sum float8, and widens integers. The same bytes as float32 are one plain read.
    is_summed = tensor.is_floating_point() and tensor.itemsize > 1
    return tensor.sum if is_summed else torch.randn(tensor.nbytes // 4).sum


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=_MEGABYTES, default="cpu")
    parser.add_argument("--threads", type=int, default=1, help="torch's, on the CPU")
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    torch.set_num_threads(options.threads)
    ratio = "of a copy's bandwidth" if on_gpu else "time against torch.sum"
    kernel = kernel_for(device)
    title = f"{kernel.name}: {harness.machine(device.type)}"
    table = Table("dtype", "MB", "GB/s", ratio, title=title)
    for megabytes in _MEGABYTES[device.type]:
        for dtype in (each for each in _DTYPES if each in kernel.dtypes):
            noise = torch.randn(64, (megabytes << 14) // dtype.itemsize, device=device)
            tensor = (noise * 9).to(dtype)
            floor = floor_of(tensor)
            with directly(device) if on_gpu else through_watch() as scan:
                works = (partial(scan, tensor), floor)
                pairs = [[seconds(work, device) for work in works] for _ in range(_PAIRS + 1)][1:]
            slowdown = statistics.median(ours / least for ours, least in pairs)
            speed = tensor.nbytes / statistics.median(ours for ours, _ in pairs) / 1e9
            shown = f"{1 / (2 * slowdown):.0%}" if on_gpu else f"{slowdown:.2f}x"
            table.add_row(str(dtype).removeprefix("torch."), str(megabytes), f"{speed:.1f}", shown)
    Console(width=100).print(table)


if __name__ == "__main__":
    main()
