"""How a rank's tensor relates to those of the other ranks. No collective is involved."""

from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from layerwatch._hooks.layers import Layer, LayerTree
from layerwatch._hooks.selection import PARAMETER_KINDS
from layerwatch._torch.tensors import is_distributed
from layerwatch_proto.messages import VALUE_KINDS, Kind


class Placement(NamedTuple):
    """Which shard of a record a rank holds, in the fields of `messages.Series`."""

    shard: int
    shards: int
    may_be_split: bool = False


_REPLICATED = Placement(0, 1)


class Placements:
    """Gives the placement of this rank's tensors."""

    def __init__(self, tree: LayerTree, rank: int, world_size: int) -> None:
        self._tree = tree
        self._rank = rank
        self._is_alone = world_size == 1
        # Those that have this rank's layers.
        self._world_size = max(world_size // max(root.stage.ranks for root in tree.roots), 1)

    def of_plain(self, kind: Kind) -> Placement:
        if kind in PARAMETER_KINDS or self._is_alone:
            return _REPLICATED
        if kind in (*VALUE_KINDS, "state"):
            # Any number of ranks may log a metric.
            return Placement(self._rank, 0)
        group = self._tensor_parallel_ranks
        if len(group) > 1:
            # Between parallel layers, a plain tensor may be a replica or a slice, and cannot tell.
            return Placement(min(group), self._world_size // len(group), may_be_split=True)
        return Placement(self._rank, self._world_size)

    def of_distributed(self, kind: Kind, tensor: Any) -> Placement:
        mesh = tensor.device_mesh
        coordinate = mesh.get_coordinate() or [0] * mesh.ndim
        shard, shards = 0, 1
        for placement, position, size in zip(
            tensor.placements, coordinate, mesh.shape, strict=True
        ):
            if not placement.is_replicate():
                shard, shards = shard * size + position, shards * size
        if kind in PARAMETER_KINDS:
            return Placement(shard, shards)
        # Each copy of the mesh works on data of its own, and its ranks number its shards.
        ranks = sorted(mesh.mesh.flatten().tolist())
        return Placement(ranks[shard], shards * max(self._world_size // len(ranks), 1))

    @cached_property
    def _tensor_parallel_ranks(self) -> list[int]:
        """The ranks that share this one's batch. By convention, a mesh's last axis holds them."""
        for layer in self._tree.layers:
            for _, parameter in layer.own_parameters():
                if is_distributed(parameter) and _is_tensor_parallel(layer, parameter):
                    mesh: Any = parameter.device_mesh  # type: ignore[attr-defined]
                    ranks: list[int] = mesh.mesh[tuple(mesh.get_coordinate()[:-1])].tolist()
                    return ranks
        return [self._rank]


def _is_tensor_parallel(layer: Layer, parameter: Tensor) -> bool:
    placements = parameter.placements  # type: ignore[attr-defined]
    owner: Layer | None = layer
    while owner is not None and not hasattr(type(owner.module()), "unshard"):
        owner = owner.parent
    # FSDP alone gives (Shard,) or (Replicate, Shard).
    return owner is None or (len(placements) > 1 and not placements[-2].is_replicate())
