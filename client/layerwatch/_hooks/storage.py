"""The model's parameters as its optimizers see them, wherever those are kept."""

from collections.abc import Sequence

from torch import Tensor

from layerwatch._hooks.layers import Layer, LayerTree, Weight
from layerwatch._sharding.slices import Slice, SliceSource
from layerwatch._torch.modules import FLAT_NAME


def with_slices(tree: LayerTree, sources: Sequence[SliceSource]) -> list[Weight]:
    """All of the model's parameters, in their order. One that is kept elsewhere has a `piece`."""
    weights = tree.weights()
    if not sources:
        return weights
    listed = [((m, w.name), w.parameter) for w in weights if (m := w.layer.module()) is not None]
    pieces: dict[int, dict[str, Slice]] = {}
    for source in sources:
        for (module, name), piece in source.slices(listed):
            pieces.setdefault(id(module), {})[name] = piece
    own: dict[Layer, dict[str, Weight]] = {layer: {} for layer in tree.layers}
    for each in weights:
        if each.name != FLAT_NAME:
            own[each.layer][each.name] = each
    for layer, named in own.items():
        for name, piece in pieces.get(id(layer.module()), {}).items():
            named[name] = Weight(layer, name, piece.holder, piece)
    return [each for named in own.values() for each in named.values()]


def viewed(weights: Sequence[Weight]) -> list[Weight]:
    """With views in the holders' place, and without those of which this rank has nothing."""
    views: dict[int, Tensor] = {}
    found = []
    for each in weights:
        if (piece := each.piece) is None:
            found.append(each)
        elif piece.is_here:
            # Tied parameters share their piece, and so are known by sharing their view.
            if id(piece) not in views:
                views[id(piece)] = piece.view()
            found.append(each._replace(parameter=views[id(piece)]))
    return found
