"""DeepSpeed, whose inner optimizer steps flat master copies, in several calls for one update."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from layerwatch._sharding.slices import Place, Slice, shard_among
from layerwatch._torch.flat import Stretch, fragment_of, gradient_norm_of
from layerwatch._torch.instances import instances_of
from layerwatch._torch.modules import DEEPSPEED_ENGINE
from layerwatch._torch.optimizers import scale_of


class _Kind(Enum):
    """Its optimizers, by where they list each group's parameters and each group's masters."""

    ZERO_3 = "fp16_groups", "fp32_partitioned_groups_flat"
    ZERO_1_OR_2 = "bit16_groups", "single_partition_of_fp32_groups"
    ZERO_1_IN_BFLOAT16 = "bf16_groups", "fp32_groups_flat_partition"
    # Half precision without ZeRO: one master for a group, or a list of one for each parameter.
    FLAT = "fp16_groups", "fp32_groups_flat"
    UNFUSED = "fp16_groups", "fp32_groups"


def engine_of(given: list[nn.Module], roots: set[int]) -> Any:
    """The engine that trains one of the modules with these ids, or None."""
    engines = instances_of(*DEEPSPEED_ENGINE, given)
    training = [each for each in engines if vars(each).get("basic_optimizer") is not None]
    own = [each for each in training if id(each.module) in roots]
    return next((each for each in own if each in given), own[-1] if own else None)


class Masters:
    """An engine's master copies of the model's parameters, and its loss scale."""

    def __init__(self, engine: Any, kind: _Kind) -> None:
        self.is_zero = kind not in (_Kind.FLAT, _Kind.UNFUSED)
        self._engine = weakref.ref(engine)
        self._kind = kind
        self._groups: list[dict[str, Any]] = []

    @classmethod
    def of(cls, engine: Any) -> "Masters | None":
        """None if its optimizer steps the model's own parameters."""
        kinds = [each for each in _Kind if all(hasattr(engine.optimizer, n) for n in each.value)]
        return cls(engine, kinds[0]) if kinds else None

    @property
    def updates(self) -> int | None:
        """So far, with those that it has skipped."""
        return getattr(self._engine(), "global_steps", None)

    @property
    def loss_scale(self) -> float | Tensor | None:
        if (scaler := getattr(self._outer, "torch_autocast_gradscaler", None)) is not None:
            return scale_of(scaler)
        return getattr(self._outer, "loss_scale", None)

    @property
    def gradient_norm(self) -> float | Tensor | None:
        """Over all ranks, before clipping. It is this update's while the inner optimizer steps."""
        # That one leaves the loss scale in.
        return None if self._kind is _Kind.UNFUSED else gradient_norm_of(self._outer)

    def groups(self, inner: Optimizer) -> list[dict[str, Any]]:
        """All parameter groups, though ZeRO 1 and 2 hide all but one while that one steps."""
        if len(inner.param_groups) >= len(self._groups):
            self._groups = inner.param_groups
        return self._groups

    def group_numbers(self) -> dict[int, int]:
        """By each master's id. Between its calls, ZeRO 3 leaves the groups empty."""
        groups = getattr(self._outer, "sub_group_to_group_id", None)
        return {
            id(master): groups[at] if groups else at
            for at, masters in enumerate(self._masters)
            for master in _listed(masters)
        }

    def is_last_call(self, inner: Optimizer) -> bool:
        """Whether this call of the inner optimizer ends the update."""
        last = _listed(self._masters[-1])[-1]
        return any(each is last for group in inner.param_groups for each in group["params"][-1:])

    def slices(self, parameters: Iterable[tuple[Place, Tensor]]) -> Iterator[tuple[Place, Slice]]:
        found: dict[int, Slice] = {}
        groups = getattr(self._outer, self._kind.value[0], ())
        for group, masters in zip(groups, self._masters, strict=True):
            found |= zip(map(id, group), self._slices_of(group, masters), strict=True)
        for place, parameter in parameters:
            if (own := found.get(id(parameter))) is not None:
                yield place, own
            elif (frozen := getattr(parameter, "ds_tensor", None)) is not None:
                yield place, found.setdefault(id(parameter), _partition(parameter, frozen, 0))

    @property
    def _outer(self) -> Any:
        return getattr(self._engine(), "optimizer", None)

    @property
    def _masters(self) -> Sequence[Any]:
        return getattr(self._outer, self._kind.value[1], ())

    def _slices_of(self, group: list[Any], masters: Any) -> Iterator[Slice]:
        offset = 0
        for at, each in enumerate(group):
            if self._kind is _Kind.ZERO_3:
                yield _partition(each, masters, offset)
                offset += each.partition_numel()
            elif self.is_zero:
                yield _slice(each, masters, fragment_of(each), masters.numel())
            elif self._kind is _Kind.FLAT:
                yield _slice(each, masters, Stretch(0, offset, each.numel()), masters.numel())
                offset += each.numel()
            else:
                yield _slice(each, masters[at], Stretch(size=each.numel()), each.numel())


def _partition(parameter: Any, holder: Tensor, offset: int) -> Slice:
    """ZeRO 3 splits each parameter evenly, and pads its end."""
    per_rank = parameter.partition_numel()
    start = per_rank * dist.get_rank(parameter.ds_process_group)
    size = min(max(parameter.ds_numel - start, 0), per_rank)
    return _slice(parameter, holder, Stretch(start, offset, size), per_rank)


def _slice(parameter: Any, holder: Tensor, own: Stretch, per_rank: int) -> Slice:
    shape = getattr(parameter, "ds_shape", parameter.shape)
    is_expert = getattr(parameter, "allreduce", True) is False
    may_differ = is_expert or bool(getattr(parameter, "tensor_model_parallel", False))
    facts = (shape, parameter.dtype, parameter.requires_grad)
    shard = shard_among(shape.numel(), own, per_rank)
    return Slice(*facts, holder, own.offset, own.size, *shard, may_differ)


def _listed(masters: Tensor | list[Tensor]) -> list[Tensor]:
    return masters if isinstance(masters, list) else [masters]
