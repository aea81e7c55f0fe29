"""What watching adds to a training step, beside other tools.

Each arm trains its own copy of the model. The arms take short turns in shuffled order, so that a
machine whose speed drifts slows them alike. Outside an arm's turns its sender thread is held and
its server is stopped, so nothing of layerwatch is active in the bare arm, and all of its work
falls in its own. Totals cover whole rounds of 100 steps, and so whole cycles of sampling and of
histograms.
"""

import argparse
import json
import random
import signal
import tempfile
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table

import layerwatch
from benchmarks import harness
from benchmarks.peers import PEERS, AfterStep
from benchmarks.workloads import WORKLOADS, Workload
from layerwatch import checks

DEFAULTS, EVERY_STEP = "layerwatch, defaults", "layerwatch, every step"
_SAMPLING = {DEFAULTS: {}, EVERY_STEP: {"every": 1}}
_CHECKS = {
    "defaults and the finite check": {"checks": checks.finite()},
    "defaults and the NaN guard": {"checks": checks.nan_guard()},
}
_CYCLE, _ROUND = 10, 100
_PEER_TURNS = 12


@dataclass
class Arm:
    workload: Workload
    after_step: AfterStep = lambda loss: None
    awake: Callable[[], AbstractContextManager[None]] = nullcontext
    # The seconds that the run has counted in its hooks, and on its sender's CPU clock.
    spent: Callable[[], dict[str, float]] = dict

    def seconds(self, steps: int) -> float:
        synchronize = torch.cuda.synchronize if self.workload.on_gpu else lambda: None
        synchronize()
        started = time.perf_counter()
        with self.awake():
            for _ in range(steps):
                self.after_step(self.workload.step())
            synchronize()
        return time.perf_counter() - started


@contextmanager
def watched(workload: Workload, every: int = 10, **options: object) -> Iterator[Arm]:
    with (
        harness.live_server() as (server, process),
        layerwatch.watch(
            workload.model, workload.optimizer, server=server.ingest, every=every, **options
        ) as run,
    ):
        gate, wait = threading.Lock(), run._sender._wait
        is_holding = False

        def gated_wait(seconds: float) -> None:
            """The sender holds the gate whenever it is not waiting."""
            nonlocal is_holding
            if is_holding:
                gate.release()
            wait(seconds)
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
            clock = time.pthread_getcpuclockid(run._sender._thread.ident)
            hooks = run._timeline.stopwatch.seconds
            return {"in_hooks": hooks, "in_sender": time.clock_gettime(clock)}

        with mock.patch.object(run._sender, "_wait", gated_wait):
            # Step 0 describes the model.
            run.log(loss=workload.step())
            run.flush()
            rest()
            try:
                yield Arm(workload, lambda loss: run.log(loss=loss), awake, spent)
            finally:
                wake()
            if not run.flush():
                raise RuntimeError("the server did not store the run")
            last_sampled = run.step - run.step % every
            with layerwatch.Client(server.url) as client:
                kind = options.get("kinds", ["grad_output"])[0]
                reported = client.records(run.id, kind=kind, min_step=last_sampled)
            if len(reported) < 2:
                raise RuntimeError("the layers did not report, so the timing would flatter")


def take_turns(arms: dict[str, Arm], turns: int, steps: int) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in arms}
    for _ in range(turns):
        for name in random.sample(list(arms), len(arms)):
            times[name].append(arms[name].seconds(steps))
    return times


def waits_for_device(arm: Arm) -> int:
    """How often torch reports one over a whole round."""
    with warnings.catch_warnings(record=True) as caught, arm.awake():
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            for _ in range(_ROUND):
                arm.after_step(arm.workload.step())
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("synchronizing CUDA operation" in str(each.message) for each in caught)


