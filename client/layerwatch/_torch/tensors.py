"""What tensors hold, and do not show."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layerwatch._torch.instances import is_instance
from layerwatch._torch.private import find, has

# A service may first call `watch` in inference mode, whose tensors have no versions.
with torch.inference_mode(False):
    _has_versions = has(torch.empty(0), "_version", "noticing changes in place between layers")
_map_only = find("torch.utils._pytree:tree_map_only", "copying the tensors in nested arguments")


def version(tensor: Tensor, changes_ago: int = 0) -> object:
    """It changes with each operation in place. Where that is not known, no two are equal."""
    if not _has_versions:
        return object()
    return 0 if tensor.is_inference() else tensor._version - changes_ago


def is_distributed(tensor: object) -> bool:
    return is_instance(tensor, "torch.distributed.tensor", "DTensor")


def held_by(tensor: Any) -> Tensor | None:
    """The tensor with the elements of one of torch's own subclasses, on this rank."""
    if is_distributed(tensor):
        return getattr(tensor, "_local_tensor", None)
    if is_instance(tensor, "torch.distributed._functional_collectives", "AsyncCollectiveTensor"):
        result: Tensor = tensor.trigger_wait()
        return result
    if tensor.layout is torch.jagged and tensor.lengths() is None:
        return getattr(tensor, "_values", None)
    return None


def map_nested(kind: type, function: Callable[[Any], Any], nested: Any) -> Any:
    """A copy of nested containers, with the function applied to each member of this type."""
    return nested if _map_only is None else _map_only(kind, function, nested)
