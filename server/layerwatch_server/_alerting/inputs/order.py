"""Whether a training's batches are shuffled, or each follows from the last.

An agent's observations, a time series and a recurrent state move on by themselves, and the loss
moves with them. Only gross changes mean anything there.
"""

import numpy as np
from msgspec import Struct

from layerwatch_proto.parts import Array

_FEWEST_STEPS, _STEPS = 8, 50
# Of the correlation that shuffled batches show by chance.
_SIGMAS = 1.75


class BatchOrder(Struct):
    """Tells shuffled batches from sequential ones, by how alike consecutive steps are.

    The first steps settle it, so that a later drift cannot pass for it.
    """

    is_sequential: bool = False
    firsts: list[Array] | None = []

    def add(self, features: Array) -> None:
        if self.firsts is None:
            return
        self.firsts.append(features)
        if len(self.firsts) >= _FEWEST_STEPS:
            self.is_sequential = (
                _correlation(np.array(self.firsts)) > _SIGMAS / len(self.firsts) ** 0.5
            )
        if len(self.firsts) == _STEPS:
            self.firsts = None


def _correlation(features: Array) -> float:
    """Between one step and the next, on average over the features."""
    variance, jitter = features.var(axis=0, ddof=1), (np.diff(features, axis=0) ** 2).mean(axis=0)
    varies = jitter > 0
    return 1 - float((jitter[varies] / variance[varies]).mean()) / 2 if varies.any() else 0.0
