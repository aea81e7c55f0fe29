"""What watching adds to a training step, beside other tools.

One model is watched and released in short turns, with a second bare arm as a control. Totals cover
whole hundreds of steps, and so whole cycles of sampling and of histograms.
"""

import argparse
import json
import random
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
from rich.console import Console
from rich.table import Table

from benchmarks import harness
from benchmarks.peers import PEERS
from benchmarks.turns import CYCLE, Tool, compare, released, seconds_of, watched
from benchmarks.workloads import WORKLOADS, Workload
from layerwatch import checks
from layerwatch._hooks.parking import Parking

DEFAULTS, EVERY_STEP, UNPARKED = "defaults", "every step", "defaults, without parking"
_SETTINGS = {
    DEFAULTS: {},
    EVERY_STEP: {"every": 1},
    UNPARKED: {},
    "without boundaries": {"boundaries": False},
    "skipping": {"skip_bad_steps": True},
    "finite check": {"checks": checks.finite()},
    "NaN guard": {"checks": checks.nan_guard()},
}
_PEER_TURNS = 12


def waits_for_device(workload: Workload, tool: Tool) -> int:
    """How often torch reports one in a hundred steps."""
    with warnings.catch_warnings(record=True) as caught, tool.awake():
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            for _ in range(100):
                tool.after_step(workload.step())
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("synchronizing CUDA operation" in str(each.message) for each in caught)


def measure(build: Callable[[], Workload], options: argparse.Namespace) -> dict:
    workload, results = build(), {}
    seconds_of(workload, 3, Tool())
    step_seconds = seconds_of(workload, 3, Tool()) / 3
    # A GPU needs several steps for the host to run ahead, and a short step for the caches to fill.
    turn = CYCLE if workload.on_gpu or step_seconds < 0.02 else 1
    steps = 100 * max(round(options.seconds / step_seconds / 100), 1)
    for name in options.settings:
        begin_pass = (lambda *_: None) if name == UNPARKED else Parking.begin_pass
        with (
            mock.patch.object(Parking, "begin_pass", begin_pass),
            watched(workload, dense_steps=0, **_SETTINGS[name]) as tool,
        ):
            results[name] = compare(workload, tool, steps, turn)
            if workload.on_gpu:
                with released(workload):
                    bare_waits = waits_for_device(workload, Tool())
                results[name]["added_waits"] = waits_for_device(workload, tool) - bare_waits
    for name in options.peers:
        own = build()
        with tempfile.TemporaryDirectory() as folder, PEERS[name](own.model, Path(folder)) as after:
            seconds_of(own, 2, Tool(after))
            results[name] = compare(own, Tool(after), _PEER_TURNS * turn, turn)
    return results


def report(model: str, results: dict) -> Table:
    columns = ("", "step, ms", "added", "control", "in hooks", "sender CPU", "device waits")
    table = Table(*columns, title=model)
    for name, arm in results.items():
        shares = [
            f"{arm[f'{part}added']:+.1%} ({arm[f'{part}low']:+.1%} to {arm[f'{part}high']:+.1%})"
            for part in ("", "control_")
        ]
        inside = [f"{arm[key]:.2%}" if key in arm else "" for key in ("in_hooks", "in_sender")]
        table.add_row(
            name, f"{arm['step_ms']:.1f}", *shares, *inside, str(arm.get("added_waits", ""))
        )
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=WORKLOADS, default="cpu")
    parser.add_argument("--models", nargs="+", choices=WORKLOADS["cpu"])
    parser.add_argument("--settings", nargs="*", choices=_SETTINGS, default=[DEFAULTS, EVERY_STEP])
    parser.add_argument(
        "--peers", nargs="*", choices=PEERS, help="default: all on a CPU, else none"
    )
    parser.add_argument("--seconds", type=float, default=40, help="for each arm of each setting")
    parser.add_argument("--threads", type=int, default=1, help="torch's, on the CPU")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    workloads = WORKLOADS[options.device]
    if options.peers is None:
        options.peers = list(PEERS) if options.device == "cpu" else []
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    random.seed(0)
    console, results = Console(stderr=options.json, width=140), {}
    console.print(harness.machine(options.device))
    for model in options.models or workloads:
        results[model] = measure(workloads[model], options)
        console.print(report(model, results[model]))
    if options.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
