"""Pipeline parallelism, in which each rank has only some of the model's layers."""

from typing import NamedTuple

from torch import nn

from layerwatch._torch.instances import instances_of, is_instance
from layerwatch._torch.modules import unwrapped_fully
from layerwatch._torch.private import is_called_from

_STAGES = "torch.distributed.pipelining.stage"
# Each stage counts its layers from a multiple of this, so that all sort as in the whole model.
_LAYERS_PER_STAGE = 1_000_000


class Stage(NamedTuple):
    """A module's place in a pipeline. A whole model is the only stage of its own."""

    number: int = 0
    stages: int = 1
    # How many ranks one copy of the pipeline spans.
    ranks: int = 1

    @property
    def is_first(self) -> bool:
        return self.number == 0

    @property
    def is_last(self) -> bool:
        return self.number == self.stages - 1

    @property
    def first_layer(self) -> int:
        return self.number * _LAYERS_PER_STAGE


def stage_of(module: nn.Module) -> Stage:
    if is_instance(module, "deepspeed.runtime.pipe.module", "PipelineModule"):
        own = vars(module)
        return Stage(own["stage_id"], own["num_stages"], own["num_stages"])
    for each in instances_of(_STAGES, "_PipelineStageBase"):
        if hasattr(each, "submod") and unwrapped_fully(each.submod) is module:
            return Stage(each.stage_index, each.num_stages, each.group_size)
    return Stage()


def is_inferring_shapes() -> bool:
    """Before its first step, a stage runs its module once, on made-up inputs."""
    return is_called_from(_STAGES, "_forward_metadata_inference", "_shape_inference")
