"""What real training runs take on disk, with the default settings and nothing replayed.

python -m benchmarks.disk [--steps 2000] [--only records|boundaries]
"""

import argparse
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.nn import functional

import layerwatch
from benchmarks import load, recording
from benchmarks.detection import data
from benchmarks.workloads import WORKLOADS
from layerwatch._transport import local_server


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--only", choices=["records", "boundaries"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if options.only != "boundaries":
            _of_a_record(Path(name), options.steps)
        if options.only != "records":
            _of_boundaries(Path(name), options.steps)


@contextmanager
def _server(folder: Path) -> Iterator[local_server.LocalServer]:
    process, server = local_server.start(folder, folder.with_suffix(".log"), ports=(0, 0))
    try:
        yield server
    finally:
        process.terminate()
        process.wait()


def _of_a_record(scratch: Path, steps: int) -> None:
    with _server(scratch / "records") as server:
        run = recording.train(steps, server.ingest)
        records = len(layerwatch.Client(server.url).frames.records(run))
    size = load.folder_bytes(scratch / "records")
    print(f"{records:,} records in a folder of {size:,} bytes: {size / records:.1f} each")


def _of_boundaries(scratch: Path, steps: int) -> None:
    """The same training of the GPT-2 on text, with the flight recorder and without."""
    sizes = {}
    for name in ("empty", "with", "without"):
        with _server(scratch / name) as server:
            if name != "empty":
                _train_gpt2(steps, server.ingest, boundaries=name == "with")
        sizes[name] = load.folder_bytes(scratch / name)
    full, bare = (sizes[name] - sizes["empty"] for name in ("with", "without"))
    print(f"GPT-2: {full:,} bytes with boundaries and {bare:,} without: {full / bare - 1:+.1%}")


def _train_gpt2(steps: int, server: str, boundaries: bool) -> None:
    torch.manual_seed(0)
    model, (tokens, targets) = WORKLOADS["cpu"]["gpt2"]().model, data.text(None)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-4)
    with layerwatch.watch(model, optimizer, server=server, boundaries=boundaries) as run:
        for _ in range(steps):
            rows = torch.randint(len(tokens), (8,))
            logits = model(tokens[rows]).logits
            loss = functional.cross_entropy(logits.flatten(0, 1), targets[rows].flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.log(loss=loss)


if __name__ == "__main__":
    main()
