"""Where a boundary's non-finite output came from. Asked only of tensors on the CPU."""

from collections.abc import Iterable

from torch import Tensor

from layerwatch._hooks.layers import Layer
from layerwatch._hooks.subscriptions import Arguments
from layerwatch._kernels.at_once import measure
from layerwatch._kernels.pieces import UnmeasurableError
from layerwatch._torch.modules import any_flat
from layerwatch_proto import boundaries


def fault_source(layer: Layer, call: Arguments, output: Tensor) -> int | None:
    """None if its inputs are overwritten or unknown, as in a compiled graph."""
    inputs = [] if call is None else [tensor for _, tensor in layer.inputs(*call)]
    own = [tensor for _, tensor in layer.all_parameters()]
    everything = [tensor for _, tensor in layer.root.all_parameters()]
    if not all(tensor.is_cpu for tensor in (*inputs, *everything)) or any_flat(everything):
        return None
    try:
        if _any_broken(own):
            ids = set(map(id, own))
            are_many = _any_broken(each for each in everything if id(each) not in ids)
            return boundaries.FROM_MANY_PARAMETERS if are_many else boundaries.FROM_OWN_PARAMETERS
        if call is None or any(tensor is output for tensor in inputs):
            return None
        # Beside the first argument, infinities are a mask.
        came_in = _any_broken(inputs[:1]) or any(measure(each).nans for each in inputs[1:])
    except UnmeasurableError:
        return None
    return boundaries.FROM_INPUTS if came_in else boundaries.FROM_ITSELF


def _any_broken(tensors: Iterable[Tensor]) -> bool:
    return not all(measure(tensor).is_finite_or_mask for tensor in tensors)
