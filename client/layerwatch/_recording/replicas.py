"""Spares a rank the weights that another rank has too, but for a probe that shows any drift."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from layerwatch._hooks.layers import LayerTree, Weight
from layerwatch._hooks.optimizers import Optimizers
from layerwatch._hooks.subscriptions import (
    FinishUpdate,
    Scaling,
    StepListener,
    Subscription,
    WeightsHandler,
)
from layerwatch._recording.recorder import Recorder
from layerwatch._steps.moment import Moment
from layerwatch._torch.modules import active_parallel_wrapper
from layerwatch._torch.tensors import is_distributed
from layerwatch_proto.messages import REPLICA

# Each sample probes one parameter in so many, in turn. All replicas choose the same ones.
_TURNS = 10


class Replicas(StepListener):
    """Finds out whether an earlier rank has all of this one's weights, and then thins them."""

    def __init__(self, tree: LayerTree, optimizers: Optimizers, recorder: Recorder) -> None:
        self._tree = tree
        self._optimizers = optimizers
        self._recorder = recorder
        # The ids of the parameters that DDP keeps alike, unless this is the first of its ranks.
        self._copied: set[int] | None = None
        # The index of the first step in which it was a replica, and of the latest that was judged.
        self._first: int | None = None
        self._latest = -1, False

    def subscription(self) -> Subscription:
        return Subscription(1, 1, reaches_layers=False, listener=self)

    def pass_began(self, moment: Moment, has_gradients: bool) -> None:
        """A trainer's wrapper is out of sight, except while it calls the model."""
        if self._copied is None and (wrapper := active_parallel_wrapper()) is not None:
            named = wrapper.module.named_parameters() if wrapper.process_group.rank() else ()
            self._copied = {id(x) for name, x in named if name not in wrapper.parameters_to_ignore}

    def thinned(self, kind: str, handler: WeightsHandler, every: int) -> WeightsHandler:
        return partial(self._handle, kind, handler, every)

    def _handle(
        self,
        kind: str,
        handler: WeightsHandler,
        every: int,
        weights: Sequence[Weight],
        moment: Moment,
        scaling: Scaling,
    ) -> FinishUpdate | None:
        if not self._is_replica(moment):
            return handler(weights, moment, scaling)
        if kind == "param":
            turns = 1 if moment.index == self._first else min(_TURNS, len(weights))
            handler(weights[sum(divmod(moment.index, every)) % turns :: turns], moment, scaling)
        return None

    def _is_replica(self, moment: Moment) -> bool:
        if self._latest[0] != moment.index:
            self._latest = moment.index, self._has_only_copies()
            if self._latest[1]:
                self._first = moment.index if self._first is None else self._first
                self._recorder.fact(REPLICA, 1.0, moment)
        return self._latest[1]

    def _has_only_copies(self) -> bool:
        """A sharded optimizer's rank has updates that no other has."""
        parameters, copied = [each.parameter for each in self._tree.weights()], self._copied or ()
        if not all(id(each) in copied or _is_later_copy(each) for each in parameters):
            return False
        held = self._optimizers.group_numbers()
        is_whole = all(id(each) in held for each in parameters if each.requires_grad)
        return is_whole and not self._optimizers.masters


def _is_later_copy(parameter: Any) -> bool:
    """As under HSDP, where the first axis of the mesh holds replicas."""
    if not is_distributed(parameter) or parameter.device_mesh.ndim < 2:
        return False
    coordinate = parameter.device_mesh.get_coordinate() or [0]
    return bool(parameter.placements[0].is_replicate() and coordinate[0])
