"""The planted faults. Each has sizes, from a plain case down to one that is hard to see."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from benchmarks.detection.data import VOCABULARY, Pairs
from benchmarks.detection.subjects import Subject
from benchmarks.detection.trial import Trial


def _target(subject: Subject) -> set[str]:
    return {subject.target}


def _target_or_rectifier(subject: Subject) -> set[str]:
    return {subject.target, subject.rectifier}


def _input(subject: Subject) -> set[str]:
    return {""}


def _images(subject: Subject) -> bool:
    return subject.data != "text"


def _text(subject: Subject) -> bool:
    return subject.data == "text"


@dataclass(frozen=True)
class Fault:
    plant: Callable[[Trial, float], object]
    sizes: tuple[float, ...]
    # The layers that count as its origin, if it has one.
    origins: Callable[[Subject], set[str]] | None
    applies: Callable[[Subject], bool]
    # Whether it is tried from step 0, and whether from a later one.
    at_start: bool
    later: bool


FAULTS: dict[str, Fault] = {}


def fault(sizes=(1,), origins=None, applies=lambda subject: True, at_start=False, later=True):
    def register(plant):
        name = plant.__name__.replace("_", " ")
        FAULTS[name] = Fault(plant, sizes, origins, applies, at_start, later)

    return register


@fault(origins=_target, at_start=True)
def nan_in_a_layer(trial: Trial, size: float) -> None:
    trial.change_output(trial.subject.target, lambda output: output.log())


@fault(origins=_input, applies=_images)
def nan_in_one_input(trial: Trial, size: float) -> None:
    trial.change_inputs(lambda x: x.index_fill(0, torch.tensor([0]), math.nan), once=True)


@fault(origins=_target, at_start=True)
def detached_output(trial: Trial, size: float) -> None:
    trial.change_output(trial.subject.target, Tensor.detach)


def _scale_gradient(trial: Trial, factor: float) -> None:
    def hook(output: Tensor) -> Tensor:
        if output.requires_grad:
            output.register_hook(lambda gradient: gradient * factor)
        return output

    trial.change_output(trial.subject.target, hook)


@fault((1e-6, 1e-3, 0.02), _target)
def gradient_shrunk(trial: Trial, size: float) -> None:
    _scale_gradient(trial, size)


@fault((1000, 100, 20), _target)
def gradient_amplified(trial: Trial, size: float) -> None:
    _scale_gradient(trial, size)


@fault(at_start=True)
def no_zero_grad(trial: Trial, size: float) -> None:
    trial.clears_gradients = lambda: not trial.is_faulty


@fault((50, 5, 1), _target_or_rectifier, at_start=True)
def bias_pushed_down(trial: Trial, size: float) -> None:
    trial.at_onset(lambda: trial.target.bias.sub_(size))


@fault((30, 10), lambda subject: {subject.tanh, "fc3"}, lambda subject: bool(subject.tanh))
def tanh_driven_hard(trial: Trial, size: float) -> None:
    tanh = trial.model.get_submodule(trial.subject.tanh)
    tanh.register_forward_pre_hook(lambda _, inputs: inputs[0] * size if trial.is_faulty else None)


@fault(origins=_target, at_start=True)
def missing_from_the_optimizer(trial: Trial, size: float) -> None:
    group, left_out = trial.optimizer.param_groups[0], set(trial.target.parameters())
    trial.at_onset(lambda: group.update(params=[p for p in group["params"] if p not in left_out]))
    trial.after_backward.append(lambda: trial.step % 10 == 5 and trial.target.zero_grad())


@fault(at_start=True)
def learning_rate_of_zero(trial: Trial, size: float) -> None:
    trial.schedule = lambda step: float(step < trial.onset)


@fault((1000, 100, 30), at_start=True)
def learning_rate_too_high(trial: Trial, size: float) -> None:
    trial.schedule = lambda step: size if step >= trial.onset else 1.0


@fault((1e-6, 1e-4), at_start=True, later=False)
def learning_rate_too_low(trial: Trial, size: float) -> None:
    trial.schedule = lambda step: size


@fault((10, 2, 1.4), _target)
def weights_rescaled(trial: Trial, size: float) -> None:
    trial.at_onset(lambda: trial.target.weight.mul_(size))


@fault((1.03, 1.012), _target)
def weights_growing(trial: Trial, size: float) -> None:
    trial.before_step.append(lambda: trial.is_faulty and trial.target.weight.mul_(size))


@fault((100, 10, 5), _target)
def activations_rescaled(trial: Trial, size: float) -> None:
    trial.change_output(trial.subject.target, lambda output: output * size)


@fault((1000, 50), _target, at_start=True, later=False)
def initial_weights_too_large(trial: Trial, size: float) -> None:
    trial.at_onset(lambda: trial.target.weight.mul_(size))


@fault((1e-4, 0.02), at_start=True, later=False)
def initial_weights_too_small(trial: Trial, size: float) -> None:
    layers = [each for each in trial.model.modules() if isinstance(each, nn.Linear | nn.Conv2d)]
    trial.at_onset(lambda: [layer.weight.mul_(size) for layer in layers])


@fault(origins=_target, at_start=True, later=False)
def initial_weights_constant(trial: Trial, size: float) -> None:
    trial.at_onset(lambda: trial.target.weight.fill_(0.01))


@fault(at_start=True)
def eval_mode(trial: Trial, size: float) -> None:
    trial.at_onset(trial.model.eval)


@fault()
def overflow_at_every_scale(trial: Trial, size: float) -> None:
    trial.scaler = torch.amp.GradScaler("cpu")
    trial.after_backward.append(lambda: trial.is_faulty and trial.target.weight.grad.mul_(math.inf))


@fault((1, 0.5, 0.2), at_start=True)
def labels_shuffled(trial: Trial, size: float) -> None:
    def shuffle(x: Tensor, y: Tensor) -> Pairs:
        wrong = torch.randint_like(y, VOCABULARY if trial.is_text else 10)
        return x, torch.where(torch.rand(y.shape) < size * trial.is_faulty, wrong, y)

    trial.transforms.append(shuffle)


@fault()
def wrong_labels_in_one_batch(trial: Trial, size: float) -> None:
    classes = VOCABULARY if trial.is_text else 10
    trial.transforms.append(lambda x, y: (x, (y + (trial.step == trial.onset)) % classes))


@fault()
def loss_negated(trial: Trial, size: float) -> None:
    trial.loss_factor = lambda: -1.0 if trial.is_faulty else 1.0


@fault((1000, 10))
def loss_rescaled(trial: Trial, size: float) -> None:
    trial.loss_factor = lambda: size if trial.is_faulty else 1.0


@fault((255, 2, 1.2), _input, _images)
def inputs_rescaled(trial: Trial, size: float) -> None:
    trial.change_inputs(lambda x: x * size)


@fault((255,), _input, _images, at_start=True, later=False)
def inputs_never_normalised(trial: Trial, size: float) -> None:
    trial.change_inputs(lambda x: x * size)


@fault((255, 3, 1.5), _input, _images)
def one_batch_rescaled(trial: Trial, size: float) -> None:
    trial.change_inputs(lambda x: x * size, once=True)


@fault(origins=_input)
def one_blank_batch(trial: Trial, size: float) -> None:
    trial.change_inputs(torch.zeros_like, once=True)


@fault(origins=_input, at_start=True)
def constant_inputs(trial: Trial, size: float) -> None:
    trial.change_inputs(lambda x: torch.full_like(x, 3))


@fault(origins=_input)
def one_batch_repeated(trial: Trial, size: float) -> None:
    def batches() -> Iterator[Pairs]:
        for batch in trial.shuffled():
            yield batch
            while trial.step > trial.onset:
                yield batch

    trial.batches = batches


@fault((0.3, 0.05, 0.005), _input, _images)
def noisy_inputs(trial: Trial, size: float) -> None:
    trial.change_inputs(lambda x: x + size * torch.randn_like(x))


@fault(origins=_input, applies=_images)
def inputs_upside_down(trial: Trial, size: float) -> None:
    trial.change_inputs(lambda x: x.flip(-2))


@fault(origins=_input, applies=_images)
def inputs_transposed(trial: Trial, size: float) -> None:
    trial.change_inputs(lambda x: x.transpose(-1, -2))


@fault((3, 1), _input, _images)
def inputs_shifted(trial: Trial, size: float) -> None:
    trial.change_inputs(lambda x: x.roll(int(size), -1))


@fault((0.01, 0.002), _input, _images)
def brightness_drifting(trial: Trial, size: float) -> None:
    trial.change_inputs(lambda x: x + size * (trial.step - trial.onset))


@fault(origins=_input)
def dtype_changed(trial: Trial, size: float) -> None:
    trial.autocast = not trial.is_text
    trial.change_inputs(lambda x: x.int() if trial.is_text else x.bfloat16())


@fault((1, 0.3, 0.1), _input, _text)
def random_tokens(trial: Trial, size: float) -> None:
    def replace(x: Tensor) -> Tensor:
        return torch.where(torch.rand(x.shape) < size, torch.randint_like(x, VOCABULARY), x)

    trial.change_inputs(replace)


@fault(origins=_input, applies=_text)
def ids_off_by_one(trial: Trial, size: float) -> None:
    trial.change_inputs(lambda x: (x + 1) % VOCABULARY)


@fault((0.75, 0.25, 0.1), _input, _text)
def more_padding(trial: Trial, size: float) -> None:
    trial.change_inputs(lambda x: x * (torch.arange(x.shape[1]) < (1 - size) * x.shape[1]))


@fault((8, 30), _input, _text)
def truncated_to(trial: Trial, size: float) -> None:
    end = int(size)
    trial.transforms.append(lambda x, y: (x[:, :end], y[:, :end]) if trial.is_faulty else (x, y))
