"""What the benchmarks share: a live server, and confidence intervals."""

import platform
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from layerwatch._transport import local_server


def start_server(
    folder: Path, store: str
) -> tuple[subprocess.Popen[bytes], local_server.LocalServer]:
    """All of its data lies in `folder / "data"`, unless `store` names another place."""
    store = f"chdb://{folder}/data/chdb" if store == "chdb" else store
    return local_server.start(folder / "data", folder / "log", ports=(0, 0), store=store)


@contextmanager
def live_server(
    store: str = "duckdb",
) -> Iterator[tuple[local_server.LocalServer, subprocess.Popen[bytes]]]:
    with tempfile.TemporaryDirectory() as name:
        process, server = start_server(Path(name), store)
        try:
            yield server, process
        finally:
            process.terminate()
            process.wait()


def machine(device: str) -> str:
    hardware = torch.cuda.get_device_name() if device == "cuda" else _processor()
    return f"{hardware}, torch {torch.__version__}, {torch.get_num_threads()} torch thread(s)"


def _processor() -> str:
    described = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", described.read_text()) if described.exists() else None
    return named[1] if named else platform.machine()


def added(watched: Sequence[float], bare: Sequence[float]) -> dict[str, float]:
    """The share of time added over all rounds, with a 95% interval from resampling the pairs."""
    pairs = np.array([watched, bare])
    draws = np.random.default_rng(0).integers(len(bare), size=(10_000, len(bare)))
    totals = pairs[:, draws].sum(axis=2)
    low, high = np.percentile(totals[0] / totals[1] - 1, [2.5, 97.5])
    return {"added": sum(watched) / sum(bare) - 1, "low": float(low), "high": float(high)}
