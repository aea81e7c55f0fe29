"""The host's time for each layer, on tensors so small that reading them costs nothing.

A chain of activations trains with and without layerwatch, in turns. Each figure is the added time
over the number of layers, and includes the sender's hold on the GIL.
"""

import argparse
import json
import random
from contextlib import AbstractContextManager, nullcontext

import torch
from rich.console import Console
from rich.table import Table
from torch import nn

from benchmarks import harness
from benchmarks.overhead import Arm, take_turns, watched
from benchmarks.workloads import Workload

_LAYERS = 200
_ARMS = {
    "an output and its gradient": {"every": 1},
    "an output alone": {"every": 1, "kinds": ["output"]},
    "a layer that is not sampled": {"every": 10**6},
}


def chain() -> Workload:
    model = nn.Sequential(nn.Linear(4, 4), *(nn.Tanh() for _ in range(_LAYERS - 1)))
    inputs, optimizer = torch.randn(4, 4), torch.optim.SGD(model.parameters(), lr=1e-5)
    return Workload(model, optimizer, lambda: model(inputs).sum(), on_gpu=False)


def with_empty_hooks() -> AbstractContextManager[Arm]:
    """What torch itself takes to hand over each output and its gradient."""

    def after(module: nn.Module, args: object, output: torch.Tensor) -> None:
        output.grad_fn.register_prehook(lambda gradients: None)

    workload = chain()
    for layer in workload.model:
        layer.register_forward_hook(after)
    return nullcontext(Arm(workload))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=100, help="of 10 steps for each arm")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    random.seed(0)
    results = {}
    arms = {name: watched(chain(), **settings) for name, settings in _ARMS.items()}
    for name, started in (arms | {"hooks on both that do nothing": with_empty_hooks()}).items():
        with started as arm:
            times = take_turns({"bare": Arm(chain()), name: arm}, options.turns + 1, 10)
        bare = times["bare"][1:]
        layer_microseconds = 1e6 * sum(bare) / (10 * len(bare) * _LAYERS)
        shares = harness.added(times[name][1:], bare)
        results[name] = {key: share * layer_microseconds for key, share in shares.items()}
    table = Table("", "microseconds", "95% interval", title=harness.machine("cpu"))
    for name, found in results.items():
        table.add_row(name, f"{found['added']:.1f}", f"{found['low']:.1f} to {found['high']:.1f}")
    Console(stderr=options.json, width=100).print(table)
    if options.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
