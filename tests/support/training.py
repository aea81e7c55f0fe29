"""Small models and loops, and the comparison of watched with unwatched training."""

import random
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import torch
from torch import nn

ROOT = Path(__file__).parents[2]


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.fc = nn.Linear(8, 8)
        self.act = nn.GELU()
        self.drop = nn.Dropout(dropout)

    def forward(self, hidden):
        return hidden + self.drop(self.act(self.fc(self.norm(hidden))))


class Residual(nn.Module):
    def __init__(self, depth=2, dropout=0.0):
        super().__init__()
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(depth))
        self.head = nn.Linear(8, 4)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def batch(seed=0, shape=(6, 8)):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def train(model, optimizer, steps, run=None, inputs=batch):
    losses = []
    for step in range(steps):
        loss = model(inputs(step)).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
        if run is not None:
            run.log(loss=loss)
    return losses


def steps_of(records):
    return sorted({record["step"] for record in records})


def without_signals(records):
    return [record for record in records if record["kind"] != "signal"]


def sites_of(records):
    return {(record["layer"], record["kind"]) for record in records}


def assert_training_unchanged(watch, build, loop, optimizer=sgd, **options):
    """Train twice from one seed, bare and watched, and compare every bit. Returns the run."""

    def outcome(is_watched):
        random.seed(1)
        np.random.seed(1)
        torch.manual_seed(1)
        model = build()
        stepper = optimizer(model)
        run = watch(model, stepper, **{"every": 1} | options) if is_watched else None
        results = loop(model, stepper)
        tensors = (results, model.state_dict(), torch.get_rng_state())
        return run, tensors, (random.getstate(), repr(np.random.get_state()[1:]), np.random.rand())

    _, bare_tensors, bare_states = outcome(False)
    run, tensors, states = outcome(True)
    torch.testing.assert_close(tensors, bare_tensors, rtol=0, atol=0)
    assert states == bare_states
    return run


def script(source, *arguments, **options):
    """Start Python source as a program of its own."""
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": ROOT}
    return subprocess.Popen(command, **pipes | options)


def finish(process, code=0, seconds=280):
    """Its output and its errors, once it has ended with this code."""
    try:
        output, errors = process.communicate(timeout=seconds)
    finally:
        process.kill()
    assert process.returncode == code, errors
    assert "internal error" not in errors, errors
    return output, errors


def three_steps(model, optimizer):
    return train(model, optimizer, 3)


def convolutional():
    return nn.Sequential(
        nn.Unflatten(1, (2, 2, 2)),
        nn.Conv2d(2, 4, 1),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.Dropout(0.3, inplace=False),
        nn.Flatten(),
        nn.Linear(16, 3),
    )


class Experts(nn.Module):
    """Six of them, fused into one parameter."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(8, 6), nn.Parameter(torch.randn(6, 8, 8))

    def forward(self, x):
        gates, chosen = self.router(x).softmax(-1).topk(2)
        return torch.einsum("nk,nkij,nj->ni", gates, self.experts[chosen], x)
