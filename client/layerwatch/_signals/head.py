"""Finds the layer that turns a model's last hidden features into its answer."""

import re

from torch import Tensor, nn

from layerwatch._hooks.layers import Layer

_NAMED = re.compile(r"(^|[._])(classifier|head|heads|fc|score|logits|output|out|outputs)\d*(\.|$)")
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
# A hook on any part of these would take them off their fast path.
_FUSED = (nn.TransformerEncoderLayer, nn.MultiheadAttention)


def head_of(root: Layer) -> Layer | None:
    """The last layer that has weights, or the last of a child that is named as a head is.

    An encoder has none, and its output is its features.
    """
    if root.is_scripted:
        return None
    named = [each for each in root.children if _NAMED.search(each.name[len(root.name) :])]
    for holder in (*named[::-1], root):
        inside = [holder, *holder.descendants()]
        last = next((x for x in reversed(inside) if x.is_callable and _weight(x) is not None), None)
        if last is not None and not last.is_root and _may_be_head(last, holder is not root):
            return last
    return None


def classes_of(head: Layer | None) -> int:
    """The width of its output, or 0 without one."""
    module = head and head.module()
    return int(getattr(module, "out_features", None) or getattr(module, "out_channels", 0))


def is_answer(classes: int, dimensions: int, output: Tensor) -> bool:
    """Whether the model's output can be what the head made of features with so many dimensions."""
    shape = output.shape
    return len(shape) <= dimensions and (classes == 1 or classes in (*shape[-1:], *shape[1:2]))


def has_channels_first(layer: Layer) -> bool:
    return issubclass(layer.module_type, _CONVOLUTIONS)


def _weight(layer: Layer) -> Tensor | None:
    return next((each for name, each in layer.own_parameters() if "weight" in name), None)


def _may_be_head(layer: Layer, is_named: bool) -> bool:
    weight, holder = _weight(layer), layer.parent
    while holder is not None and not issubclass(holder.module_type, _FUSED):
        holder = holder.parent
    if holder or weight is None or not issubclass(layer.module_type, (nn.Linear, *_CONVOLUTIONS)):
        return False
    # One that keeps the width, as a pooler does, is part of an encoder.
    return is_named or nn.parameter.is_lazy(weight) or weight.shape[0] != weight.shape[1]
