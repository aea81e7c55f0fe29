"""Optimizers that step float32 copies of a model in bfloat16."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

from tests.support import faults

SCALE = 1024.0


def one_each(parameters):
    copies = [each.detach().float().requires_grad_() for each in parameters]
    return copies, copies


def one_flat(parameters):
    flat = parameters_to_vector(parameters).detach().float().requires_grad_()
    return [flat], flat.detach().split([each.numel() for each in parameters])


class Mixed:
    """As such optimizers are written: it unscales into the copies, steps, and copies back."""

    def __init__(self, model, copy, split):
        self.parameters = list(model.parameters())
        self.held, self.copies = copy(self.parameters)
        self.inner = torch.optim.SGD(split(self.held), 1e-3)

    def zero_grad(self):
        for each in self.parameters:
            each.grad = None

    @torch.no_grad()
    def step(self):
        self.gradients = [each.grad.float() / SCALE for each in self.parameters]
        whole = [parameters_to_vector(self.gradients)]
        for each, gradient in zip(self.held, self.gradients[: len(self.held)], strict=True):
            each.grad = gradient if len(self.held) > 1 else whole[0]
        self.zero_grad()
        self.inner.step()
        for each, copy in zip(self.parameters, self.copies, strict=True):
            each.copy_(copy.view_as(each))


def by_dimensions(copies):
    return [{"params": [each for each in copies if each.ndim == n]} for n in (1, 2)]


def backwards(copies):
    return [{"params": [each]} for each in reversed(copies)]


def step(model, optimizer):
    (model(faults.pairs(0)[0].bfloat16()).float().square().mean() * SCALE).backward()
    optimizer.step()


@pytest.mark.parametrize(
    ("copy", "split"), [(one_each, list), (one_each, by_dimensions), (one_flat, list)]
)
def test_the_copies_are_recorded_under_the_models_names(watch, read, client, copy, split):
    model = faults.Model().bfloat16()
    optimizer = Mixed(model, copy, split)
    run, before = watch(model, optimizer), [each.detach().clone() for each in optimizer.copies]
    step(model, optimizer)
    changes = [new.detach() - old for new, old in zip(optimizer.copies, before, strict=True)]
    names = [name for name, _ in model.named_parameters()]
    kinds = {"param": before, "param_grad": optimizer.gradients, "update": changes}
    for kind, tensors in kinds.items():
        found = {f"{r['layer']}.{r['tensor']}": r["l2"] for r in read(run, kind=kind)}
        expected = {name: each.norm().item() for name, each in zip(names, tensors, strict=True)}
        assert found == pytest.approx(expected, rel=1e-4)
    assert client.run(run.id)["skipped"] == {}
    assert all(p["in_optimizer"] for each in client.layers(run.id) for p in each["parameters"])


def test_equal_copies_in_an_unknown_order_are_not_guessed_at(watch, read, client):
    model = faults.Model().bfloat16()
    optimizer = Mixed(model, one_each, backwards)
    run = watch(model, optimizer)
    step(model, optimizer)
    linear = {name for name, each in model.named_modules() if isinstance(each, nn.Linear)}
    assert {record["layer"] for record in read(run, kind="update")} == linear
    assert client.run(run.id)["skipped"] == {"the optimizer holds other tensors": 6}
