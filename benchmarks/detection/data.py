"""Real data: scikit-learn's digits, Fashion-MNIST as Debian packages it, and English text."""

import gzip
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from sklearn.datasets import load_digits

FASHION = Path("/usr/share/datasets/fashion-mnist")
CONTEXT, VOCABULARY = 32, 128
Pairs = tuple[torch.Tensor, torch.Tensor]
# The first to ask for the data may be serving, and a later one training.
_trainable = torch.inference_mode(False)


@cache
@_trainable
def digits() -> Pairs:
    bundle = load_digits()
    order = np.random.default_rng(0).permutation(len(bundle.images))
    images = torch.tensor(bundle.images[order], dtype=torch.float32)[:, None] / 16
    return images, torch.tensor(bundle.target[order])


@cache
@_trainable
def fashion() -> Pairs:
    if not FASHION.exists():
        raise SystemExit(f"{FASHION} is missing: install Debian's dataset-fashion-mnist")

    def read(name: str, header: int) -> torch.Tensor:
        return torch.tensor(
            np.frombuffer(gzip.decompress((FASHION / name).read_bytes()), "u1")[header:]
        )

    images = read("train-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28) / 255
    return images, read("train-labels-idx1-ubyte.gz", 8).long()


@cache
@_trainable
def characters(path: Path | None) -> torch.Tensor:
    """In ASCII. By default, Python's own help pages."""
    prose = path.read_text(encoding="utf-8") if path else "".join(topics.values())
    return torch.tensor(list(prose.encode("ascii", "ignore")))


@cache
@_trainable
def text(path: Path | None) -> Pairs:
    """Windows of characters, and the next of each."""
    windows = characters(path).unfold(0, CONTEXT + 1, CONTEXT // 2)
    windows = windows[np.random.default_rng(0).permutation(len(windows))]
    return windows[:, :-1], windows[:, 1:]


def augmented(images: torch.Tensor) -> torch.Tensor:
    """Each image shifted, mirrored, dimmed and partly erased by chance."""
    count, _, size, _ = images.shape
    reach, steps = max(size // 12, 1), torch.arange(size)
    padded = torch.nn.functional.pad(images[:, 0], [reach] * 4)
    rows, columns = (torch.randint(2 * reach + 1, (count, 1)) + steps for _ in range(2))
    columns = torch.where(torch.rand(count, 1) < (0.5 if size > 8 else 0), columns.flip(1), columns)
    moved = padded[torch.arange(count)[:, None, None], rows[:, :, None], columns[:, None, :]]
    near = [(steps - torch.randint(size, (count, 1))).abs() < size // 6 for _ in range(2)]
    erased = near[0][:, :, None] & near[1][:, None, :] & (torch.rand(count, 1, 1) < 0.25)
    return (moved * ~erased * (0.7 + 0.6 * torch.rand(count, 1, 1))).clamp(0, 1)[:, None]
