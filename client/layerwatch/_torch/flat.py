"""The insides of FSDP1's flat parameters, and of DeepSpeed's flat masters."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Stretch(NamedTuple):
    """A rank's elements of a parameter: where they begin in it and in their holder."""

    start: int = 0
    offset: int = 0
    size: int = 0


class FlatMember(NamedTuple):
    """One of the parameters that a flat one is made of."""

    # Each module that has it, with its name there.
    places: list[tuple[nn.Module, str]]
    shape: torch.Size
    # What the optimizer steps: the flat parameter or, with `use_orig_params`, a view of it.
    holder: Tensor
    stretch: Stretch
    # The flat parameter's elements on each rank.
    per_rank: int


def flat_members(unit: nn.Module) -> Iterator[FlatMember]:
    """Those of one of FSDP1's wrappers, without those of the wrappers inside it."""
    flat: Any = getattr(vars(unit).get("_handle"), "flat_param", None)
    for at, (name, module, _) in enumerate(() if flat is None else flat._param_infos):
        ties = [
            (tie.module, tie.param_name)
            for tie in flat._shared_param_infos
            if tie.prim_module is module and tie.prim_param_name == name
        ]
        own, stretch = flat._shard_param_infos[at], Stretch()
        if own.in_shard:
            offset = 0 if flat._params else own.offset_in_shard
            stretch = Stretch(own.intra_param_start_idx, offset, own.numel_in_shard)
        holder, per_rank = flat._params[at] if flat._params else flat, flat._sharded_size.numel()
        yield FlatMember([(module, name), *ties], flat._shapes[at], holder, stretch, per_rank)


def fragment_of(parameter: Any) -> Stretch:
    """Under DeepSpeed's ZeRO 1 and 2."""
    if (mapping := parameter._hp_mapping) is None:
        return Stretch()
    there = mapping.hp_fragment_address
    return Stretch(mapping.lp_fragment_address.start, there.start, there.numel)


def gradient_norm_of(optimizer: object) -> float | Tensor | None:
    """That which one of DeepSpeed's optimizers has last clipped by."""
    return getattr(optimizer, "_global_grad_norm", None)
