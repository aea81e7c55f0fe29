"""`check_model`."""

import random
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from layerwatch._base import arguments
from layerwatch._checks.model.batch import Batch
from layerwatch._checks.model.leaks import UntestableError, find_leak
from layerwatch._checks.model.problems import problems_of
from layerwatch._checks.model.report import ModelReport, rows_of
from layerwatch._checks.model.sandbox import sandboxed
from layerwatch._checks.model.sequence import objective_problems
from layerwatch._checks.model.trial import run_trial
from layerwatch._hooks.layers import unwrapped
from layerwatch._torch.modules import is_flat
from layerwatch._torch.tensors import is_distributed


def check_model(
    model: nn.Module,
    inputs: object,
    *,
    loss: Callable[[Any], Tensor] | None = None,
    batch_dim: int = 0,
    causal: bool | None = None,
    quiet: bool = False,
) -> ModelReport:
    """Run one batch through a model, and print its layers and what is wrong with it.

    The model, its gradients, any run that watches it and the random generators stay as they were.

    Args:
        inputs: One argument, a tuple of positional ones, or a dict of keyword ones.
        loss: A function of the model's output. By default, a random projection of all of it.
        batch_dim: The dimension of the inputs that holds the samples.
        causal: Whether a position must not see later ones. By default, that goes by the labels
            that the loss shows, and by the model's class.
        quiet: Print nothing.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be a torch.nn.Module, not {type(model).__name__}")
    if loss is not None and not callable(loss):
        raise TypeError(f"`loss` must be a function of the model's output, not {loss!r}")
    batch_dim = arguments.whole_number("batch_dim", batch_dim, 0)
    causal = None if causal is None else arguments.flag("causal", causal)
    model = unwrapped(model)
    batch = Batch(inputs, model)
    if any(is_distributed(parameter) or is_flat(parameter) for parameter in model.parameters()):
        raise ValueError("the model is sharded: check it before sharding it")
    with sandboxed(model) as stand_in:
        trial = run_trial(stand_in, batch, loss)
        problems, rows, notes = problems_of(trial), rows_of(trial), []
    try:
        problems += filter(None, [find_leak(model, batch, batch_dim)])
    except UntestableError as error:
        notes.append(f"Leaks between samples were not tested: {error}.")
    try:
        for problem in objective_problems(model, batch, batch_dim, trial.objective, causal):
            problems.append(problem)
    except UntestableError as error:
        notes.append(f"Leaks from later positions were not tested: {error}.")
    report = ModelReport(rows, problems, notes)
    if not quiet:
        # Importing rich draws from the global generator.
        state = random.getstate()
        print(report)
        random.setstate(state)
    return report
