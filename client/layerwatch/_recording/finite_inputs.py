"""Whether a layer made non-finite values itself. Asked only if its output holds some."""

import numpy as np
from torch import Tensor

from layerwatch._capture.layers import Layer
from layerwatch._capture.observer import Arguments
from layerwatch._capture.walk import Named
from layerwatch._kernels import pieces
from layerwatch._kernels.choice import kernel_for
from layerwatch._kernels.pieces import UnmeasurableError
from layerwatch._recording import layouts
from layerwatch_proto.parts import COUNTS, is_nonfinite


def had_finite_inputs(layer: Layer, call: Arguments, outputs: Named) -> bool | None:
    """Of its inputs and parameters. None if they are overwritten, or on a device."""
    if call is None:
        return None
    inputs = [tensor for _, tensor in layer.inputs(*call)]
    owners = (layer, *layer.descendants())
    tensors = inputs + [tensor for each in owners for _, tensor in each.own_parameters()]
    is_in_place = any(tensor is output for tensor in inputs for _, output in outputs)
    if is_in_place or not all(tensor.is_cpu for tensor in tensors):
        return None
    try:
        return all(map(_is_finite_or_mask, tensors))
    except UnmeasurableError:
        return None


def _is_finite_or_mask(tensor: Tensor) -> bool:
    kernel = kernel_for(tensor.device)
    for plain in layouts.plain_elements(tensor)[0]:
        for piece in pieces.measurable(plain, kernel):
            kernel.scan(piece)
    results, to_rows = kernel.collect()
    totals = to_rows(*(each.numpy() for each in results)).sum(axis=0)[: len(COUNTS)]
    return not is_nonfinite(np.array([tuple(totals)], [(name, float) for name in COUNTS]))[0]
