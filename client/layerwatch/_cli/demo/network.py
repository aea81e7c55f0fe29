"""A small network, and scikit-learn's handwritten digits."""

from collections import OrderedDict

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

_WIDTH, _BLOCKS = 64, 4


class LogCompress(nn.Module):
    """The offset keeps the logarithm away from a ReLU's zeros."""

    def __init__(self) -> None:
        super().__init__()
        self.offset = 1.0

    def forward(self, x: Tensor) -> Tensor:
        return torch.log(x + self.offset)


class Block(nn.Module):
    """One residual block of the demo's model."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(_WIDTH)
        self.up = nn.Linear(_WIDTH, 2 * _WIDTH)
        self.gelu = nn.GELU()
        self.down = nn.Linear(2 * _WIDTH, _WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        change: Tensor = self.down(self.gelu(self.up(self.norm(x))))
        return x + change


def network() -> nn.Sequential:
    return nn.Sequential(
        OrderedDict(
            conv=nn.Conv2d(1, 16, 3),
            relu1=nn.ReLU(),
            flatten=nn.Flatten(),
            hidden=nn.Linear(16 * 6 * 6, _WIDTH),
            relu2=nn.ReLU(),
            compress=LogCompress(),
            blocks=nn.Sequential(*(Block() for _ in range(_BLOCKS))),
            head=nn.Linear(_WIDTH, 10),
        )
    )


def digits() -> tuple[Tensor, Tensor]:
    """Images with pixels from 0 to 1, and their labels, shuffled."""
    data = load_digits()
    order = torch.randperm(len(data.target))
    images = torch.tensor(data.images, dtype=torch.float32)[order, None] / 16
    return images, torch.tensor(data.target)[order]
