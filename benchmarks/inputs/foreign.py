"""Models with their usual requests and foreign ones: images, and text through an encoder."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
import transformers
from sklearn.datasets import load_sample_images
from torch import nn
from torch.nn import functional

from benchmarks.detection import data

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_KNOWN_CLASSES, _WORDS = 8, 8


@dataclass(frozen=True)
class Service:
    """Each request is one row. The peer is fitted on `known`, with its true labels."""

    model: nn.Module
    features: Callable[[torch.Tensor], torch.Tensor]
    known: data.Pairs
    usual: torch.Tensor
    foreign: dict[str, torch.Tensor]


def _like(images: torch.Tensor, usual: torch.Tensor) -> torch.Tensor:
    """Each with the mean and the spread of a usual image, so that its moments show nothing."""
    dimensions = {"dim": (1, 2, 3), "keepdim": True}
    plain = (images - images.mean(**dimensions)) / images.std(**dimensions).clamp(min=0.02)
    usual = usual[: len(images)]
    return (plain * usual.std(**dimensions) + usual.mean(**dimensions)).clamp(0, 1)


@cache
def images() -> Service:
    torch.manual_seed(0)
    pixels, labels = data.fashion()
    is_known = labels < _KNOWN_CLASSES
    x, y = pixels[is_known], labels[is_known]
    stages = [nn.Conv2d(1, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU(), nn.Flatten()]
    body = nn.Sequential(*stages, nn.Linear(32 * 36, 96), nn.ReLU())
    model = nn.Sequential(body, nn.Linear(96, _KNOWN_CLASSES))
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(1200):
        chosen = torch.randint(24_000, (64,))
        optimizer.zero_grad()
        functional.cross_entropy(model(x[chosen]), y[chosen]).backward()
        optimizer.step()
    photos = torch.stack(
        [torch.tensor(each).float().mean(2) for each in load_sample_images().images]
    )
    patches = (photos / 255).unfold(1, 56, 14).unfold(2, 56, 14).reshape(-1, 1, 56, 56)
    foreign = {
        "digits": _like(functional.interpolate(data.digits()[0], 28, mode="bilinear"), x),
        "photographs": _like(functional.avg_pool2d(patches, 2), x),
        "bags and boots, which it has not learnt": pixels[~is_known],
    }
    return Service(model.eval(), body, (x[:24_000], y[:24_000]), x[24_000:], foreign)


class Classifier(nn.Module):
    """A pretrained encoder under a linear head."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.encoder = transformers.AutoModel.from_pretrained(ENCODER, num_hidden_layers=3)
        self.head = nn.Linear(self.encoder.config.hidden_size, classes)

    def features(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.encoder(input_ids).last_hidden_state.mean(1)

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.features(input_ids))


@cache
def text() -> Service:
    """It sorts pieces of Python's help by their topic. The licences are another kind of prose."""
    from importlib.metadata import distributions
    from pydoc_data.topics import topics

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)

    def pieces(prose: str) -> torch.Tensor:
        words = [word for word in prose.split() if word.isalpha()]
        ids = torch.tensor(
            tokenizer(" ".join(words), add_special_tokens=False, verbose=False).input_ids
        )
        rows = ids.unfold(0, _WORDS, _WORDS // 2)
        rows = functional.pad(rows, (1, 0), value=tokenizer.cls_token_id)
        return functional.pad(rows, (0, 1), value=tokenizer.sep_token_id)

    own = [pieces(prose) for prose in sorted(topics.values(), key=len)[-6:]]
    x, y = torch.cat(own), torch.cat([torch.full((len(p),), n) for n, p in enumerate(own)])
    x, y = (
        each[torch.randperm(len(x), generator=torch.Generator().manual_seed(0))] for each in (x, y)
    )
    model = Classifier(len(own)).eval()
    with torch.no_grad():
        features = torch.cat([model.features(rows) for rows in x[:2000].split(256)])
    optimizer = torch.optim.Adam(model.head.parameters(), 1e-2)
    for _ in range(200):
        optimizer.zero_grad()
        functional.cross_entropy(model.head(features), y[:2000]).backward()
        optimizer.step()
    licences = (each.metadata.get("License") or "" for each in distributions())
    foreign = {"licences": pieces(" ".join(sorted(licences, key=len)[-3:]))}
    return Service(model, model.features, (x[:2000], y[:2000]), x[2000:], foreign)
