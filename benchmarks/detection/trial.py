"""One training run with default settings, which a fault or a healthy variation alters."""

from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

import layerwatch
from benchmarks.detection import data
from benchmarks.detection.subjects import Subject

_HELD_OUT_ITEMS = 256


class Trial:
    def __init__(self, subject: Subject, seed: int, steps: int, text: Path | None = None) -> None:
        torch.manual_seed(seed)
        self.subject = subject
        self.is_text = subject.data == "text"
        x, y = data.text(text) if self.is_text else getattr(data, subject.data)()
        self.held_out = x[:_HELD_OUT_ITEMS], y[:_HELD_OUT_ITEMS]
        self.x, self.y = x[_HELD_OUT_ITEMS:], y[_HELD_OUT_ITEMS:]
        self.model = subject.build()
        self.optimizer = subject.optimizer(self.model.parameters())
        self.target = self.model.get_submodule(subject.target)
        self.steps, self.step, self.start_step = steps, 0, 0
        # The first step of a fault, and what may be changed for it.
        self.onset = 0
        self.batches: Callable[[], Iterator[data.Pairs]] = self.shuffled
        self.transforms: list[Callable[[Tensor, Tensor], data.Pairs]] = []
        self.before_step: list[Callable[[], object]] = []
        self.after_backward: list[Callable[[], object]] = []
        self.loss_factor: Callable[[], float] = lambda: 1.0
        self.clears_gradients: Callable[[], bool] = lambda: True
        self.schedule: Callable[[int], float] | None = None
        self.scaler = torch.amp.GradScaler("cpu", enabled=False)
        self.autocast = False
        self.label_smoothing = 0.0
        self.micro_batches, self.validate_every = 1, 0
        self.logs_loss = True

    @property
    def is_faulty(self) -> bool:
        return self.step >= self.onset

    def at_onset(self, action: Callable[[], object]) -> None:
        self.before_step.append(lambda: self.step == self.onset and action())

    def change_inputs(self, change: Callable[[Tensor], Tensor], once: bool = False) -> None:
        def transform(x: Tensor, y: Tensor) -> data.Pairs:
            is_due = self.step == self.onset if once else self.is_faulty
            return change(x) if is_due else x, y

        self.transforms.append(transform)

    def change_output(self, layer: str, change: Callable[[Tensor], Tensor]) -> None:
        self.model.get_submodule(layer).register_forward_hook(
            lambda module, inputs, output: change(output) if self.is_faulty else None
        )

    def shuffled(self, keeps_last: bool = False) -> Iterator[data.Pairs]:
        while True:
            for index in torch.randperm(len(self.x)).split(self.subject.batch):
                if keeps_last or len(index) == self.subject.batch:
                    yield self.x[index], self.y[index]

    def train(self, **options: object) -> str:
        scaler = self.scaler if self.scaler.is_enabled() else None
        with layerwatch.watch(
            self.model, self.optimizer, scaler=scaler, start_step=self.start_step, **options
        ) as run:
            self.take_steps(range(self.start_step, self.steps), run)
        return run.id

    def take_steps(self, steps: range, run: layerwatch.Run | None = None) -> None:
        batches = self.batches()
        for self.step in steps:
            with torch.no_grad():
                for action in self.before_step:
                    action()
            for group in self.optimizer.param_groups if self.schedule else ():
                group["lr"] = group.setdefault("base", group["lr"]) * self.schedule(self.step)
            if self.clears_gradients():
                self.optimizer.zero_grad()
            losses = [self._backward(*next(batches)) for _ in range(self.micro_batches)]
            for action in self.after_backward:
                action()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            if run is not None and self.logs_loss:
                run.log(loss=sum(losses))
            if (
                run is not None
                and self.validate_every
                and (self.step + 1) % self.validate_every == 0
            ):
                self._validate(run)

    def _backward(self, x: Tensor, y: Tensor) -> Tensor:
        for transform in self.transforms:
            x, y = transform(x, y)
        loss = self._loss(x, y) * self.loss_factor() / self.micro_batches
        self.scaler.scale(loss).backward()
        return loss.detach()

    def _loss(self, x: Tensor, y: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=self.autocast):
            logits = self.model(x).float().flatten(0, -2)
        targets = y if y.is_floating_point() else y.flatten()
        return nn.functional.cross_entropy(logits, targets, label_smoothing=self.label_smoothing)

    def _validate(self, run: layerwatch.Run) -> None:
        was_training = self.model.training
        self.model.eval()
        with torch.no_grad():
            pieces = zip(*(each.split(64) for each in self.held_out), strict=True)
            run.log({"val/loss": torch.stack([self._loss(x, y) for x, y in pieces]).mean()})
        self.model.train(was_training)
