"""Faults that last one unsampled step, at a random depth and row, and what their alerts say."""

import random
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor, nn

import layerwatch
from benchmarks.detection.architectures import ARCHITECTURES, Training

_STEPS_AFTER = 25
# What a row is multiplied by, and where. A forward NaN is hidden from the loss in one variant.
FAULTS = {
    "NaN, forward": ("forward", torch.nan),
    "NaN, forward, with a finite loss": ("forward", torch.nan),
    "overflow, forward": ("forward", torch.inf),
    "explosion, forward": ("forward", 1e3),
    "NaN, backward": ("backward", torch.nan),
    "explosion, backward": ("backward", 1e4),
    "NaN in the input": ("input", torch.nan),
    "explosion in the input": ("input", 1e3),
    "NaN in the loss": ("loss", torch.nan),
    "explosion in the loss": ("loss", 1e4),
    "wrong targets": ("targets", 1.0),
}


class _ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x: Tensor, factors: Tensor) -> Tensor:
        context.save_for_backward(factors)
        return x.clone()

    @staticmethod
    def backward(context, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * context.saved_tensors[0].to(gradient.dtype), None


class _Fault(nn.Module):
    """Stands behind a layer. Its factors are buffers, so one compiled graph serves every case."""

    def __init__(self, layer: nn.Module, rows: int) -> None:
        super().__init__()
        self.layer = layer
        for way in ("forward", "backward"):
            self.register_buffer(f"{way}_factors", torch.ones(rows), persistent=False)

    def forward(self, *args: Tensor) -> Tensor:
        output = self.layer(*args)
        shape = (-1, *[1] * (output.ndim - 1))
        output = output * self.forward_factors.view(shape).to(output.dtype)
        return _ScaledGradient.apply(output, self.backward_factors.view(shape))


@dataclass(frozen=True)
class Outcome:
    """How the first warning of a run compares with what was planted. None does not apply."""

    alerts: int
    is_placed: bool
    has_row_first: bool | None
    message: str


@dataclass(frozen=True)
class OneStep:
    """One training with one fault, or with `fault` None, a healthy one."""

    architecture: str
    is_compiled: bool
    fault: str | None
    seed: int

    def train(
        self, server: str, text: Path | None
    ) -> tuple[str, int, str | None, str | None] | None:
        """The run's id, and the step, block and row's label of its fault. None if it cannot be."""
        draw = random.Random(self.seed)
        torch.manual_seed(self.seed)
        training = ARCHITECTURES[self.architecture](text)
        side, factor = FAULTS[self.fault] if self.fault else ("", 1.0)
        if side == "input" and not training.batch()[0].is_floating_point():
            return None
        faults = {block: _plant(training, block, site) for block, site in training.sites.items()}
        step = 10 * draw.randrange(*training.onsets) + draw.randrange(1, 10)
        block, factors = draw.choice(list(faults)), torch.ones(training.rows)
        # A fifth of them strike the whole batch, and then no row is to blame.
        row = draw.randrange(training.rows) if draw.random() < 0.8 or side == "targets" else None
        factors[slice(None) if row is None else row] = factor
        model, optimizer = training.model, training.optimizer
        if self.is_compiled:
            _forget_other_graphs(self.architecture)
        forward = torch.compile(model) if self.is_compiled else model
        name = f"{self.architecture}: {self.fault or 'healthy'}"
        with layerwatch.watch(model, optimizer, server=server, name=name) as run:
            for now in range(step + _STEPS_AFTER if self.fault else 3 * step):
                (x, y), where = training.batch(), side if now == step else ""
                for way in ("forward", "backward"):
                    buffer = faults[block].get_buffer(f"{way}_factors")
                    buffer.copy_(factors if where == way else torch.ones(()))
                if where == "input":
                    x = x * factors.view(-1, *[1] * (x.ndim - 1))
                elif where == "targets":
                    y = training.with_wrong_target(y, row)
                with run.label([f"{now}/{at}" for at in range(training.rows)]):
                    losses = training.losses(forward, x, y)
                if self.fault and "finite loss" in self.fault:
                    losses = losses.nan_to_num(0.0)
                loss = (losses * factors if where == "loss" else losses).mean()
                optimizer.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                run.log(loss=loss)
        origin = {"input": "", "loss": None, "targets": None}.get(side, block)
        return run.id, step, origin, None if row is None else f"{step}/{row}"


@lru_cache(maxsize=1)
def _forget_other_graphs(architecture: str) -> None:
    """The cases of one architecture share their graphs, as a sweep's trials do."""
    torch.compiler.reset()


def _plant(training: Training, block: str, site: str) -> _Fault:
    path = f"{block}.{site}".removesuffix(".")
    fault = _Fault(training.model.get_submodule(path), training.rows)
    training.model.set_submodule(path, fault)
    return fault


def cases(seed: int, repeats: int, compiled: Sequence[bool]) -> Iterator[OneStep]:
    for architecture in ARCHITECTURES:
        for is_compiled in compiled:
            for fault in (None, *FAULTS):
                for repeat in range(1 if is_compiled else repeats):
                    key = f"{architecture} {is_compiled} {fault} {repeat} {seed}"
                    yield OneStep(architecture, is_compiled, fault, zlib.crc32(key.encode()))


def outcome(alerts: list[dict], step: int, origin: str | None, label: str | None) -> Outcome:
    warnings = [alert for alert in alerts if alert["severity"] != "info"]
    if not warnings:
        return Outcome(0, False, None if label is None else False, "no alert")
    first = min(warnings, key=lambda alert: alert["step"])
    layer, labels = first["layer"], [row["label"] for row in first["rows"]]
    is_there = layer == origin or bool(origin and layer and layer.startswith(f"{origin}."))
    is_placed = first["step"] == first["since"] == step and is_there
    said = f"planted at step {step} in {origin!r}, row {label}: {first['message']}"
    return Outcome(len(warnings), is_placed, None if label is None else labels[:1] == [label], said)


def summary(outcomes: dict[OneStep, Outcome], share: Callable[[list[bool]], str]) -> Iterator[str]:
    """One row with wrong targets seldom moves the loss enough to be a fault, so it stands apart."""
    yield "| one-step faults | exact step and block | right row first | one alert |"
    yield "|---|---|---|---|"
    faulty = {c: o for c, o in outcomes.items() if c.fault not in (None, "wrong targets")}
    groups = {"all": faulty}
    for case, each in faulty.items():
        for group in ("compiled" if case.is_compiled else "eager", case.architecture, case.fault):
            groups.setdefault(group, {})[case] = each
    groups["wrong targets, where they raised an alert"] = {
        c: o for c, o in outcomes.items() if c.fault == "wrong targets" and o.alerts
    }
    order = ["all", "eager", "compiled", *ARCHITECTURES, *FAULTS]
    for group in sorted(groups, key=lambda name: [*order, name].index(name)):
        own = groups[group].values()
        rows = [each.has_row_first for each in own if each.has_row_first is not None]
        cells = ([e.is_placed for e in own], rows, [e.alerts == 1 for e in own])
        yield f"| {group} | {' | '.join(map(share, cells))} |"
    healthy = {case: each for case, each in outcomes.items() if case.fault is None}
    yield f"\nhealthy runs with a warning: {share([bool(e.alerts) for e in healthy.values()])}"
    for case, each in outcomes.items():
        is_wrong = not each.is_placed or each.has_row_first is False or each.alerts > 1
        if is_wrong and (each.alerts or case in faulty):
            yield f"{case}: {each.alerts} alerts, {each.message}"
