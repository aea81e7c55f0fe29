"""Puts the signals of a training run together."""

from layerwatch._base.notices import Notices
from layerwatch._base.stopwatch import Stopwatch
from layerwatch._hooks.layers import LayerTree
from layerwatch._hooks.optimizers import Optimizers
from layerwatch._hooks.selection import Selection
from layerwatch._hooks.subscriptions import Subscription
from layerwatch._recording.signal_log import SignalLog
from layerwatch._signals.adam import AdamRatio
from layerwatch._signals.attention import Attention
from layerwatch._signals.experts import ExpertLoad
from layerwatch._signals.gradient_norm import EngineGradientNorm, GradientNorm
from layerwatch._signals.learning_rate import LearningRates
from layerwatch._signals.loss import TrueLoss
from layerwatch._signals.memory import Memory
from layerwatch._signals.objective import Objective
from layerwatch._signals.other_passes import OtherPasses
from layerwatch._signals.timing import Timing
from layerwatch._steps.tracker import StepTracker


def subscribe(
    log: SignalLog,
    tree: LayerTree,
    selection: Selection,
    optimizers: Optimizers,
    steps: StepTracker,
    notices: Notices,
    stopwatch: Stopwatch,
    every: int,
    has_peers: bool,
) -> list[Subscription]:
    """Without an optimizer, a step is a call, and has no update to time or to describe."""
    found = [
        TrueLoss(log).subscription(),
        Objective(log, optimizers).subscription(every),
        Attention(log, selection, notices, stopwatch).subscription(every),
        ExpertLoad(log, selection, notices, stopwatch).subscription(every),
    ]
    # A stage has only some of the gradients, and an engine reduces them after the backward pass.
    if not (tree.is_stage or optimizers.has_engine):
        found.append(GradientNorm(log, tree, notices, stopwatch).subscription(every))
    elif optimizers.masters is not None:
        found.append(EngineGradientNorm(log, optimizers.masters).subscription())
    if optimizers.members:
        found += [
            LearningRates(log, optimizers).subscription(),
            Memory(log, tree).subscription(),
            Timing(log, tree, has_peers).subscription(),
            AdamRatio(log, optimizers, selection).subscription(every),
            OtherPasses(log, steps).subscription(every),
        ]
    return found
