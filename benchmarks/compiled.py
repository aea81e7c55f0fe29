"""What watching adds to a step that inductor has compiled whole, when sampled and when not."""

import argparse
from contextlib import ExitStack

import torch

from benchmarks import harness
from benchmarks.overhead import Arm, take_turns, watched
from benchmarks.workloads import WORKLOADS

# Past step 0, the first interval never falls due.
_INTERVALS = {"unsampled step": 10**9, "sampled step": 1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=WORKLOADS, default="cpu")
    parser.add_argument("--model", choices=WORKLOADS["cpu"], default="gpt2")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    torch.set_num_threads(1)
    # Otherwise the watched copies would run the bare copy's graph, which has no hooks.
    torch._dynamo.config.skip_nnmodule_hook_guards = False
    turn = 10 if options.device == "cuda" else 1
    with ExitStack() as stack:
        arms = {}
        for name in ("bare", *_INTERVALS):
            workload = WORKLOADS[options.device][options.model]()
            workload.model.compile(fullgraph=True)
            is_bare = name == "bare"
            arms[name] = (
                Arm(workload)
                if is_bare
                else stack.enter_context(watched(workload, _INTERVALS[name]))
            )
        take_turns(arms, 3, 1)
        times = take_turns(arms, options.steps // turn, turn)
    print(harness.machine(options.device))
    print(f"{options.model}: {1000 * sum(times['bare']) / options.steps:.1f} ms a compiled step")
    for name in _INTERVALS:
        share = harness.added(times[name], times["bare"])
        print(f"{name}: {share['added']:+.1%} ({share['low']:+.1%} to {share['high']:+.1%})")


if __name__ == "__main__":
    main()
