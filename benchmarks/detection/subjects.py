"""The models that are trained. The detectors' defaults were tuned only on those in TUNING."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from benchmarks.detection.data import CONTEXT, VOCABULARY


@dataclass(frozen=True)
class Subject:
    data: str
    build: Callable[[], nn.Module]
    optimizer: Callable[..., torch.optim.Optimizer]
    batch: int
    # Where faults are planted: a hidden layer, its rectifier, and its tanh if it has one.
    target: str
    rectifier: str
    tanh: str | None = None


def _chain(**layers: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(layers))


def _mlp() -> nn.Module:
    return _chain(
        flat=nn.Flatten(),
        fc1=nn.Linear(64, 128),
        act1=nn.ReLU(),
        drop=nn.Dropout(0.1),
        fc2=nn.Linear(128, 64),
        act2=nn.ReLU(),
        fc3=nn.Linear(64, 64),
        act3=nn.Tanh(),
        head=nn.Linear(64, 10),
    )


def _cnn() -> nn.Module:
    return _chain(
        conv1=nn.Conv2d(1, 8, 3, 2, 1),
        norm1=nn.BatchNorm2d(8),
        act1=nn.ReLU(),
        conv2=nn.Conv2d(8, 16, 3, 2, 1),
        norm2=nn.BatchNorm2d(16),
        act2=nn.ReLU(),
        flat=nn.Flatten(),
        fc=nn.Linear(16 * 49, 64),
        act3=nn.ReLU(),
        head=nn.Linear(64, 10),
    )


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn = nn.MultiheadAttention(width, 2, batch_first=True)
        self.mlp = _chain(
            up=nn.Linear(width, 4 * width),
            act=nn.GELU(),
            down=nn.Linear(4 * width, width),
            drop=nn.Dropout(0.05),
        )

    def forward(self, x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        normed = self.norm1(x)
        x = x + self.attn(normed, normed, normed, attn_mask=mask, need_weights=False)[0]
        return x + self.mlp(self.norm2(x))


class _LanguageModel(nn.Module):
    def __init__(self, width: int, depth: int, block: Callable[[int], nn.Module]) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.ModuleList(block(width) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, VOCABULARY)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.tokens(ids) + self.places(torch.arange(ids.shape[1]))
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        for block in self.blocks:
            x = block(x, mask)
        return self.head(self.norm(x))


def _deep_mlp() -> nn.Module:
    return _chain(
        flat=nn.Flatten(),
        fc1=nn.Linear(784, 96),
        norm=nn.LayerNorm(96),
        act1=nn.SiLU(),
        fc2=nn.Linear(96, 96),
        act2=nn.ReLU(inplace=True),
        drop=nn.Dropout(0.2),
        fc3=nn.Linear(96, 48),
        act3=nn.Tanh(),
        fc4=nn.Linear(48, 48),
        act4=nn.ReLU(),
        head=nn.Linear(48, 10),
    )


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.act, self.norm = nn.ReLU(), nn.BatchNorm2d(width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.norm(self.conv2(self.act(self.conv1(x))))


def _resnet() -> nn.Module:
    return _chain(
        stem=nn.Conv2d(1, 12, 3, padding=1),
        blocks=nn.Sequential(_Residual(12), _Residual(12)),
        pool=nn.AdaptiveAvgPool2d(2),
        flat=nn.Flatten(),
        head=nn.Linear(48, 10),
    )


def _post_norm_block(width: int) -> nn.Module:
    return nn.TransformerEncoderLayer(width, 3, 2 * width, 0.1, nn.ReLU(), batch_first=True)


def _normed_mlp() -> nn.Module:
    return _chain(
        flat=nn.Flatten(),
        fc1=nn.Linear(64, 160),
        norm=nn.BatchNorm1d(160),
        act1=nn.LeakyReLU(),
        fc2=nn.Linear(160, 80),
        act2=nn.ReLU(),
        fc3=nn.Linear(80, 40),
        act3=nn.Tanh(),
        head=nn.Linear(40, 10),
    )


def _pooling_cnn() -> nn.Module:
    return _chain(
        conv1=nn.Conv2d(1, 6, 5, 2),
        act1=nn.ELU(),
        conv2=nn.Conv2d(6, 20, 3),
        act2=nn.ReLU(),
        pool=nn.MaxPool2d(2),
        flat=nn.Flatten(),
        drop=nn.Dropout(0.25),
        fc=nn.Linear(20 * 25, 84),
        act3=nn.GELU(),
        head=nn.Linear(84, 10),
    )


class _GatedBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width, False), nn.Linear(width, width, False)
        self.gate, self.up = nn.Linear(width, 2 * width), nn.Linear(width, 2 * width)
        self.act, self.drop, self.down = nn.SiLU(), nn.Dropout(0.1), nn.Linear(2 * width, width)

    def forward(self, x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        attend = nn.functional.scaled_dot_product_attention
        x = x + self.out(attend(*self.qkv(self.norm1(x)).chunk(3, -1), mask))
        normed = self.norm2(x)
        return x + self.drop(self.down(self.act(self.gate(normed)) * self.up(normed)))


_Adam, _AdamW, _SGD = torch.optim.Adam, torch.optim.AdamW, partial(torch.optim.SGD, momentum=0.9)

TUNING = {
    "mlp/digits": Subject("digits", _mlp, partial(_Adam, lr=1e-3), 64, "fc2", "act2", "act3"),
    "cnn/fashion": Subject("fashion", _cnn, partial(_SGD, lr=0.02), 32, "fc", "act3"),
    "transformer/text": Subject(
        "text", partial(_LanguageModel, 32, 2, _Block), partial(_AdamW, lr=3e-3), 8,
        "blocks.1.mlp.up", "blocks.1.mlp.act",
    ),
    "deep mlp/fashion": Subject(
        "fashion", _deep_mlp, partial(_SGD, lr=0.03), 64, "fc2", "act2", "act3"
    ),
    "resnet/digits": Subject(
        "digits", _resnet, partial(_AdamW, lr=2e-3), 32, "blocks.1.conv1", "blocks.1.act"
    ),
    "post-norm transformer/text": Subject(
        "text", partial(_LanguageModel, 24, 2, _post_norm_block), partial(_Adam, lr=2e-3), 12,
        "blocks.0.linear1", "blocks.0.activation",
    ),
}  # fmt: skip
HELD_OUT = {
    "normed mlp/digits": Subject(
        "digits", _normed_mlp, partial(torch.optim.RMSprop, lr=5e-4), 48, "fc2", "act2", "act3"
    ),
    "pooling cnn/fashion": Subject(
        "fashion", _pooling_cnn, partial(_SGD, lr=0.015, nesterov=True), 40, "conv2", "act2"
    ),
    "gated transformer/text": Subject(
        "text", partial(_LanguageModel, 28, 3, _GatedBlock), partial(_AdamW, lr=2e-3), 10,
        "blocks.1.gate", "blocks.1.act",
    ),
}  # fmt: skip
SUBJECTS = TUNING | HELD_OUT
