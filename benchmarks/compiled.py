"""What watching adds to a step that inductor has compiled whole, when sampled and when not."""

import argparse

import torch

from benchmarks import harness
from benchmarks.turns import CYCLE, compare, watched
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
    turn = CYCLE if options.device == "cuda" else 1
    workload = WORKLOADS[options.device][options.model]()
    workload.model.compile(fullgraph=True)
    print(harness.machine(options.device))
    for name, every in _INTERVALS.items():
        with watched(workload, every, dense_steps=0) as tool:
            # These turns compile each of the graphs.
            compare(workload, tool, 3, 1)
            found = compare(workload, tool, options.steps, turn)
        shares = "{added:+.1%} ({low:+.1%} to {high:+.1%}) of {step_ms:.1f} ms".format(**found)
        print(f"{options.model}, {name}: {shares}")


if __name__ == "__main__":
    main()
