"""What hooks cost a TransformerEncoder in validation, by turning off its fast path."""

import argparse
import copy
import time

import torch
from torch import nn

import layerwatch
from benchmarks import harness
from layerwatch._hooks.parking import Parking


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--without-parking", action="store_true", help="leave idle hooks on")
    if parser.parse_args().without_parking:
        Parking.begin_pass = lambda *_: None
    torch.set_num_threads(1)
    bare = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True), 4
    ).eval()
    watched, x = copy.deepcopy(bare), torch.randn(8, 128, 256)
    optimizer = torch.optim.SGD(watched.parameters())
    times = {bare: [], watched: []}
    with (
        harness.live_server() as (server, _),
        layerwatch.watch(watched, optimizer, server=server.ingest),
        torch.inference_mode(),
    ):
        for _ in range(110):
            for model, own in times.items():
                started = time.perf_counter()
                model(x)
                own.append(time.perf_counter() - started)
    share = harness.added(times[watched][10:], times[bare][10:])
    print(harness.machine("cpu"))
    print(f"validation: {share['added']:+.1%} ({share['low']:+.1%} to {share['high']:+.1%})")


if __name__ == "__main__":
    main()
