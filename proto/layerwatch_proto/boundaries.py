"""The `state` series of the flight recorder, which measures a few tensors at every step.

Their elements are the sizes of a tensor's rows: a row is one item of the batch, and its size is its
root mean square.
"""

from typing import Literal, NamedTuple, get_args

# The model's input, a boundary's output, that output's gradient, and the gradient of one parameter
# of the first layer that learns, where the backward pass ends.
Side = Literal["input", "output", "grad_output", "param_grad"]
SIDES: tuple[Side, ...] = get_args(Side)
BACKWARD: tuple[Side, ...] = ("grad_output", "param_grad")
# The score of a row that holds NaN or infinity.
NONFINITE_SCORE = 1e300
MOST_ODD_ROWS = 8

# Sent with a boundary's first non-finite output, where finding it out needs no wait for a device.
FAULT_SOURCE = "fault_source"
FROM_INPUTS, FROM_ITSELF, FROM_OWN_PARAMETERS, FROM_MANY_PARAMETERS = range(4)

_PREFIX = "boundary"


class Measured(NamedTuple):
    """What one of the series measures at its layer."""

    side: Side
    tensor: str


def series_name(side: Side, tensor: str) -> str:
    return f"{_PREFIX}.{side}.{tensor}"


def measured_by(kind: str, name: str) -> Measured | None:
    """None for any other series."""
    prefix, _, rest = name.partition(".")
    side, _, tensor = rest.partition(".")
    is_ours = kind == "state" and prefix == _PREFIX
    return next((Measured(each, tensor) for each in SIDES if is_ours and each == side), None)
