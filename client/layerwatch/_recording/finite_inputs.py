"""Whether a layer made non-finite values itself. Asked only if its output holds some."""

from layerwatch._hooks.layers import Layer
from layerwatch._hooks.subscriptions import Arguments
from layerwatch._hooks.walk import Named
from layerwatch._kernels.at_once import measure
from layerwatch._kernels.pieces import UnmeasurableError


def had_finite_inputs(layer: Layer, call: Arguments, outputs: Named) -> bool | None:
    """Of its inputs and parameters. None if they are overwritten, or on a device."""
    if call is None:
        return None
    inputs = [tensor for _, tensor in layer.inputs(*call)]
    tensors = inputs + [tensor for _, tensor in layer.all_parameters()]
    is_in_place = any(tensor is output for tensor in inputs for _, output in outputs)
    if is_in_place or not all(tensor.is_cpu for tensor in tensors):
        return None
    try:
        return all(measure(tensor).is_finite_or_mask for tensor in tensors)
    except UnmeasurableError:
        return None
