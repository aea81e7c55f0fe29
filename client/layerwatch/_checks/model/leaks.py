"""Finds samples that affect each other, by replacing one and seeing which outputs change.

Unlike a gradient, this works for token ids too. Batch norm mixes by design, so it is set to eval.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from layerwatch._base.text import quoted
from layerwatch._checks.attachment import Attachment
from layerwatch._checks.model.batch import Batch
from layerwatch._checks.model.problems import Problem
from layerwatch._checks.model.sandbox import sandboxed
from layerwatch._checks.tap import Seen
from layerwatch._hooks.layers import Layer
from layerwatch._kernels import layouts
from layerwatch._torch.modules import BatchNorm

# The tensor, its place among those that a layer has shown, and the layer whose code made it.
_Shown = dict[tuple[str, str, str, int], tuple[Tensor, Layer | None]]


class UntestableError(Exception):
    """The model cannot be tested for leaks. The text is the reason."""


def find_leak(model: nn.Module, batch: Batch, batch_dim: int) -> Problem | None:
    first = next((tensor for tensor in batch.tensors if _has(tensor, batch_dim)), None)
    size = 0 if first is None or batch.is_packed else first.shape[batch_dim]
    if first is None or size < 2:
        raise UntestableError(f"the batch has no two samples along dimension {batch_dim}")
    run = partial(shown_in, model, batch)
    plain = run()
    results = [
        key for key, (t, _) in plain.items() if key[:2] == ("", "output") and size in t.shape
    ]
    if not results:
        raise UntestableError("no output has a dimension of the batch's size")
    again = run()
    if any(key not in again or changed(plain[key][0], again[key][0]).any() for key in results):
        raise UntestableError("the model gives other outputs each time, even from the same seed")
    has_effect = False
    # Both ends, since a recurrence over the wrong dimension leaks in one direction only.
    for sample, donor in ((0, size - 1), (size - 1, 0)):
        try:
            other = run(partial(_replace, first, batch_dim, sample, donor))
        except Exception as error:
            raise UntestableError(f"with one sample replaced, the model raised {error!r}") from None
        changes = {
            key: changed(tensor, other[key][0])
            for key, (tensor, _) in plain.items()
            if key in other and size in tensor.shape and tensor.shape == other[key][0].shape
        }
        has_effect |= any(change.any() for change in changes.values())
        has_spread = {key: _has_spread(change, size, sample) for key, change in changes.items()}
        if any(map(has_spread.get, results)):
            maker = first_maker(plain, has_spread)
            said = (
                f"Samples leak into each other in {quoted(maker)}: changing sample {sample} "
                "changed the outputs of others. Look for a reshape, a softmax, a mean or a "
                "`batch_first` that takes the batch for another dimension."
            )
            return Problem("batch_leak", maker, said)
    if not has_effect:
        raise UntestableError("the first and the last sample are alike")
    return None


def shown_in(model: nn.Module, batch: Batch, *change: Callable[[Tensor], None]) -> _Shown:
    shown: _Shown = {}

    def keep(seen: Seen) -> None:
        layer, kind = seen.site.layer, seen.site.kind
        if layouts.is_plain(seen.raw):
            key = (layer.name, kind, seen.name)
            repeat = next(n for n in range(len(shown) + 1) if (*key, n) not in shown)
            shown[(*key, repeat)] = seen.raw.clone(), layer if kind == "output" else _caller(layer)

    with sandboxed(model) as stand_in:
        for module in stand_in.modules():
            if isinstance(module, BatchNorm):
                _stop_mixing(module)
        attachment = Attachment(stand_in)
        attachment.tap(("input", "output"), None, keep)
        with attachment.attached(), torch.no_grad():
            batch.through(stand_in, *change)
    return shown


def _stop_mixing(norm: Any) -> None:
    norm.eval()
    if norm.running_mean is None:
        ones = norm.weight if norm.affine else torch.empty(norm.num_features)
        norm.running_mean, norm.running_var = torch.zeros_like(ones), torch.ones_like(ones)


def _caller(layer: Layer) -> Layer | None:
    parent = layer.parent
    return parent if parent is None or parent.is_callable else _caller(parent)


def _has(tensor: Tensor, dimension: int) -> bool:
    return layouts.is_plain(tensor) and tensor.ndim > dimension


def _replace(like: Tensor, dimension: int, sample: int, donor: int, tensor: Tensor) -> None:
    """Other inputs may be lengths, or a mask whose size is the batch's by chance."""
    if layouts.is_plain(tensor) and (tensor.shape, tensor.dtype) == (like.shape, like.dtype):
        tensor.select(dimension, sample).copy_(tensor.select(dimension, donor))


def changed(before: Tensor, after: Tensor) -> Tensor:
    """Beyond rounding, which routing can alter by changing the shapes of products."""
    if not (before.is_floating_point() or before.is_complex()):
        return before != after
    share = min(100 * torch.finfo(before.dtype).eps, 0.03)
    largest = before.abs().nan_to_num(0, 0, 0).max().item() if before.numel() else 0
    return ~before.isclose(after, 0, share * largest, equal_nan=True)


def _has_spread(change: Tensor, size: int, sample: int) -> bool:
    """Whichever dimension of that size is the batch's, since layers may transpose it."""
    dimensions = [dimension for dimension, length in enumerate(change.shape) if length == size]
    return all(change.sum() > change.select(each, sample).sum() for each in dimensions)


def first_maker(shown: _Shown, has_spread: dict[tuple[str, str, str, int], bool]) -> str:
    makers = (shown[key][1] for key, spread in has_spread.items() if spread)
    return next((maker.name for maker in makers if maker is not None), "")
