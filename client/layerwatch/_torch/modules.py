"""The insides of `nn.Module`: its members, and the wrappers that hide a module."""

from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from layerwatch._torch.instances import is_instance
from layerwatch._torch.private import find, has

# The one child that each wrapper holds: torch.compile, FSDP and checkpointing.
_WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)
DEEPSPEED_ENGINE = ("deepspeed.runtime.engine", "DeepSpeedEngine")
# The name under which FSDP1 lists a flat parameter among those of a module.
FLAT_NAME = "_flat_param"
_FLAT_MARKS = frozenset({"_fsdp_flattened", "ds_id"})

_has_tables = has(nn.Module(), "_modules _parameters", "the quick way to list a module's members")
_marks_caches = has(nn.Module(), "_non_persistent_buffers_set", "telling caches from statistics")
_NORMS = "knowing batch norm's subclasses"
BatchNorm: Any = find("torch.nn.modules.batchnorm:_BatchNorm", _NORMS, nn.BatchNorm2d)
# Batch norm and instance norm, which may keep running statistics.
RunningNorm: Any = find("torch.nn.modules.batchnorm:_NormBase", _NORMS, BatchNorm)
_active_wrapper: Callable[[], Any] = find(
    "torch.nn.parallel:DistributedDataParallel._get_active_ddp_module",
    "sparing replicas their weights",
    lambda: None,
)
ScriptModule: Any = find("torch.jit:ScriptModule", "knowing TorchScript modules", ())


# A module's own members, with no side effects: no parametrization runs.
children: Callable[[nn.Module], Mapping[str, nn.Module | None]] = (
    attrgetter("_modules") if _has_tables else lambda module: dict(module.named_children())
)
parameters: Callable[[nn.Module], Mapping[str, Tensor | None]] = (
    attrgetter("_parameters")
    if _has_tables
    else lambda module: dict(module.named_parameters(recurse=False))
)


def persistent_buffers(module: nn.Module) -> list[tuple[str, Tensor]]:
    """Its own. The others are caches, which belong with attributes that are no tensors."""
    caches = module._non_persistent_buffers_set if _marks_caches else ()
    return [each for each in module.named_buffers(recurse=False) if each[0] not in caches]


def wrapped_by(module: nn.Module) -> nn.Module | None:
    """The module inside, if this one is among torch's wrappers, or DeepSpeed's engine."""
    members = children(module)
    is_parallel = isinstance(module, _PARALLEL) or is_instance(module, *DEEPSPEED_ENGINE)
    keys = ("module",) if is_parallel else _WRAPPED
    return next((members[key] for key in keys if key in members), None)


def active_parallel_wrapper() -> Any:
    """The DDP whose forward pass is under way, or None."""
    return _active_wrapper()


def unwrapped_fully(module: nn.Module) -> nn.Module:
    return module if (inner := wrapped_by(module)) is None else unwrapped_fully(inner)


def is_flat(parameter: Tensor) -> bool:
    """Whether FSDP1 or DeepSpeed holds its values elsewhere."""
    return not _FLAT_MARKS.isdisjoint(vars(parameter))


def any_flat(tensors: Iterable[Tensor]) -> bool:
    return not all(map(_FLAT_MARKS.isdisjoint, map(vars, tensors)))
