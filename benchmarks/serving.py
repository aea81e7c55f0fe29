"""What `mode="serve"` adds to a call with one 3x224x224 image, or one row of 100 columns.

The model does next to nothing, so that its own jitter hides nothing, but it has 512 hidden features
and a head. Each watched call is paired with a bare one, and the figures are percentiles of the
difference.
"""

import argparse
import random
import time

import numpy as np
import psutil
import torch
from torch import nn

import layerwatch
from benchmarks import harness


class Small(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.head = nn.Linear(16, 512), nn.Linear(512, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.hidden(x.flatten(1)[:, :16]).relu())


def added_microseconds(server: str, requests: torch.Tensor, calls: int) -> np.ndarray:
    bare, watched = Small(), Small()
    with layerwatch.watch(watched, mode="serve", server=server) as run, torch.inference_mode():

        def labelled(x: torch.Tensor) -> None:
            with run.label("a request"):
                watched(x)

        times = {bare: [], labelled: []}
        for _ in range(calls):
            # A service has just decoded it, so it lies in a cache.
            request = requests[random.randrange(len(requests))][None].clone()
            for arm in random.sample(list(times), 2):
                started = time.perf_counter()
                arm(request)
                times[arm].append(time.perf_counter() - started)
    return 1e6 * (np.array(times[labelled]) - times[bare])


def flat_out(server: str, url: str, calls: int) -> str:
    model, rows, process = nn.Identity(), torch.randn(1000, 1, 100).unbind(), psutil.Process()
    with layerwatch.watch(model, mode="serve", server=server) as run:
        model(rows[0])
        run.flush()
        first = most = process.memory_info().rss
        started = time.perf_counter()
        for number in range(calls):
            model(rows[number % len(rows)])
            most = most if number % 500 else max(most, process.memory_info().rss)
        rate = calls / (time.perf_counter() - started)
    dropped = sum(layerwatch.Client(url).run(run.id)["dropped"].values())
    return f"{rate:,.0f} calls a second, {dropped} dropped, {(most - first) >> 20} MiB more memory"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=50_000)
    calls = parser.parse_args().calls
    torch.set_num_threads(1)
    print(harness.machine("cpu"))
    with harness.live_server() as (server, _):
        print(f"nn.Identity: {flat_out(server.ingest, server.url, 4 * calls)}")
        for name, shape in {"an image": (256, 3, 224, 224), "a row": (10_000, 100)}.items():
            added = added_microseconds(server.ingest, torch.randn(shape), calls)
            median, tail = np.percentile(added, [50, 99])
            print(f"{name}: {median:.0f} us added at the median, {tail:.0f} at the 99th percentile")


if __name__ == "__main__":
    main()
