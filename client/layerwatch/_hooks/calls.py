"""One call of a layer as a whole, for observers that need both of its sides."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from layerwatch._hooks.layers import Layer
from layerwatch._hooks.walk import Named

if TYPE_CHECKING:
    from layerwatch._hooks.observer import Moment, Observer


@dataclass(eq=False, slots=True)
class Call:
    """It holds the graph, so no hook on the graph may hold it."""

    layer: Layer
    moment: "Moment"
    followers: "tuple[Observer, ...]"
    # The nearest followed call around it.
    parent: "Call | None"
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: Named
    # A compiled graph reports bare tensors, without gradients, and soon reuses their memory.
    is_traced: bool
    # Checkpointing is repeating the call, for the sake of its gradients.
    is_repeat: bool
    output: Any = None
    outputs: Named = field(default_factory=list)
    # What each follower wants to remember until the call ends.
    notes: "dict[Observer, Any]" = field(default_factory=dict)