def measure(build: Callable[[], Workload], options: argparse.Namespace) -> dict:
    def warmed() -> Arm:
        arm = Arm(build())
        arm.seconds(3)
        return arm

    probe = warmed()
    # A GPU needs several steps for the host to run ahead, and a short step for the caches to fill.
    turn = _CYCLE if probe.workload.on_gpu or probe.seconds(1) < 0.05 else 1
    settings = _SAMPLING | (_CHECKS if options.checks else {})
    cycles: dict[str, list[float]] = {name: [] for name in ("bare", *settings)}
    inside: dict[str, Counter[str]] = {name: Counter() for name in settings}
    rounds = range(options.rounds)
    for number in track(rounds, "rounds", console=Console(stderr=True), transient=True):
        with ExitStack() as stack:
            arms = {"bare": warmed()}
            for name, own in settings.items():
                arms[name] = stack.enter_context(watched(warmed().workload, **own))
                inside[name].subtract(arms[name].spent())
            for name, times in take_turns(arms, _ROUND // turn, turn).items():
                cycles[name] += np.reshape(times, (-1, _CYCLE // turn)).sum(axis=1).tolist()
            for name in settings:
                inside[name].update(arms[name].spent())
            if probe.workload.on_gpu and number == rounds[-1]:
                waits = {name: waits_for_device(arms[name]) for name in ("bare", *_SAMPLING)}
    results = {
        name: harness.added(cycles[name], cycles["bare"])
        | {part: seconds / sum(cycles["bare"]) for part, seconds in inside[name].items()}
        for name in settings
    }
    for name in _SAMPLING if probe.workload.on_gpu else ():
        results[name]["added_waits"] = waits[name] - waits["bare"]
    for name in options.peers:
        workload = warmed().workload
        with (
            tempfile.TemporaryDirectory() as folder,
            PEERS[name](workload.model, Path(folder)) as after,
        ):
            times = take_turns({"bare": probe, name: Arm(workload, after)}, _PEER_TURNS + 1, turn)
        results[name] = harness.added(times[name][1:], times["bare"][1:])
    return {"step_ms": 1000 * np.mean(cycles["bare"]) / _CYCLE, "arms": results}


def report(model: str, result: dict) -> Table:
    title = f"{model}: {result['step_ms']:.1f} ms a step"
    table = Table("", "added", "95% interval", "in hooks", "sender CPU", title=title)
    for name, arm in result["arms"].items():
        inside = [f"{arm[key]:.2%}" if key in arm else "" for key in ("in_hooks", "in_sender")]
        table.add_row(
            name, f"{arm['added']:+.1%}", f"{arm['low']:+.1%} to {arm['high']:+.1%}", *inside
        )
    if peer := result["arms"].get("wandb.watch"):
        share = result["arms"][EVERY_STEP]["added"] / peer["added"]
        table.caption = f"every step adds {share:.3f} of what wandb.watch adds"
    if "added_waits" in result["arms"][DEFAULTS]:
        waits = sum(result["arms"][name]["added_waits"] for name in _SAMPLING)
        table.caption = f"layerwatch added {waits} waits for the device"
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=WORKLOADS, default="cpu")
    parser.add_argument("--models", nargs="+", choices=WORKLOADS["cpu"])
    parser.add_argument(
        "--peers", nargs="*", choices=PEERS, help="default: all on a CPU, else none"
    )
    parser.add_argument("--rounds", type=int, default=3, help="of 100 steps for each arm")
    parser.add_argument("--checks", action="store_true", help="also time the checks")
    parser.add_argument("--threads", type=int, default=1, help="torch's, on the CPU")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    workloads = WORKLOADS[options.device]
    if options.peers is None:
        options.peers = list(PEERS) if options.device == "cpu" else []
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    random.seed(0)
    console, results = Console(stderr=options.json, width=100), {}
    console.print(harness.machine(options.device))
    for model in options.models or workloads:
        results[model] = measure(workloads[model], options)
        console.print(report(model, results[model]))
    if options.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
