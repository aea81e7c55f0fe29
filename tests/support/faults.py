"""A small training in which one row of one step can be made to go wrong."""

import torch
from torch import nn

ROWS, ROW, STEP = 8, 5, 23
NAN, INF = torch.nan, torch.inf


class ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x, factors):
        context.save_for_backward(factors)
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0].to(gradient.dtype), None


class Fault(nn.Module):
    """Multiplies the rows, or their gradients, by its buffers."""

    def __init__(self):
        super().__init__()
        self.register_buffer("going_forward", torch.ones(ROWS, 1), persistent=False)
        self.register_buffer("going_back", torch.ones(ROWS, 1), persistent=False)

    def forward(self, x):
        return ScaledGradient.apply(x * self.going_forward.to(x.dtype), self.going_back)


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm, self.fc, self.fault = norm(16), nn.Linear(16, 16), Fault()

    def forward(self, x):
        return x + self.fault(self.fc(self.norm(x)).tanh())


class Model(nn.Module):
    def __init__(self, depth=3, norm=nn.LayerNorm, call=lambda block, x: block(x)):
        super().__init__()
        self.stem = nn.Linear(4, 16)
        self.blocks = nn.ModuleList(Block(norm) for _ in range(depth))
        self.head = nn.Linear(16, 2)
        self.call = call

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = self.call(block, x)
        return self.head(x)


def adam(model, **options):
    return torch.optim.AdamW(model.parameters(), 1e-3, **options)


def pairs(step, rows=ROWS):
    x = torch.randn(rows, 4, generator=torch.Generator().manual_seed(step))
    return x, x[:, :2] + x[:, 2:].square()


def factors(value, row=ROW):
    found = torch.ones(ROWS, 1)
    found[row] = value
    return found


def loss_of(model, step, where=None, by=None, forward=None, block=1):
    """`where` is "input", "forward", "backward" or "loss", and `by` holds each row's factor."""
    (x, y), fault = pairs(step), model.blocks[block].fault
    fault.going_forward.copy_(by if where == "forward" else 1)
    fault.going_back.copy_(by if where == "backward" else 1)
    errors = (
        (model if forward is None else forward)(x * by if where == "input" else x) - y
    ).square()
    return (errors * by if where == "loss" else errors).mean()


def train(model, optimizer, run, where, by, steps=STEP + 4, at=(STEP,), **options):
    """With clipping, which hides a spike from the optimizer."""
    for step in range(steps):
        with run.label([f"{step}/{row}" for row in range(ROWS)]):
            loss = loss_of(model, step, where if step in at else None, by, **options)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        run.log(loss=loss)


def warnings_of(client, run):
    run.close()
    return [alert for alert in client.alerts(run.id) if alert["severity"] != "info"]


def told(alert):
    return alert["rule"], alert["step"], alert["layer"], [row["label"] for row in alert["rows"]]
