"""Sound ways to train that look alarming."""

import itertools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from benchmarks.detection.data import CONTEXT, Pairs, augmented
from benchmarks.detection.trial import Trial

# One that returns False does not apply to the subject.
HEALTHY: dict[str, Callable[[Trial], bool | None]] = {}


def healthy(arrange):
    HEALTHY[arrange.__name__.replace("_", " ")] = arrange


def _cosine(share: float) -> float:
    return (1 + math.cos(math.pi * min(share, 1))) / 2


def _train_only(trial: Trial, parameters: list[nn.Parameter]) -> None:
    trial.model.requires_grad_(False)
    trial.optimizer = trial.subject.optimizer([each.requires_grad_() for each in parameters])


@healthy
def plain(trial: Trial) -> None:
    trial.steps *= 3


@healthy
def no_loss_logged(trial: Trial) -> None:
    trial.logs_loss = False


@healthy
def long_warm_up_from_zero(trial: Trial) -> None:
    trial.schedule = lambda step: min(step / 300, 1)


@healthy
def cosine_decay_to_nothing(trial: Trial) -> None:
    trial.schedule = lambda step: _cosine(step / (0.7 * trial.steps))


@healthy
def linear_decay_to_nothing(trial: Trial) -> None:
    trial.schedule = lambda step: max(1 - step / 255, 0)


@healthy
def step_decay(trial: Trial) -> None:
    trial.schedule = lambda step: 0.1 ** (step // 117)


@healthy
def warm_restarts(trial: Trial) -> None:
    trial.schedule = lambda step: 3 * _cosine(step % 135 / 135)


@healthy
def one_cycle(trial: Trial) -> None:
    trial.schedule = lambda step: 0.2 + 4 * _cosine(abs(step / trial.steps - 0.4) / 0.6) ** 2


@healthy
def slow_learning(trial: Trial) -> None:
    trial.schedule = lambda step: 0.03


@healthy
def frozen_layer(trial: Trial) -> None:
    trial.target.requires_grad_(False)


@healthy
def frozen_midway(trial: Trial) -> None:
    trial.onset = 253
    trial.at_onset(lambda: trial.target.requires_grad_(False))


@healthy
def head_first_then_all(trial: Trial) -> None:
    trial.model.requires_grad_(False)
    trial.model.head.requires_grad_()
    trial.onset = 253
    trial.at_onset(trial.model.requires_grad_)


class _Adapted(nn.Module):
    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base = base
        self.down, self.up = (
            nn.Linear(base.in_features, 4, False),
            nn.Linear(4, base.out_features, False),
        )
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x))


@healthy
def adapters_on_a_trained_model(trial: Trial) -> None:
    trial.take_steps(range(100))
    trial.model.zero_grad()
    names = ["head", trial.subject.target][: 1 + isinstance(trial.target, nn.Linear)]
    adapters = {name: _Adapted(trial.model.get_submodule(name)) for name in names}
    for name, adapter in adapters.items():
        trial.model.set_submodule(name, adapter)
    _train_only(
        trial, [layer.weight for each in adapters.values() for layer in (each.down, each.up)]
    )
    trial.schedule = lambda step: min(step / 100, 1)


@healthy
def head_of_zeros(trial: Trial) -> None:
    nn.init.zeros_(trial.model.head.weight)


@healthy
def loss_scaling(trial: Trial) -> None:
    """Gradients overflow where those of float16 would."""
    trial.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30, growth_interval=25)
    trial.target.weight.register_hook(lambda gradient: gradient.half().float())


@healthy
def bfloat16(trial: Trial) -> None:
    trial.autocast, trial.steps = True, 300


@healthy
def ragged_last_batch(trial: Trial) -> None:
    count = 19 * trial.subject.batch + 2
    trial.x, trial.y = trial.x[:count], trial.y[:count]
    trial.batches = lambda: trial.shuffled(keeps_last=True)


@healthy
def varying_batch_sizes(trial: Trial) -> None:
    def cut(x: Tensor, y: Tensor) -> Pairs:
        count = int(torch.randint(max(len(x) // 4, 2), len(x) + 1, ()))
        return x[:count], y[:count]

    trial.transforms.append(cut)


@healthy
def varying_lengths_and_padding(trial: Trial) -> bool:
    def pad(x: Tensor, y: Tensor) -> Pairs:
        longest = int(torch.randint(6, CONTEXT + 1, ()))
        is_real = torch.arange(longest) < torch.randint(3, longest + 1, (len(x), 1))
        return x[:, :longest] * is_real, y[:, :longest].masked_fill(~is_real, -100)

    trial.transforms.append(pad)
    return trial.is_text


@healthy
def augmentation(trial: Trial) -> bool:
    trial.transforms.append(lambda x, y: (augmented(x), y))
    trial.validate_every = 100
    return not trial.is_text


@healthy
def mixup_on_some_batches(trial: Trial) -> bool:
    def mix(x: Tensor, y: Tensor) -> Pairs:
        share = float(torch.rand(())) if torch.rand(()) < 0.3 else 1.0
        y = nn.functional.one_hot(y, 10).float()
        return share * x + (1 - share) * x.flip(0), share * y + (1 - share) * y.flip(0)

    trial.transforms.append(mix)
    return not trial.is_text


@healthy
def validation_passes(trial: Trial) -> None:
    trial.validate_every = 25


@healthy
def memorised_small_set(trial: Trial) -> None:
    trial.x, trial.y = (each[: 3 * trial.subject.batch] for each in (trial.x, trial.y))
    trial.steps *= 2


@healthy
def one_full_batch(trial: Trial) -> None:
    batch = trial.x[: trial.subject.batch], trial.y[: trial.subject.batch]
    trial.batches = lambda: itertools.repeat(batch)


@healthy
def unshuffled_data(trial: Trial) -> None:
    def in_order() -> Iterator[Pairs]:
        size = trial.subject.batch
        return itertools.cycle(zip(trial.x.split(size), trial.y.split(size), strict=True))

    trial.batches = in_order


@healthy
def accumulation(trial: Trial) -> None:
    trial.micro_batches, trial.steps = 3, 300


@healthy
def tight_clipping(trial: Trial) -> None:
    trial.after_backward.append(lambda: nn.utils.clip_grad_norm_(trial.model.parameters(), 0.1))


@healthy
def label_smoothing_and_weight_decay(trial: Trial) -> None:
    trial.label_smoothing = 0.1
    trial.optimizer = torch.optim.AdamW(trial.model.parameters(), 3e-3, weight_decay=0.5)


@healthy
def a_layer_dropped_by_chance(trial: Trial) -> bool:
    trial.change_output(trial.subject.rectifier, lambda output: output * (torch.rand(()) > 0.3))
    return "blocks" in trial.subject.target


@healthy
def resumed(trial: Trial) -> None:
    trial.take_steps(range(300))
    trial.start_step, trial.steps = 300, 300 + trial.steps
