"""Holds the parts of the latest step back, so that each record comes out once, and whole."""

import numpy as np

from layerwatch_proto.merge import merge_by
from layerwatch_proto.parts import Parts


class WholeSteps:
    """The parts of the latest step, until a later one shows that it is over."""

    def __init__(self) -> None:
        self.open = Parts()

    def add(self, parts: Parts, also_open: bool = False) -> Parts:
        if not len(parts) and not also_open:
            return parts
        parts = Parts.concatenate([self.open, parts])
        latest = -1 if also_open else parts.rows["step"].max()
        parts = merge_by(parts, parts.rows["step"], parts.rows["series"])
        is_open = parts.rows["step"] == latest
        self.open = parts.take(np.flatnonzero(is_open))
        return parts.take(np.flatnonzero(~is_open))
