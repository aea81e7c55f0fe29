"""Keeps the latest steps' inputs and random states, and saves those of a bad step to a file."""

import random
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from layerwatch._base.notices import Notices, logger, one_line
from layerwatch._checks import replay
from layerwatch._hooks.layers import Layer, LayerTree
from layerwatch._hooks.subscriptions import Arguments, Subscription
from layerwatch._hooks.walk import Named
from layerwatch._kernels import layouts
from layerwatch._steps.moment import Moment
from layerwatch._torch.modules import is_flat, persistent_buffers
from layerwatch_proto.messages import AlertNote

# Each file holds the model's weights.
MOST_FILES = 5
# An alert comes back within a few seconds, and a small model takes hundreds of steps in that time.
_MOST_STEPS = 4096
# About what the random states of a call take.
_CALL_BYTES = 32 << 10
# The rules whose findings are about one step.
_OF_A_STEP = ("non_finite", "explosion", "loss_spike", "gradient_spike", "odd_input")


@dataclass
class _Step:
    """The calls into the model in one step."""

    number: int
    calls: list[dict[str, Any]] = field(default_factory=list)
    size: int = 0
    is_whole: bool = True


class KeptSteps:
    """As many of the latest steps as fit in its bound. The training thread owns it."""

    def __init__(
        self, tree: LayerTree, folder: Path, most_bytes: int, rank: int, notices: Notices
    ) -> None:
        self.saved: dict[int, Path] = {}
        self._tree = tree
        self._folder = folder
        self._most_bytes = most_bytes
        self._rank = rank
        self._notices = notices
        self._steps: deque[_Step] = deque()
        self._size = 0
        self._wanted: deque[int] = deque(maxlen=MOST_FILES)
        self._was_bad = False

    def subscription(self) -> Subscription:
        return Subscription(1, 1, reaches_layers=False, on_training_pass=self._keep)

    def note_verdict(self, step: int, is_bad: bool) -> None:
        """Call before the update, while the weights are still those of that step."""
        if is_bad and not self._was_bad:
            self._save(step, step)
        self._was_bad = is_bad

    def note_alert(self, note: AlertNote) -> None:
        """The sender's thread calls this. The step is saved by the next `save_wanted`."""
        if note.rule in _OF_A_STEP and note.rank in (None, self._rank):
            self._wanted.append(note.step)

    def save_wanted(self) -> None:
        while self._wanted:
            self._save(self._wanted.popleft(), self._steps[-1].number + 1 if self._steps else 0)

    def release(self) -> None:
        self._steps.clear()
        self._size = 0

    def _keep(self, entry: Layer, inputs: Named, call: Arguments, moment: Moment) -> None:
        if moment.is_repeat or call is None:
            return
        if not self._steps or self._steps[-1].number != moment.step:
            self.save_wanted()
            self._steps.append(_Step(moment.step))
        step = self._steps[-1]
        pieces = [each for _, each in inputs if each.layout is torch.strided]
        size = _CALL_BYTES + sum(each.numel() * each.itemsize for each in pieces)
        while len(self._steps) > 1 and (
            self._size + size > self._most_bytes or len(self._steps) > _MOST_STEPS
        ):
            self._size -= self._steps.popleft().size
        if step.is_whole and self._size + size <= self._most_bytes:
            step.calls.append(_taken(entry, inputs, *call))
            step.size, self._size = step.size + size, self._size + size
        else:
            step.is_whole = False
            said = (
                f"a step is not kept: its inputs and random states take {step.size + size:,} bytes "
                f"or more, and `replay_bytes` is {self._most_bytes:,}"
            )
            self._notices.warn("replay", said)

    def _save(self, number: int, weights_step: int) -> None:
        """`weights_step` is the step that began with the weights as they are now."""
        if number in self.saved:
            return
        kept = {step.number: step.calls for step in self._steps if step.is_whole}
        if number not in kept or len(self.saved) >= MOST_FILES:
            cause = (
                "is not among the kept ones"
                if number not in kept
                else f"follows {MOST_FILES} that are"
            )
            self._notices.warn("replay", f"step {number} is not saved, as it {cause}", cause)
            return
        modules = [(x.name, m) for x in self._tree.layers if (m := x.module()) is not None]
        contents = {
            "step": number,
            "calls": kept[number],
            # A sound step, against which an explosion shows.
            "earlier_calls": kept.get(number - 1, []),
            "in_eval_mode": [name for name, module in modules if not module.training],
            "state": state_of(self._tree),
            "state_step": weights_step,
        }
        try:
            self.saved[number] = path = replay.write(contents, number, self._folder)
            logger.warning(
                "layerwatch: step %d is saved for `layerwatch.replay` in %s", number, path
            )
        except Exception as error:
            self._notices.warn(
                "replay", one_line(f"step {number} could not be saved: {error}"), "disk"
            )


def state_of(tree: LayerTree) -> dict[str, Tensor]:
    """Parameters and buffers, by the layers' names. Empty for a sharded model."""
    state = {}
    for layer in tree.layers:
        buffers = [] if (module := layer.module()) is None else persistent_buffers(module)
        for name, tensor in (*layer.own_parameters(), *buffers):
            if not is_lazy(tensor):
                if is_flat(tensor) or not layouts.is_plain(tensor):
                    return {}
                state[f"{layer.name}.{name}".removeprefix(".")] = tensor.detach()
    return state


def _taken(entry: Layer, inputs: Named, args: Any, kwargs: Any) -> dict[str, Any]:
    kinds = {tensor.device.type for _, tensor in inputs} & {"cpu", "cuda"}
    autocast = {k: torch.get_autocast_dtype(k) for k in kinds if torch.is_autocast_enabled(k)}
    generators = {"python_state": random.getstate(), "numpy_state": np.random.get_state()}
    return (
        replay.taken(args, kwargs, inputs)
        | generators
        | {"layer": entry.name, "autocast": autocast}
    )
