"""What watching adds to a training step, beside other tools.

Each round times every arm once, in shuffled order, on the same model. An arm is attached just
before its turn and removed after it, so nothing of any tool is active in the bare arm. A turn
covers whole sampling cycles, and successive turns continue the step count, so that histograms
fall due as often as in a real run.
"""

import argparse
import json
import random
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table

import layerwatch
from benchmarks import harness
from benchmarks.peers import PEERS, AfterStep
from benchmarks.workloads import WORKLOADS, Workload

DEFAULTS, EVERY_STEP = "layerwatch, defaults", "layerwatch, every step"
_CYCLE = 10
# A short step is repeated until a turn outlasts the sender's rhythm.
_SHORTEST_TURN_SECONDS = 0.6
_PEER_ROUNDS = 5


@dataclass
class Arm:
    attach: Callable[[int], AbstractContextManager[AfterStep]]
    steps: int
    # Seconds a step, by round.
    times: dict[int, float] = field(default_factory=dict)


@contextmanager
def watched(workload: Workload, address: str, start_step: int, every: int) -> Iterator[AfterStep]:
    options = {"server": address, "every": every, "start_step": start_step}
    with layerwatch.watch(workload.model, workload.optimizer, **options) as run:
        yield lambda loss: run.log(loss=loss)
        if not run.flush():
            raise RuntimeError("the server did not store the run")


def seconds_a_step(workload: Workload, after_step: AfterStep, steps: int) -> float:
    synchronize = torch.cuda.synchronize if workload.on_gpu else lambda: None
    synchronize()
    started = time.perf_counter()
    for _ in range(steps):
        after_step(workload.step())
    synchronize()
    return (time.perf_counter() - started) / steps


def inside_share(workload: Workload, arm: Arm) -> dict[str, float]:
    """The cross-check: the hooks' time, and the sender's CPU time, against the rest of the step."""
    with harness.time_inside_layerwatch() as stopwatch, arm.attach(0) as after_step:
        after_step(workload.step())
        hooks, sender = stopwatch.seconds, harness.sender_cpu_seconds()
        steps = max(arm.steps, 100) if arm.attach.keywords["every"] > 1 else 2 * arm.steps
        total = seconds_a_step(workload, after_step, steps) * steps
        hooks, sender = stopwatch.seconds - hooks, harness.sender_cpu_seconds() - sender
    return {"in_hooks": hooks / (total - hooks), "in_sender": sender / (total - hooks)}


def measure(workload: Workload, address: str, folder: Path, options: argparse.Namespace) -> dict:
    seconds_a_step(workload, lambda loss: None, 3)
    step_seconds = seconds_a_step(workload, lambda loss: None, 3)
    steps = _CYCLE * max(1, round(_SHORTEST_TURN_SECONDS / step_seconds / _CYCLE))
    arms = {
        "bare": Arm(lambda start: nullcontext(lambda loss: None), steps),
        DEFAULTS: Arm(partial(watched, workload, address, every=_CYCLE), steps),
        EVERY_STEP: Arm(partial(watched, workload, address, every=1), steps),
    }
    for name in options.peers:
        attach = partial(PEERS[name], workload.model, folder)
        arms[name] = Arm(lambda start, attach=attach: attach(), max(2, steps // 5))

    shuffler = random.Random(0)
    peer_rounds = set(shuffler.sample(range(options.rounds), min(_PEER_ROUNDS, options.rounds)))
    progress = partial(track, console=Console(stderr=True), transient=True)
    for turn in progress(range(options.rounds), description="rounds"):
        due = [arm for name, arm in arms.items() if name not in PEERS or turn in peer_rounds]
        for arm in shuffler.sample(due, len(due)):
            with arm.attach(turn * steps) as after_step:
                # The first step describes the model. Its records are sent during the timed ones.
                after_step(workload.step())
                arm.times[turn] = seconds_a_step(workload, after_step, arm.steps)

    bare = arms.pop("bare").times
    results = {
        name: harness.added(list(arm.times.values()), [bare[turn] for turn in arm.times])
        for name, arm in arms.items()
    }
    for name in (DEFAULTS, EVERY_STEP):
        results[name] |= inside_share(workload, arms[name])
    return {"step_ms": 1000 * sum(bare.values()) / len(bare), "arms": results}


def report(model: str, result: dict) -> Table:
    title = f"{model}: {result['step_ms']:.1f} ms a step"
    table = Table("", "added", "95% interval", "in hooks", "sender CPU", title=title)
    for name, arm in result["arms"].items():
        inside = [f"{arm[key]:.2%}" if key in arm else "" for key in ("in_hooks", "in_sender")]
        table.add_row(name, f"{arm['added']:+.1%}", f"{arm['low']:+.1%} to {arm['high']:+.1%}", *inside)
    if peer := result["arms"].get("wandb.watch"):
        share = result["arms"][EVERY_STEP]["added"] / peer["added"]
        table.caption = f"every step adds {share:.3f} of what wandb.watch adds"
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=WORKLOADS, default="cpu")
    parser.add_argument("--models", nargs="+", choices=WORKLOADS["cpu"])
    parser.add_argument("--peers", nargs="*", choices=PEERS, help="default: all on a CPU, else none")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    workloads = WORKLOADS[options.device]
    if options.peers is None:
        options.peers = list(PEERS) if options.device == "cpu" else []
    torch.set_num_threads(1)
    torch.manual_seed(0)
    console, results = Console(stderr=options.json, width=100), {}
    console.print(harness.machine(options.device))
    with harness.live_server() as (server, folder):
        for model in options.models or workloads:
            results[model] = measure(workloads[model](), server.ingest, folder, options)
            console.print(report(model, results[model]))
    if options.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
