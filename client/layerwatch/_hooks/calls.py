"""One call of a layer as a whole, for subscribers that need both of its sides."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from layerwatch._hooks.layers import Layer
from layerwatch._hooks.walk import Named
from layerwatch._steps.moment import Moment


@dataclass(eq=False, slots=True)
class Call:
    """A call's arguments and result. It holds the graph, so no hook on the graph may hold it."""

    layer: Layer
    moment: Moment
    # The nearest followed call around it.
    parent: "Call | None"
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: Named
    # A compiled graph reports bare tensors, without gradients, and soon reuses their memory.
    is_traced: bool
    output: Any = None
    outputs: Named = field(default_factory=list)
    # What each follower wants to remember until the call ends.
    notes: dict[object, Any] = field(default_factory=dict)
    # Called last to first as it returns or raises, before any handler sees its outputs.
    exits: list[Callable[[], None]] = field(default_factory=list)
