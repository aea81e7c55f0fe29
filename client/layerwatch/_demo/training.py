"""A small network on scikit-learn's handwritten digits."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import layerwatch

STEPS = 400
FAULT_STEP = 250
# Each run's name, and what goes wrong in it.
RUNS = {
    "healthy": None,
    "faulty": "`compress` loses its offset",
    "misfed": "the loader stops dividing its pixels by 16",
}
_BATCH = 64
_HELD_OUT = 360


class LogCompress(nn.Module):
    """The offset keeps the logarithm away from a ReLU's zeros."""

    def __init__(self) -> None:
        super().__init__()
        self.offset = 1.0

    def forward(self, x: Tensor) -> Tensor:
        return torch.log(x + self.offset)


@dataclass(frozen=True)
class Trained:
    run_id: str
    accuracy: float


def train(name: str, server: str, on_step: Callable[[], None]) -> Trained:
    torch.manual_seed(0)
    digits, order = load_digits(), torch.randperm(1797)
    images = torch.tensor(digits.images, dtype=torch.float32)[order, None] / 16
    labels = torch.tensor(digits.target)[order]
    compress = LogCompress()
    model = nn.Sequential(
        OrderedDict(
            conv=nn.Conv2d(1, 16, 3),
            relu1=nn.ReLU(),
            flatten=nn.Flatten(),
            hidden=nn.Linear(16 * 6 * 6, 64),
            relu2=nn.ReLU(),
            compress=compress,
            head=nn.Linear(64, 10),
        )
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    config = {"lr": 3e-3, "batch": _BATCH, "fault_step": FAULT_STEP if RUNS[name] else None}
    with layerwatch.watch(
        model, optimizer, name=name, project="demo", server=server, config=config
    ) as run:
        for step in range(STEPS):
            if name == "faulty" and step == FAULT_STEP:
                compress.offset = 0.0
            scale = 16 if name == "misfed" and step >= FAULT_STEP else 1
            batch = torch.randint(_HELD_OUT, len(images), (_BATCH,))
            loss = nn.functional.cross_entropy(model(scale * images[batch]), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.log(loss=loss)
            on_step()
        model.eval()
        with torch.no_grad():
            accuracy = (model(images[:_HELD_OUT]).argmax(1) == labels[:_HELD_OUT]).float().mean()
        run.log({"val/accuracy": accuracy})
    return Trained(run.id, float(accuracy))
