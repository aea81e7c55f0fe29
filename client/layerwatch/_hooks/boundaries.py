"""Cuts a model into the parts whose outputs are measured at every step."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn
from torch.nn.parameter import is_lazy

from layerwatch._hooks.layers import Layer, LayerTree
from layerwatch._hooks.selection import Matcher, Patterns
from layerwatch_proto.messages import CUSTOM

# Beside a list of blocks, a module with lists of its own is one more block, as a UNet's middle is,
# unless it holds this share of the parameters.
_BACKBONE_SHARE = 1 / 3


class Part(NamedTuple):
    """A layer whose output can be a boundary."""

    layer: Layer
    # One of a list of composite layers, unlike an embedding, a final norm or a head.
    is_block: bool


class BoundaryChoice:
    """The arguments `boundaries` and `exclude`, applied to a model's layers."""

    def __init__(self, model: list[Layer], named: Patterns | None, exclude: Patterns | None):
        self._named = None if named is None else Matcher(model, named, "boundaries")
        self._excluded = Matcher(model, () if exclude is None else exclude, "exclude")
        self.is_users = named is not None

    def roots(self, tree: LayerTree) -> list[Layer]:
        return [root for root in tree.roots if root not in self._excluded]

    def parts(self, tree: LayerTree) -> list[Part]:
        """By default the outermost repeated blocks, and the layers beside them."""
        if self._named is None:
            found = [p for root in tree.roots if not root.is_atomic for p in _parts_inside(root)]
        else:
            found = [Part(x, True) for x in tree.layers if x in self._named and not x.is_root]
        return [p for p in found if p.layer.is_callable and p.layer not in self._excluded]


def _parts_inside(outer: Layer) -> Iterator[Part]:
    if outer.is_scripted:
        return
    repeats = Counter(child.module_type for child in outer.children)
    is_list = issubclass(outer.module_type, nn.ModuleList) and len(outer.children) > 1
    for child in outer.children:
        is_member = is_list or (child.is_block and repeats[child.module_type] > 1)
        if not child.is_callable or (not child.is_atomic and _is_opened(child, is_member)):
            yield from _parts_inside(child)
        elif _can_go_wrong(child):
            is_repeated = is_member or repeats[child.module_type] > 1
            yield Part(child, is_repeated and bool(child.children))


def _is_opened(layer: Layer, is_member: bool) -> bool:
    is_chain = layer.module_type is nn.Sequential
    if is_member:
        # A stage that only holds blocks, as in a ResNet.
        return is_chain and _is_stack(layer)
    if is_chain:
        return True
    if not any(map(_is_stack, (layer, *layer.descendants()))):
        return False
    siblings = layer.parent.children if layer.parent else []
    is_beside_blocks = any(_is_stack(each) for each in siblings if each is not layer)
    return not is_beside_blocks or _size(layer) > _BACKBONE_SHARE * _size(layer.root)


def _is_stack(layer: Layer) -> bool:
    if issubclass(layer.module_type, nn.ModuleList):
        return any(child.children for child in layer.children) or len(layer.children) > 1
    composite = Counter(child.module_type for child in layer.children if child.children)
    is_chain = issubclass(layer.module_type, nn.Sequential | nn.ModuleDict)
    return is_chain and max(composite.values(), default=0) > 1


def _can_go_wrong(layer: Layer) -> bool:
    """Torch's own activations, pooling and dropout only pass faults on."""
    return bool(layer.children or layer.own_parameters()) or layer.role == CUSTOM


def _size(layer: Layer) -> int:
    return sum(each.numel() for _, each in layer.all_parameters() if not is_lazy(each))
