"""An optimizer that steps wider copies of the parameters, which the program then copies back."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from layerwatch._sharding.slices import Place, Slice
from layerwatch._torch.modes import isolated

Groups = Sequence[dict[str, Any]]
# A copy's group, its position there, and where in it a parameter's elements begin.
_Address = tuple[int, int, int]
_COMPARED = 32


class MasterCopies:
    """Knows which of an optimizer's tensors is the copy of which parameter. It holds neither."""

    def __init__(self, groups: Callable[[], Groups], addresses: dict[int, _Address]) -> None:
        self._groups = groups
        self._addresses = addresses

    @classmethod
    def find(cls, groups: Callable[[], Groups], parameters: list[Tensor]) -> "MasterCopies | None":
        """Pairs them by their values, so this waits for the device, if there are any copies."""
        own, held = set(map(id, parameters)), {id(p) for g in groups() for p in g["params"]}
        loose = {id(p): p for p in parameters if id(p) not in held and _is_dense(p)}
        copies = {
            (number, at): each
            for number, group in enumerate(groups())
            for at, each in enumerate(group["params"])
            if id(each) not in own and _is_dense(each)
        }
        trained = [each for each in loose.values() if each.requires_grad]
        if not (copies and trained):
            return None
        with isolated():
            addresses = _one_each(trained, copies) or _one_flat(trained, copies)
        return cls(groups, addresses) if addresses else None

    def slices(self, parameters: Iterable[tuple[Place, Tensor]]) -> Iterator[tuple[Place, Slice]]:
        groups, found = self._groups(), dict[int, Slice]()
        for place, each in parameters if groups else ():
            if (address := self._addresses.get(id(each))) is not None:
                holder = groups[address[0]]["params"][address[1]]
                facts = (each.shape, each.dtype, each.requires_grad)
                piece = Slice(*facts, holder, address[2], each.numel())
                yield place, found.setdefault(id(each), piece)


def _one_each(trained: list[Tensor], copies: dict[tuple[int, int], Tensor]) -> dict[int, _Address]:
    """Equal parameters, such as fresh norms' gains, pair up in order, where that is safe."""
    kinds = {(each.shape, each.dtype, each.device) for each in trained}
    alike: dict[Hashable, tuple[list[int], list[tuple[int, int]]]] = defaultdict(lambda: ([], []))
    for at, each in enumerate(trained):
        alike[each.shape, each.dtype, _sample(each, each.dtype)][0].append(at)
    for address, each in copies.items():
        # One of the same type and on the same device is another model's, such as its average.
        others = kinds - {(each.shape, each.dtype, each.device)}
        for dtype in {dtype for shape, dtype, _ in others if shape == each.shape}:
            alike[each.shape, dtype, _sample(each, dtype)][1].append(address)
    matched = [(own, theirs) for own, theirs in alike.values() if len(own) == len(theirs)]
    certain = [theirs[0] for own, theirs in sorted(matched) if len(own) == 1]
    keeps_order = certain == sorted(certain)
    return {
        id(trained[at]): (*address, 0)
        for own, theirs in matched
        if keeps_order or len({group for group, _ in theirs}) == 1
        for at, address in zip(own, theirs, strict=True)
    }


def _one_flat(trained: list[Tensor], copies: dict[tuple[int, int], Tensor]) -> dict[int, _Address]:
    starts = [0, *accumulate(each.numel() for each in trained)]
    for address, flat in copies.items():
        stretches = zip(trained, starts, strict=False)
        if flat.shape == (starts[-1],) and all(
            _sample(flat.narrow(0, start, each.numel()), each.dtype) == _sample(each, each.dtype)
            for each, start in stretches
        ):
            return {id(p): (*address, start) for p, start in zip(trained, starts, strict=False)}
    return {}


def _sample(tensor: Tensor, dtype: torch.dtype) -> tuple[float, ...]:
    spread = tensor.detach().flatten()[:: max(tensor.numel() // _COMPARED, 1)]
    return tuple(spread.to(dtype).tolist())


def _is_dense(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return is_plain and not (tensor.is_meta or tensor.is_nested)
