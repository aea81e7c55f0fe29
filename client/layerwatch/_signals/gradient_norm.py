"""The norm of the whole gradient as the backward pass leaves it, before any clipping."""

import math
from functools import partial

import numpy as np

from layerwatch._base.notices import Notices
from layerwatch._base.stopwatch import Stopwatch, now
from layerwatch._hooks.layers import LayerTree
from layerwatch._hooks.subscriptions import Backward, StepListener, Subscription
from layerwatch._kernels import layouts
from layerwatch._recording.buffer import RowTable
from layerwatch._recording.signal_log import SignalLog, Value, number_in
from layerwatch._sharding.deepspeed import Masters
from layerwatch._steps.loss_scale import Scale
from layerwatch._steps.moment import Moment
from layerwatch._torch.autograd import call_after_reduction
from layerwatch._torch.compiler import never_compile_alone
from layerwatch._torch.modules import any_flat
from layerwatch_proto.parts import l2
from layerwatch_proto.signals import GRADIENT_NORM


class GradientNorm(StepListener):
    """Measures after the backward pass that is likely to be the step's last, and any later one.

    Sharded gradients would take a collective, and optimizers that take turns have no one norm.
    """

    def __init__(
        self, log: SignalLog, tree: LayerTree, notices: Notices, stopwatch: Stopwatch
    ) -> None:
        self._log = log
        self._tree = tree
        self._notices = notices
        self._stopwatch = stopwatch
        self._backwards = self._usual_backwards = 0
        self._is_measured = self._has_updated = self._takes_turns = False
        # The sender's: the latest norm, and its step.
        self._latest: tuple[float, int] | None = None

    def subscription(self, every: int) -> Subscription:
        return Subscription(every, every, reaches_layers=False, follows_alerts=True, listener=self)

    def backward_began(self, backward: Backward, is_due: bool) -> None:
        self._backwards += 1
        self._takes_turns = self._has_updated
        if is_due and self._backwards >= self._usual_backwards and not self._takes_turns:
            call_after_reduction(partial(self._measure, backward.moment, backward.scale))

    def update_began(self, moment: Moment) -> None:
        self._has_updated = True

    def step_ended(self, moment: Moment) -> None:
        if self._is_measured and not self._takes_turns:
            self._log.add(moment, partial(self._value, moment.step))
        self._usual_backwards, self._backwards = self._backwards, 0
        self._is_measured = self._has_updated = self._takes_turns = False

    @never_compile_alone
    def _measure(self, moment: Moment, scale: Scale | None) -> None:
        started, log = now(), self._log
        try:
            weights = {id(each.parameter): each.parameter for each in self._tree.weights()}
            trained = [each for each in weights.values() if each.requires_grad and each.is_leaf]
            gradients = [each.grad for each in trained if each.grad is not None]
            if gradients and layouts.are_plain(gradients) and not any_flat(trained):
                with log.lock:
                    found = log.reducer.measure_many(gradients, False, lambda *_: None)
                    divisor = log.scale_row(scale)
                    log.add(moment, partial(self._keep, [row for _, row in found], divisor, moment))
                self._is_measured = len({owner for owner, _ in found}) == len(gradients)
        except Exception as error:
            self._notices.internal_error(error)
        self._stopwatch.seconds += now() - started

    def _keep(self, rows: list[int], scale: int | None, at: Moment, table: RowTable) -> list[Value]:
        whole = table.merged([rows])
        norm = np.nan if whole["nans"][0] else np.inf if whole["infs"][0] else float(l2(whole)[0])
        divisor = 1.0 if scale is None else number_in(table, scale)
        is_routine = scale is not None and not (math.isfinite(norm) and divisor > 0)
        self._latest = None if is_routine else (norm / divisor, at.step)
        return []

    def _value(self, step: int, table: RowTable) -> list[Value]:
        latest = self._latest
        return [Value(GRADIENT_NORM, latest[0])] if latest and latest[1] == step else []


class EngineGradientNorm(StepListener):
    """Records the norm that DeepSpeed has computed over all ranks for its own clipping."""

    def __init__(self, log: SignalLog, masters: Masters) -> None:
        self._log = log
        self._masters = masters
        self._recorded_at: int | None = None

    def subscription(self) -> Subscription:
        return Subscription(1, 1, reaches_layers=False, listener=self)

    def update_began(self, moment: Moment) -> None:
        if self._recorded_at != moment.step and (norm := self._masters.gradient_norm) is not None:
            self._recorded_at = moment.step
            self._log.recorder.value("", "signal", GRADIENT_NORM, norm, moment)
