"""Times one model in short turns: bare, bare again as a control, and with a tool's hooks on.

Two copies of a model can differ by 5%, through the layout of their memory, so there is only one.
The turns come in shuffled order, so that a machine whose speed drifts slows them alike.
"""

import random
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch
from torch.optim import optimizer as optimizers

import layerwatch
from benchmarks import harness
from benchmarks.workloads import Workload
from layerwatch._transport import sender
from layerwatch._transport.thread import sender_thread

AfterStep = Callable[[torch.Tensor], None]
# Sampling repeats after this many steps, so intervals come from resampling whole cycles.
CYCLE = 10
_ARMS = ("bare", "control", "watched")


@dataclass
class Tool:
    """What a tool does in its turns, besides its hooks."""

    after_step: AfterStep = lambda loss: None
    awake: Callable[[], AbstractContextManager[None]] = nullcontext
    # The seconds that it has counted by its own clocks.
    spent: Callable[[], dict[str, float]] = dict


@contextmanager
def released(workload: Workload) -> Iterator[None]:
    """Every hook on the model, its parameters and its optimizer is off inside the block."""
    owners = [*workload.model.modules(), workload.optimizer]
    tables = [t for each in owners for name, t in vars(each).items() if "_hooks" in name]
    tables += [parameter._backward_hooks for parameter in workload.model.parameters()]
    tables += [optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks]
    saved = [(table, list(table.items())) for table in tables if isinstance(table, dict) and table]
    for table, _ in saved:
        table.clear()
    try:
        yield
    finally:
        for table, items in saved:
            table.update(items)


def seconds_of(workload: Workload, steps: int, tool: Tool) -> float:
    synchronize = torch.cuda.synchronize if workload.on_gpu else lambda: None
    synchronize()
    with tool.awake():
        started = time.perf_counter()
        for _ in range(steps):
            tool.after_step(workload.step())
        synchronize()
        return time.perf_counter() - started


def compare(workload: Workload, tool: Tool, steps: int, turn: int) -> dict[str, float]:
    """The share of time that the tool adds, and that the control seems to, with their intervals."""
    times: dict[str, list[float]] = {name: [] for name in _ARMS}
    before = tool.spent()
    for _ in range(steps // turn):
        for name in random.sample(_ARMS, len(_ARMS)):
            with nullcontext() if name == "watched" else released(workload):
                own = tool if name == "watched" else Tool()
                times[name].append(seconds_of(workload, turn, own))
    width = max(CYCLE // turn, 1) if steps >= 10 * CYCLE else 1
    bare, control, watched = (np.reshape(times[name], (-1, width)).sum(axis=1) for name in _ARMS)
    mean = (bare + control) / 2
    spent = {name: (total - before[name]) / mean.sum() for name, total in tool.spent().items()}
    found = harness.added(watched, mean) | spent | {"step_ms": 1000 * mean.sum() / steps}
    return found | {f"control_{key}": x for key, x in harness.added(control, bare).items()}


@contextmanager
def watched(workload: Workload, every: int = 10, **options: object) -> Iterator[Tool]:
    """A run with a live server. Outside its turns, its sender is held and the server is stopped.

    So all of their work falls in the run's own turns, and none in the others.
    """
    thread, gate = sender_thread(), threading.Lock()
    sleep, is_holding = thread._sleep, False

    def gated_sleep(seconds: float) -> None:
        """The sender holds the gate whenever it is not asleep."""
        nonlocal is_holding
        if is_holding:
            is_holding = False
            gate.release()
        sleep(seconds)
        is_holding = gate.acquire()

    def wake() -> None:
        process.send_signal(signal.SIGCONT)
        gate.release()

    def rest() -> None:
        gate.acquire()
        process.send_signal(signal.SIGSTOP)

    @contextmanager
    def awake() -> Iterator[None]:
        wake()
        try:
            yield
        finally:
            rest()

    def spent() -> dict[str, float]:
        return {"in_hooks": run._capture.stopwatch.seconds, "in_sender": run._sender.seconds}

    with (
        harness.live_server() as (server, process),
        # The run has one turn in three, and builds as often for each step as it would alone.
        mock.patch.object(sender, "_BUILD_SECONDS", len(_ARMS) * sender._BUILD_SECONDS),
        mock.patch("layerwatch._transport.stream._SPOOL_CONNECTED_SECONDS", 60.0),
        mock.patch.object(thread, "_sleep", gated_sleep),
        layerwatch.watch(
            workload.model, workload.optimizer, server=server.ingest, every=every, **options
        ) as run,
    ):
        # Step 0 describes the model.
        run.log(loss=workload.step())
        run.flush()
        rest()
        try:
            yield Tool(lambda loss: run.log(loss=loss), awake, spent)
        finally:
            wake()
        _require_records(run, server.url, every, options)


def _require_records(run: layerwatch.Run, url: str, every: int, options: dict) -> None:
    if not run.flush():
        raise RuntimeError("the server did not store the run")
    with layerwatch.Client(url) as client:
        kind, last_sampled = options.get("kinds", ["grad_output"])[0], run.step - run.step % every
        if len(client.records(run.id, kind=kind, min_step=last_sampled)) < 2:
            raise RuntimeError("the layers did not report, so the timing would flatter")
        if every > 1 and len(client.records(run.id, kind=kind, min_step=last_sampled + 1)):
            raise RuntimeError("an alert made the run sample densely, so the timing would mislead")
