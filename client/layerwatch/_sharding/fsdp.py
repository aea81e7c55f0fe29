"""FSDP1, which joins the parameters of each unit into a flat one, and shards that."""

import weakref
from collections.abc import Iterable, Iterator
from itertools import chain

from torch import Tensor, nn

from layerwatch._sharding.slices import Place, Slice, shard_among
from layerwatch._torch.flat import flat_members
from layerwatch._torch.instances import instances_of


class FlatParameters:
    """Finds each of a model's own parameters in the shards of FSDP1's flat ones."""

    def __init__(self, units: list[nn.Module]) -> None:
        self._units = [weakref.ref(each) for each in units]

    @classmethod
    def find(cls, given: list[nn.Module], modules: set[int]) -> "FlatParameters | None":
        """`modules` are the ids of the model's, without wrappers."""
        units = [
            unit
            for unit in instances_of("torch.distributed.fsdp", "FullyShardedDataParallel", given)
            if any(id(member.places[0][0]) in modules for member in flat_members(unit))
        ]
        return cls(units) if units else None

    def slices(self, parameters: Iterable[tuple[Place, Tensor]]) -> Iterator[tuple[Place, Slice]]:
        units = [unit for each in self._units if (unit := each()) is not None]
        for places, shape, holder, own, per_rank in chain.from_iterable(map(flat_members, units)):
            facts = (shape, holder.dtype, holder.requires_grad)
            shard = shard_among(shape.numel(), own, per_rank)
            piece = Slice(*facts, holder, own.offset, own.size, *shard)
            yield from ((place, piece) for place in places)
