"""The demo's trainings, each with its fault, and a service."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import layerwatch
from layerwatch._cli.demo.network import digits, network

STEPS = 600
# Layers are sampled at every fifth step, and the NaN comes between two of those.
FAULT_STEP, NAN_STEP = 350, 353
# Each run's name, what goes wrong in it, and when.
TRAININGS = {
    "healthy": ("nothing goes wrong", None),
    "faulty": ("`compress` loses its offset between two samples,", NAN_STEP),
    "misfed": ("the loader stops dividing its pixels by 16", FAULT_STEP),
    "jolted": ("`blocks.1.up` is rescaled by mistake", FAULT_STEP),
}
REQUESTS = 600
ODD_REQUESTS = {310: "is not divided by 16", 470: "is blank"}
_BATCH, _HELD_OUT, _VALIDATE_EVERY = 64, 360, 50


@dataclass(frozen=True)
class Trained:
    """A finished training, with what is needed to serve its model."""

    run_id: str
    model: nn.Module
    held_out: Tensor


def train(name: str, server: str, on_step: Callable[[], None], is_compiled: bool) -> Trained:
    torch.manual_seed(0)
    (images, labels), model = digits(), network()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-4)
    forward = torch.compile(model, fullgraph=True) if is_compiled else model
    config = {"lr": 3e-4, "batch": _BATCH, "fault_step": TRAININGS[name][1]}
    with layerwatch.watch(
        model, optimizer, name=name, project="demo", server=server, config=config, every=5
    ) as run:
        for step in range(STEPS):
            if step == config["fault_step"]:
                _break(name, model)
            scale = 16 if name == "misfed" and step >= FAULT_STEP else 1
            batch = torch.randint(_HELD_OUT, len(images), (_BATCH,))
            loss = nn.functional.cross_entropy(forward(scale * images[batch]), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.log(loss=loss)
            if (step + 1) % _VALIDATE_EVERY == 0:
                run.log({"val/accuracy": _accuracy(model, images[:_HELD_OUT], labels[:_HELD_OUT])})
            on_step()
    return Trained(run.id, model, images[:_HELD_OUT])


def serve(trained: Trained, server: str, on_request: Callable[[], None]) -> str:
    model = trained.model.eval()
    with layerwatch.watch(
        model, mode="serve", name="service", project="demo", server=server, window=0.1
    ) as run:
        for number in range(REQUESTS):
            image = trained.held_out[torch.randint(_HELD_OUT, (1,))]
            scale = dict(zip(ODD_REQUESTS, (16, 0), strict=True)).get(number, 1)
            with torch.no_grad(), run.label(f"request-{number}"):
                model(scale * image)
            time.sleep(0.004)
            on_request()
    return run.id


@torch.no_grad()
def _break(name: str, model: nn.Module) -> None:
    if name == "faulty":
        vars(model.get_submodule("compress"))["offset"] = 0.0
    elif name == "jolted":
        model.get_parameter("blocks.1.up.weight").mul_(25)


@torch.no_grad()
def _accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    model.eval()
    is_right: Tensor = model(images).argmax(1) == labels
    model.train()
    return is_right.float().mean()
