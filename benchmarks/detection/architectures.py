"""Other people's architectures, small, and trained on real data, for the one-step faults."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.detection import data

Forward = Callable[..., Tensor]


@dataclass
class Training:
    model: nn.Module
    # Each block, and the layer inside it behind which a fault can be planted.
    sites: dict[str, str]
    pairs: data.Pairs
    # The loss of each row.
    losses: Callable[[Forward, Tensor, Tensor], Tensor]
    rows: int = 16
    rate: float = 1e-3
    # The fault comes in one of these tens of steps.
    onsets: tuple[int, int] = (3, 12)

    def __post_init__(self) -> None:
        self.optimizer = torch.optim.AdamW(self.model.parameters(), self.rate)

    def batch(self) -> data.Pairs:
        index = torch.randint(len(self.pairs[0]), (self.rows,))
        return self.pairs[0][index], self.pairs[1][index]

    def with_wrong_target(self, targets: Tensor, row: int) -> Tensor:
        wrong, most = targets.clone(), int(self.pairs[1].max()) + 1
        if targets.is_floating_point():
            wrong[row] *= 30
        else:
            wrong[row] = (targets[row] + torch.randint(1, most, targets[row].shape)) % most
        return wrong


def _classified(forward: Forward, x: Tensor, y: Tensor) -> Tensor:
    output = forward(x)
    logits = getattr(output, "logits", output)
    losses = functional.cross_entropy(logits.flatten(0, -2), y.flatten(), reduction="none")
    return losses.view(len(x), -1).mean(1)


def _llama(text: Path | None) -> Training:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_attention_heads": 3}
    config = LlamaConfig(vocab_size=data.VOCABULARY, num_hidden_layers=6, use_cache=False, **sizes)
    sites = {f"model.layers.{at}": "mlp.down_proj" for at in range(6)}
    return Training(LlamaForCausalLM(config), sites, data.text(text), _classified, 8, 2e-3)


def _vit(text: Path | None) -> Training:
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    image = {"image_size": 28, "patch_size": 7, "num_channels": 1}
    model = ViTForImageClassification(
        ViTConfig(num_hidden_layers=4, num_labels=10, **sizes, **image)
    )
    return Training(model, _last_linears(model, "ViTLayer"), data.fashion(), _classified)


def _resnet(text: Path | None) -> Training:
    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16, 24], "depths": [1, 1, 1]}
    config = ResNetConfig(num_channels=1, num_labels=10, layer_type="basic", **sizes)
    sites = {f"resnet.encoder.stages.{at}": "layers.0.layer.1" for at in range(3)}
    return Training(ResNetForImageClassification(config), sites, data.fashion(), _classified)


def _unet(text: Path | None) -> Training:
    from diffusers import DDPMScheduler, UNet2DModel

    model = UNet2DModel(
        sample_size=8,
        in_channels=1,
        out_channels=1,
        layers_per_block=1,
        block_out_channels=(8, 16),
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    blocks = ("down_blocks.0", "down_blocks.1", "mid_block", "up_blocks.0", "up_blocks.1")
    images, scheduler = data.digits()[0], DDPMScheduler()

    def losses(forward: Forward, x: Tensor, noise: Tensor) -> Tensor:
        times = torch.randint(500, (len(x),))
        predicted = forward(scheduler.add_noise(x, noise.clamp(-4, 4), times), times).sample
        return (predicted - noise).square().flatten(1).mean(1)

    pairs = images, torch.randn_like(images)
    return Training(model, dict.fromkeys(blocks, "resnets.0.conv2"), pairs, losses)


def _mlp(text: Path | None) -> Training:
    sizes = (64, 96, 96, 48, 10)
    layers = [nn.Flatten()]
    for inputs, outputs in pairwise(sizes):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    sites = dict.fromkeys(("1", "3", "5", "7"), "")
    return Training(
        nn.Sequential(*layers[:-1]), sites, data.digits(), _classified, 32, onsets=(3, 60)
    )


def _last_linears(model: nn.Module, block_type: str) -> dict[str, str]:
    blocks = {n: each for n, each in model.named_modules() if type(each).__name__ == block_type}
    return {
        name: [n for n, each in block.named_modules() if isinstance(each, nn.Linear)][-1]
        for name, block in blocks.items()
    }


ARCHITECTURES: dict[str, Callable[[Path | None], Training]] = {
    "Llama": _llama,
    "ViT": _vit,
    "ResNet": _resnet,
    "UNet": _unet,
    "MLP": _mlp,
}
