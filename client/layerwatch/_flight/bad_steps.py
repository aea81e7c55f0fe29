"""Judges each update before it happens, and skips it or saves its step as the user has asked."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from layerwatch._base.notices import Notices
from layerwatch._flight import skipping
from layerwatch._flight.judge import GradientJudge, Verdict
from layerwatch._flight.kept_steps import KeptSteps
from layerwatch._flight.ranks import Ranks
from layerwatch._flight.running_statistics import RunningStatistics
from layerwatch._hooks.layers import Layer, LayerTree
from layerwatch._hooks.optimizers import Optimizers
from layerwatch._hooks.subscriptions import Arguments, Reporter, Scaling, Subscription
from layerwatch._hooks.walk import Named
from layerwatch._steps.moment import Moment
from layerwatch._torch.modes import unobtrusive
from layerwatch_proto.messages import ALLOWED_SPIKE, BAD_STEP, SKIPPED, SKIPPED_SPIKE

# Spikes that go on are the new normal, and skipping them would stop the training for good.
MOST_IN_A_ROW = 5


class BadSteps:
    """The gate before a run's updates. The training thread owns it.

    With a fused optimizer and no steps to save, it reads no tensor, and so never waits.
    """

    def __init__(
        self,
        tree: LayerTree,
        optimizers: Optimizers,
        reporter: Reporter,
        notices: Notices,
        skips: bool,
        kept: KeptSteps | None,
    ) -> None:
        self.judge = GradientJudge()
        self._optimizers = optimizers
        self._reporter = reporter
        self._notices = notices
        self._ranks = Ranks(notices) if skips else None
        self._kept = kept
        self._statistics = RunningStatistics(tree)
        self._streaks: dict[int, Tensor] = {}
        self._undo: skipping.Undo | None = None
        # Whether the buffers have been saved since the last update, and whether that was skipped.
        self._has_saved = self._has_skipped = False

    def subscription(self) -> Subscription:
        return Subscription(
            1, 1, reaches_layers=False, on_training_pass=self._on_training_pass, gate=self
        )

    def before(self, optimizer: Optimizer, scaling: Scaling, moment: Moment) -> Tensor | None:
        # The optimizers that follow one backward pass skip together.
        if self._has_skipped:
            return self._skip(optimizer)
        self._has_saved = False
        with unobtrusive():
            code, own = self._verdict(optimizer, scaling)
            if self._ranks is None or not self._ranks.do_all_ask():
                self._save_if_bad(own, scaling, moment)
                self.judge.learn(code <= SKIPPED_SPIKE)
                return None
            code = self._ranks.worst(code)
            self._save_if_bad(own, scaling, moment)
            overflow = None if scaling.found_inf is None else scaling.found_inf.reshape(()) != 0
            # A scaler's routine overflow is no bad step.
            code = code if overflow is None else code * ~overflow.to(code.device)
            is_skipped = self._decide(optimizer, code, moment)
            is_void = is_skipped if overflow is None else is_skipped | overflow.to(code.device)
            self.judge.learn(~is_void)
            if overflow is not None:
                self._statistics.restore_if_spoilt()
            if len(self._optimizers.members) == 1 and skipping.takes_flag(optimizer):
                flag = is_void.float()
                self._undo = skipping.set_flag(optimizer, flag)
                self._statistics.restore(is_skipped)
                return flag
            if not is_skipped:
                return None
            self._statistics.restore()
        self._has_skipped = True
        return self._skip(optimizer)

    def after(self) -> None:
        undo, self._undo = self._undo, None
        if undo is not None:
            undo()

    def after_scaled_pass(self) -> None:
        """The program may save a checkpoint before any hook learns that the step was skipped."""
        if self._has_saved:
            with unobtrusive():
                self._statistics.restore_if_spoilt()

    def overflowed(self) -> None:
        """A checkpointed or compiled pass may have changed the buffers after its end."""
        self.after_scaled_pass()
        self.judge.forget_step()
        self._has_saved = False

    def close(self) -> None:
        self.after()
        self._statistics.release()
        self.judge.forget_step()

    def _on_training_pass(
        self, entry: Layer, inputs: Named, call: Arguments, moment: Moment
    ) -> None:
        # A closure runs inside `step`, where the gradients must stay hidden.
        if self._ranks is not None and not (self._has_saved or moment.is_repeat or self._undo):
            self._has_saved, self._has_skipped = True, False
            with unobtrusive():
                self._statistics.save()

    def _verdict(self, optimizer: Optimizer, scaling: Scaling) -> Verdict:
        parameters = [each for group in self._optimizers.groups() for each in group["params"]]
        unique = {id(each): each.grad for each in parameters if each.grad is not None}
        try:
            if unique:
                gradients, variances = list(unique.values()), self._statistics.variances()
                return self.judge.judge(id(optimizer), gradients, scaling.loss_scale, variances)
        except Exception as error:
            self._notices.internal_error(error)
        # The other ranks still wait for this one's.
        good = torch.zeros((), device=parameters[0].device if parameters else "cpu")
        return Verdict(good, good)

    def _decide(self, optimizer: Optimizer, code: Tensor, moment: Moment) -> Tensor:
        """Whether the update is skipped. The step is marked with that."""
        streak, is_spike = self._streaks.get(id(optimizer), 0), code == SKIPPED_SPIKE
        is_allowed = is_spike & (streak >= MOST_IN_A_ROW)
        self._streaks[id(optimizer)] = (streak + is_spike.float()) * (code > 0)
        is_skipped = (code > 0) & ~is_allowed
        self._reporter.fact(BAD_STEP, torch.where(is_allowed, ALLOWED_SPIKE, code), moment)
        self._reporter.fact(SKIPPED, is_skipped.float(), moment)
        return is_skipped

    def _skip(self, optimizer: Optimizer) -> Tensor:
        # Another optimizer's verdict covers these gradients too, maybe before the loop clears them.
        self._undo = skipping.hide_gradients(optimizer, clears=len(self._optimizers.members) > 1)
        return torch.ones((), device="cpu")

    def _save_if_bad(self, own: Tensor, scaling: Scaling, moment: Moment) -> None:
        if self._kept is not None:
            is_routine = scaling.found_inf is not None and bool(scaling.found_inf)
            self._kept.note_verdict(moment.step, bool(own) and not is_routine)
