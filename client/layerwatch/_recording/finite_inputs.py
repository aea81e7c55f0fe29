"""Whether a layer made non-finite values itself. Asked only once its output is known to hold some."""

from torch import Tensor

from layerwatch._capture.layers import Layer
from layerwatch._capture.observer import Arguments
from layerwatch._kernels import pieces
from layerwatch._kernels.choice import kernel_for
from layerwatch._kernels.pieces import UnmeasurableError
from layerwatch._recording import layouts


def had_finite_inputs(layer: Layer, call: Arguments) -> bool:
    """False also where that cannot be told without waiting for a device."""
    if call is None:
        return False
    owners = (layer, *layer.descendants())
    tensors = [*layer.inputs(*call), *(named for each in owners for named in each.own_parameters())]
    try:
        return all(_is_finite_or_mask(tensor) for _, tensor in tensors)
    except UnmeasurableError:
        return False


def _is_finite_or_mask(tensor: Tensor) -> bool:
    if not tensor.is_cpu:
        return False
    kernel = kernel_for(tensor.device)
    for plain in layouts.plain_elements(tensor)[0]:
        for piece in pieces.measurable(plain, kernel):
            kernel.scan(piece)
    results, to_rows = kernel.collect()
    numel, zeros, nans, infs = to_rows(*(each.numpy() for each in results)).sum(axis=0)[:4]
    return bool(not nans and (not infs or (zeros and zeros + infs == numel)))
