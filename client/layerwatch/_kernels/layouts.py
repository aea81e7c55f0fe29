"""Finds the plain, strided tensors that hold a tensor's elements on this rank."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from layerwatch._kernels.pieces import UnmeasurableError
from layerwatch._torch.modes import isolated
from layerwatch._torch.tensors import held_by, is_distributed

PLAIN_TYPES = (Tensor, nn.Parameter)
_layout_of = attrgetter("layout", "is_nested")


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided and not tensor.is_nested


def are_plain(tensors: Sequence[Tensor]) -> bool:
    """With no Python call for each."""
    are_of_plain_types = set(map(type, tensors)).issubset(PLAIN_TYPES)
    return are_of_plain_types and set(map(_layout_of, tensors)) == {(torch.strided, False)}


def plain_elements(tensor: Any) -> tuple[list[Tensor], int]:
    """Those tensors, and the number of zeros that a sparse layout leaves out."""
    if is_plain(tensor):
        return [tensor], 0
    if is_distributed(tensor) and any(each.is_partial() for each in tensor.placements):
        raise UnmeasurableError("partial DTensor, whose values await a reduction")
    if (inner := held_by(tensor)) is not None:
        return plain_elements(inner)
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise UnmeasurableError(f"tensor subclass {type(tensor).__name__}")
    with isolated():
        if tensor.is_nested:
            return list(tensor.detach().unbind()), 0
        if tensor.layout is torch.strided:
            return [tensor.detach().as_subclass(Tensor)], 0
        values = _stored_values(tensor.detach())
        return [values], tensor.numel() - values.numel()


def _stored_values(tensor: Tensor) -> Tensor:
    if tensor.is_mkldnn:
        raise UnmeasurableError("mkldnn layout")
    if tensor.is_sparse and not tensor.is_coalesced():
        if not tensor.is_cpu:
            raise UnmeasurableError(
                "uncoalesced sparse tensor, whose sum would wait for the device"
            )
        tensor = tensor.coalesce()
    return tensor.values()
