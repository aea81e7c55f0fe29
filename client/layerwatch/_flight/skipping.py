"""Keeps an optimizer's `step` from changing anything."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim import Optimizer

Undo = Callable[[], None]

_TAKE_A_FLAG = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad)


def takes_flag(optimizer: Optimizer) -> bool:
    """Torch's fused optimizers skip by a flag on the device, as they do for a loss scaler.

    Not for a parameter's first update, whose state they would make all the same.
    """
    if type(optimizer) not in _TAKE_A_FLAG:
        return False
    for group in optimizer.param_groups:
        trained = (each for each in group["params"] if each.grad is not None)
        has_state = group.get("momentum") == 0 or all(map(optimizer.state.get, trained))
        if not (group.get("fused") and has_state):
            return False
    return True


def set_flag(optimizer: Optimizer, flag: Tensor) -> Undo:
    attributes = vars(optimizer)
    scalers = attributes.get("found_inf")
    attributes["found_inf"] = flag

    def undo() -> None:
        # A scaler deletes its own.
        if scalers is None:
            attributes.pop("found_inf", None)

    return undo


def hide_gradients(optimizer: Optimizer, clears: bool) -> Undo:
    """An optimizer passes over a parameter without one, its weight decay included.

    Some count their steps in their groups, so those are put back too.
    """
    groups = [(group, dict(group)) for group in optimizer.param_groups]
    hidden = [(p, p.grad) for group, _ in groups for p in group["params"] if p.grad is not None]
    for parameter, _ in hidden:
        parameter.grad = None

    def undo() -> None:
        for group, before in groups:
            group.clear()
            group.update(before)
        for parameter, gradient in hidden:
            parameter.grad = gradient.detach().zero_() if clears else gradient

    return undo
