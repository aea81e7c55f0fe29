"""The benchmark's text as rows of tokens, and loaders with the usual flaw."""

import numpy as np
import torch
from torch.utils.data import IterableDataset

from benchmarks.detection import data

PAD, END, MASK = 0, 1, 2
LENGTH, VOCABULARY = 32, data.VOCABULARY


def windows() -> torch.Tensor:
    """Shuffled, and one token longer than the model's rows."""
    characters = data.characters(None)
    rows = characters.unfold(0, LENGTH + 1, LENGTH)
    return rows[torch.randperm(len(rows))]


def padded(rows: torch.Tensor) -> torch.Tensor:
    """Sentences of any length, each with an end, in rows of one."""
    lengths = torch.randint(6, rows.shape[1], (len(rows), 1))
    places = torch.arange(rows.shape[1])
    return rows.where(places < lengths, torch.where(places == lengths, END, PAD))


def lines() -> list[str]:
    text = bytes(data.characters(None).tolist()).decode()
    found = [" ".join(line.split())[:48] for line in text.splitlines()]
    return [line for line in found if len(line) > 15]


class Stream(IterableDataset):
    """It takes no account of workers, so each of them yields the same items."""

    def __init__(self, items: list) -> None:
        self.items = items
        self.generator = np.random.default_rng(0)

    def __iter__(self):
        while True:
            yield self.items[self.generator.integers(len(self.items))]
