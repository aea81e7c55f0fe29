"""What `mode="serve"` adds to a call with one 3x224x224 image.

The model does next to nothing, so that its own jitter hides nothing. Each watched call is paired
with a bare one, and the figures are percentiles of the difference.
"""

import argparse
import random
import time

import numpy as np
import torch
from torch import nn

import layerwatch
from benchmarks import harness


class FirstThousand(nn.Module):
    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return image.flatten(1)[:, :1000] * 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=50_000)
    calls = parser.parse_args().calls
    torch.set_num_threads(1)
    bare, watched, image = FirstThousand(), FirstThousand(), torch.randn(1, 3, 224, 224)
    with (
        harness.live_server() as (server, _),
        layerwatch.watch(watched, mode="serve", server=server.ingest) as run,
        torch.inference_mode(),
    ):

        def labelled(x: torch.Tensor) -> None:
            with run.label("a request"):
                watched(x)

        times = {bare: [], labelled: []}
        for _ in range(calls):
            for arm in random.sample(list(times), 2):
                started = time.perf_counter()
                arm(image)
                times[arm].append(time.perf_counter() - started)
    added = 1e6 * (np.array(times[labelled]) - times[bare])
    median, tail = np.percentile(added, [50, 99])
    print(harness.machine("cpu"))
    print(
        f"{calls} calls: {median:.0f} us added at the median, {tail:.0f} us at the 99th percentile"
    )


if __name__ == "__main__":
    main()
