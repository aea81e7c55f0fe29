"""Describes the elements of a tensor that break a rule."""

from collections.abc import Callable

import torch
from torch import Tensor

from layerwatch._kernels import layouts
from layerwatch._torch.modes import isolated

_SHOWN = 3
_COMPARABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def offenders(tensor: Tensor, is_wrong: Callable[[Tensor], Tensor], what: str) -> str | None:
    """As in "has 2 of 96 values above 1: 1.5 at [0, 3], 2 at [4, 1]". None if there are none."""
    plain, zeros = layouts.plain_elements(tensor)
    count, total, examples = 0, zeros, []
    with isolated():
        if zeros and is_wrong(torch.zeros(1)).all():
            count, examples = zeros, ["0"]
        for piece in plain:
            values = piece.detach().cpu()
            if values.dtype not in _COMPARABLE and not values.is_complex():
                values = values.double()
            wrong = is_wrong(values).flatten()
            count, total = count + int(wrong.sum()), total + len(wrong)
            examples += _examples(values, wrong, has_places=layouts.is_plain(tensor))
    if not count:
        return None
    listed = ", ".join(examples[:_SHOWN]) + ", and more" * (count > _SHOWN)
    return f"has {count:,} of {total:,} values {what}: {listed}"


def nonfinite(tensor: Tensor) -> str | None:
    return offenders(tensor, lambda values: ~values.isfinite(), "not finite")


def _examples(values: Tensor, wrong: Tensor, has_places: bool) -> list[str]:
    found = []
    for position in wrong.nonzero()[:_SHOWN, 0]:
        index = [int(each) for each in torch.unravel_index(position, values.shape)]
        place = f" at {index}" if has_places and index else ""
        found.append(f"{values[tuple(index)].item():.8g}{place}")
    return found
