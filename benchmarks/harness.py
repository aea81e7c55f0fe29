"""What the benchmarks share: a live server, confidence intervals, and a stopwatch on layerwatch."""

import functools
import platform
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from layerwatch import Run, _local_server
from layerwatch._capture.gradients import GradientHooks
from layerwatch._capture.layer_hooks import LayerHooks
from layerwatch._capture.timeline_of_updates import TimelineOfUpdates

_ENTRY_POINTS = [
    (LayerHooks, "before"),
    (LayerHooks, "after"),
    (GradientHooks, "_on_node"),
    (TimelineOfUpdates, "_before_step"),
    (TimelineOfUpdates, "_after_step"),
    (Run, "log"),
]


@contextmanager
def live_server() -> Iterator[tuple[_local_server.LocalServer, subprocess.Popen[bytes]]]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        process, server = _local_server.start(folder / "data", folder / "log", ports=(0, 0))
        try:
            yield server, process
        finally:
            process.terminate()
            process.wait()


def machine(device: str) -> str:
    hardware = torch.cuda.get_device_name() if device == "cuda" else platform.machine()
    return f"{hardware}, torch {torch.__version__}, {torch.get_num_threads()} torch thread(s)"


def added(watched: Sequence[float], bare: Sequence[float]) -> dict[str, float]:
    """The share of time added over all rounds, with a 95% interval from resampling the pairs."""
    pairs = np.array([watched, bare])
    draws = np.random.default_rng(0).integers(len(bare), size=(10_000, len(bare)))
    totals = pairs[:, draws].sum(axis=2)
    low, high = np.percentile(totals[0] / totals[1] - 1, [2.5, 97.5])
    return {"added": sum(watched) / sum(bare) - 1, "low": float(low), "high": float(high)}


@dataclass
class Stopwatch:
    seconds: float = 0.0

    def timed(self, function: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(function)
        def wrapper(*args: object, **kwargs: object) -> object:
            started = time.perf_counter()
            result = function(*args, **kwargs)
            self.seconds += time.perf_counter() - started
            return result

        return wrapper


@contextmanager
def time_inside_layerwatch() -> Iterator[Stopwatch]:
    """Times the hooks of runs that begin inside the block."""
    stopwatch = Stopwatch()
    with ExitStack() as patches:
        for owner, name in _ENTRY_POINTS:
            timed = stopwatch.timed(getattr(owner, name))
            patches.enter_context(mock.patch.object(owner, name, timed))
        yield stopwatch


def sender_cpu_seconds() -> float:
    senders = [thread for thread in threading.enumerate() if thread.name == "layerwatch-sender"]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(each.ident)) for each in senders)
