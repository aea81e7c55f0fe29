"""The host's time for each layer, on tensors so small that reading them costs nothing.

A chain of activations is watched and released in turns. Each figure is the added time
over the number of layers, and includes the sender's hold on the GIL.
"""

import argparse
import json
import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
from rich.console import Console
from rich.table import Table
from torch import nn

from benchmarks import harness
from benchmarks.turns import Tool, compare, watched
from benchmarks.workloads import Workload
from layerwatch._hooks.parking import Parking

_LAYERS = 200
_EMPTY = "hooks on both that do nothing"
_UNPARKED = "the same without parking"
_ARMS = {
    "an output and its gradient": {"every": 1},
    "an output alone": {"every": 1, "kinds": ["output"]},
    "a layer that is not sampled": {"every": 10**6},
    _UNPARKED: {"every": 10**6},
}


def chain() -> Workload:
    model = nn.Sequential(nn.Linear(4, 4), *(nn.Tanh() for _ in range(_LAYERS - 1)))
    inputs, optimizer = torch.randn(4, 4), torch.optim.SGD(model.parameters(), lr=1e-5)
    return Workload(model, optimizer, lambda: model(inputs).sum(), on_gpu=False)


@contextmanager
def with_empty_hooks(workload: Workload) -> Iterator[Tool]:
    """What torch itself takes to hand over each output and its gradient."""

    def after(module: nn.Module, args: object, output: torch.Tensor) -> None:
        output.grad_fn.register_prehook(lambda gradients: None)

    handles = [layer.register_forward_hook(after) for layer in workload.model]
    yield Tool()
    for handle in handles:
        handle.remove()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=300, help="of 10 steps for each arm")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    random.seed(0)
    workload, results = chain(), {}
    arms = {
        name: partial(watched, dense_steps=0, boundaries=False, **settings)
        for name, settings in _ARMS.items()
    }
    for name, start in ({_EMPTY: with_empty_hooks} | arms).items():
        begin_pass = (lambda *_: None) if name == _UNPARKED else Parking.begin_pass
        with mock.patch.object(Parking, "begin_pass", begin_pass), start(workload) as tool:
            found = compare(workload, tool, 10 * options.turns, 10)
        per_layer = 1000 * found["step_ms"] / _LAYERS
        results[name] = {key: share * per_layer for key, share in found.items() if key != "step_ms"}
    columns = ("", "microseconds", "95% interval", "against empty hooks", "in hooks", "sender")
    table = Table(*columns, title=harness.machine("cpu"))
    for name, found in results.items():
        interval = f"{found['low']:.1f} to {found['high']:.1f}"
        ratio = f"{found['added'] / results[_EMPTY]['added']:.2f}"
        inside = [f"{found[key]:.1f}" if key in found else "" for key in ("in_hooks", "in_sender")]
        table.add_row(name, f"{found['added']:.1f}", interval, ratio, *inside)
    Console(stderr=options.json, width=120).print(table)
    if options.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
