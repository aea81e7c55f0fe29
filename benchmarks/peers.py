"""Other ways to watch a model, each sampling every step. Each yields what to call after a step."""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from torch import nn

AfterStep = Callable[[torch.Tensor], object]


@contextmanager
def wandb_watch(model: nn.Module, folder: Path) -> Iterator[AfterStep]:
    """Parameters and their gradients only."""
    import wandb

    settings = wandb.Settings(silent=True, console="off", x_disable_stats=True)
    with wandb.init(mode="offline", dir=folder, settings=settings) as run:
        run.watch(model, log="all", log_freq=1)
        # Its service process is still starting.
        time.sleep(1)
        yield lambda loss: run.log({"loss": loss})
        run.unwatch(model)


@contextmanager
def item_hooks(model: nn.Module, folder: Path) -> Iterator[AfterStep]:
    latest = {}

    def measure(name: str, t: torch.Tensor) -> None:
        reductions = (t.mean(), t.std(), t.min(), t.max(), t.abs().mean(), t.norm())
        latest[name] = [value.item() for value in (*reductions, (t == 0).sum(), t.isnan().sum())]

    with _hooked(model, measure) as after_step:
        yield after_step


@contextmanager
def tensorboard_histograms(model: nn.Module, folder: Path) -> Iterator[AfterStep]:
    from torch.utils.tensorboard import SummaryWriter

    steps = itertools.count()
    with (
        SummaryWriter(folder / "tensorboard") as writer,
        _hooked(model, lambda name, t: writer.add_histogram(name, t.float(), next(steps))) as after,
    ):
        yield after


@contextmanager
def _hooked(model: nn.Module, measure: Callable[[str, torch.Tensor], None]) -> Iterator[AfterStep]:
    """Leaves' outputs, parameters, and the gradients of both."""

    def hook_for(name: str) -> Callable[..., None]:
        def hook(module: nn.Module, args: object, output: torch.Tensor) -> None:
            measure(f"{name}/output", output.detach())
            if output.requires_grad:
                output.register_hook(lambda gradient: measure(f"{name}/grad_output", gradient))

        return hook

    def after_step(loss: torch.Tensor) -> None:
        for name, parameter in model.named_parameters():
            measure(name, parameter.detach())
            measure(f"{name}/grad", parameter.grad)

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if not list(module.children()):
                hooks.enter_context(module.register_forward_hook(hook_for(name)))
        yield after_step


PEERS = {
    "wandb.watch": wandb_watch,
    "hooks with .item()": item_hooks,
    "TensorBoard histograms": tensorboard_histograms,
}
