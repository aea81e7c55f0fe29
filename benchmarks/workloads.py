"""The models that the benchmarks train, each with a step function on random data."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional


class ResidualBlock(nn.Module):
    def __init__(self, shapes: list[tuple[int, int, int, int]]) -> None:
        """`shapes` are each convolution's input and output channels, size and stride."""
        super().__init__()
        self.convolutions = nn.ModuleList(
            nn.Conv2d(a, b, size, stride, size // 2, bias=False) for a, b, size, stride in shapes
        )
        self.norms = nn.ModuleList(nn.BatchNorm2d(shape[1]) for shape in shapes)
        self.relu = nn.ReLU(inplace=True)
        first, last, stride = shapes[0][0], shapes[-1][1], max(shape[3] for shape in shapes)
        self.shortcut = None
        if first != last or stride > 1:
            projection = nn.Conv2d(first, last, 1, stride, bias=False)
            self.shortcut = nn.Sequential(projection, nn.BatchNorm2d(last))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        out = self.norms[0](self.convolutions[0](x))
        for index in range(1, len(self.norms)):
            out = self.norms[index](self.convolutions[index](self.relu(out)))
        out += x if self.shortcut is None else self.shortcut(x)
        return self.relu(out)


def resnet(depths: list[int], bottleneck: bool) -> nn.Module:
    stem = [nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU(inplace=True)]
    layers, channels = [*stem, nn.MaxPool2d(3, 2, 1)], 64
    for stage, depth in enumerate(depths):
        width = 64 << stage
        for index in range(depth):
            stride = 2 if stage and not index else 1
            shapes = [(channels, width, 3, stride), (width, width, 3, 1)]
            if bottleneck:
                shapes = [
                    (channels, width, 1, 1),
                    (width, width, 3, stride),
                    (width, 4 * width, 1, 1),
                ]
            layers.append(ResidualBlock(shapes))
            channels = shapes[-1][1]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


@dataclass
class Workload:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    loss: Callable[[], torch.Tensor]
    on_gpu: bool

    def step(self) -> torch.Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=self.on_gpu):
            loss = self.loss()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss


def _classifier(model: nn.Module, shape: tuple[int, ...], device: str) -> Workload:
    inputs, targets = torch.randn(shape, device=device), torch.randint(10, shape[:1], device=device)
    model.to(device)
    if device != "cpu" and len(shape) == 4:
        model.to(memory_format=torch.channels_last)
        inputs = inputs.contiguous(memory_format=torch.channels_last)
    # A small rate keeps the model from memorising its one batch, and its gradients from vanishing.
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5, momentum=0.9)
    return Workload(
        model, optimizer, lambda: functional.cross_entropy(model(inputs), targets), device != "cpu"
    )


def _gpt2(shape: tuple[int, int], device: str, **settings: int) -> Workload:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(use_cache=False, bos_token_id=0, eos_token_id=0, **settings)
    model = GPT2LMHeadModel(config).to(device)
    ids = torch.randint(config.vocab_size, shape, device=device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=device != "cpu")

    def loss() -> torch.Tensor:
        return functional.cross_entropy(model(ids).logits.flatten(0, 1), ids.roll(-1, 1).flatten())

    return Workload(model, optimizer, loss, device != "cpu")


def _mlp() -> nn.Module:
    return nn.Sequential(
        nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10)
    )


WORKLOADS: dict[str, dict[str, Callable[[], Workload]]] = {
    "cpu": {
        "mlp": lambda: _classifier(_mlp(), (64, 784), "cpu"),
        "gpt2": lambda: _gpt2((8, 128), "cpu", n_layer=4, n_embd=128, n_head=4, vocab_size=256),
        "resnet": lambda: _classifier(resnet([2, 2, 2, 2], False), (16, 3, 64, 64), "cpu"),
    },
    "cuda": {
        "gpt2": lambda: _gpt2((16, 1024), "cuda"),
        "resnet": lambda: _classifier(resnet([3, 4, 6, 3], True), (256, 3, 224, 224), "cuda"),
    },
}
