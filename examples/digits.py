"""The data and the network that the examples share."""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import Subset, TensorDataset


def datasets() -> tuple[Subset, Subset]:
    images, labels = load_digits(return_X_y=True)
    whole = TensorDataset(torch.tensor(images, dtype=torch.float32) / 16, torch.tensor(labels))
    return Subset(whole, range(1536)), Subset(whole, range(1536, len(whole)))


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


def epochs() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=10)
    return parser.parse_args().epochs
