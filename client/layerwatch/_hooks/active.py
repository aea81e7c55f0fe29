"""The pass that each thread is in."""

import threading
from dataclasses import dataclass

from layerwatch._hooks.calls import Call
from layerwatch._hooks.layers import Layer
from layerwatch._hooks.schedule import Plan
from layerwatch._steps.moment import Moment


@dataclass(eq=False, slots=True)
class Pass:
    """One outermost call of a watched module. Its moment and plan serve all that it calls."""

    entry: Layer
    moment: Moment
    plan: Plan
    # The innermost call that is followed.
    call: Call | None = None


class ThreadState(threading.local):
    """Each thread's pass through one model."""

    active: Pass | None = None
