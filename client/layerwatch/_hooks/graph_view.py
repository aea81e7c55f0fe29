"""What traced code may know of a layer."""

from dataclasses import dataclass

from torch import Tensor

from layerwatch._hooks.switches import Switches


@dataclass(eq=False)
class GraphView:
    """The facts of one layer that its traced hooks read. A change would mean another graph."""

    token: Tensor
    switches: Switches
    is_root: bool
    is_boundary: bool
    has_pre_hook: bool
    argument_names: tuple[str, ...]
    rest_name: str
    wants_grad_input: bool
    wants_grad_output: bool
