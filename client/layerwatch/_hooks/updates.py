"""Hands over an optimizer's parameters, their gradients and their change, in sampled steps."""

from collections.abc import Container

from torch.nn.parameter import is_lazy

from layerwatch._hooks.context import HookContext
from layerwatch._hooks.layers import Weight
from layerwatch._hooks.optimizers import Member, Optimizers
from layerwatch._hooks.schedule import Plan
from layerwatch._hooks.subscriptions import FinishUpdate, Scaling
from layerwatch._hooks.weights import hand_over
from layerwatch._steps.moment import Moment
from layerwatch._steps.tracker import StepTracker
from layerwatch_proto.messages import LEARNING_RATE_PREFIX, SKIPPED

_MOST_MISSES = 3
_OUT_OF_PHASE = "an optimizer steps only between the sampled steps: choose another `every`"


class Updates:
    """The parameters' side of a loop with optimizers.

    A wrapper that runs no hooks, such as Lookahead, may move the weights before and after its inner
    optimizer steps. Its update is therefore the change from the step's beginning to whatever
    layerwatch hears of next.
    """

    def __init__(self, context: HookContext, steps: StepTracker, optimizers: Optimizers) -> None:
        self.late: list[tuple[Member, list[FinishUpdate], Scaling]] = []
        self._context = context
        self._steps = steps
        self._optimizers = optimizers
        self._sampled_at = self._rates_at = 0

    @property
    def is_sampled(self) -> bool:
        return self._plan().is_sampled

    def moment(self) -> Moment:
        """A frozen model in eval mode may be watched beside the one that trains."""
        is_training = any(root.phase == "train" for root in self._context.tree.roots)
        return self._steps.moment("train" if is_training else "eval")

    def is_found_late(self, member: Member) -> bool:
        """After the step's end, when its parameters were handed over as belonging to none."""
        begun = self._steps.begun
        return member.found_at == begun and any(
            each.ends_step and each.stepped_at == begun and each is not member
            for each in self._optimizers.members
        )

    def begin_step(self) -> None:
        """A sampled one."""
        previous, self._sampled_at = self._sampled_at, self._steps.begun
        for member in self._optimizers.members:
            member.misses += member.stepped_at > previous
            if member.misses > _MOST_MISSES:
                site = self._context.tree.roots[0].sites["update"]
                self._context.reporter.skip(site, "", _OUT_OF_PHASE)
            member.early = None if member.wrapper is None else self.take_weights(member)

    def take_weights(self, member: Member) -> list[FinishUpdate]:
        """Hand over the parameters as they are before the update."""
        member.misses = 0
        if not (weights := self._due_weights(member)):
            return []
        plan, moment = self._plan(), self.moment()
        hand_over("param", weights, plan, moment)
        weights, held = self._updated_here(weights, plan), self._optimizers.group_numbers()
        # An optimizer that is not known yet may update these next.
        loose = [w for w in weights if _is_loose(w, held)]
        if not loose or member.wrapper is not None:
            return hand_over("update", weights, plan, moment)
        later = hand_over("update", loose, plan, moment)
        own = [w for w in weights if not _is_loose(w, held)]
        finishers = hand_over("update", own, plan, moment)
        return [*finishers, lambda scaling: self.late.append((member, later, scaling))]

    def take_weights_unless_lazy(self, member: Member) -> list[FinishUpdate] | None:
        """None if they get their values only in the pass that is to come."""
        has_lazy = self.is_sampled and any(
            is_lazy(w.parameter) for w in self._context.tree.weights()
        )
        return None if has_lazy else self.take_weights(member)

    def hand_over_gradients(
        self, member: Member, scaling: Scaling, is_repeat: bool = False
    ) -> None:
        if weights := self._due_weights(member):
            moment = self.moment()
            moment.is_repeat = is_repeat
            if member.ends_step and not is_repeat:
                self._report_learning_rates(moment)
            hand_over("param_grad", weights, self._plan(), moment, scaling)

    def finish(self, member: Member, finishers: list[FinishUpdate], scaling: Scaling) -> None:
        if member.wrapper is None:
            for finish in finishers:
                finish(scaling)
        elif finishers:
            self.late.append((member, finishers, scaling))

    def finish_late(self, is_validating: bool) -> None:
        late, self.late = self.late, []
        for member, finishers, scaling in late:
            # A schedule-free wrapper has by now put other weights in place.
            if is_validating and member.wrapper and hasattr(member.wrapper(), "eval"):
                site = self._context.tree.roots[0].sites["update"]
                self._context.reporter.skip(site, "", "the optimizer swapped the weights first")
                continue
            for finish in finishers:
                finish(scaling)

    def note_overflow(self) -> None:
        """The scaler has skipped this step."""
        moment = self.moment()
        self._context.reporter.fact(SKIPPED, 1.0, moment)
        for member in self._optimizers.members:
            if member.ends_step and (weights := self._due_weights(member, is_stepping=False)):
                self._report_learning_rates(moment)
                if member.early is None:
                    hand_over("param", weights, self._plan(), moment)
            member.early = None

    def _plan(self) -> Plan:
        return self._context.schedule.for_step(self._steps.index)

    def _due_weights(self, member: Member, is_stepping: bool = True) -> list[Weight]:
        if not self.is_sampled:
            return []
        if self.is_found_late(member):
            return []
        return self._optimizers.weights_of(member, is_stepping)

    def _report_learning_rates(self, moment: Moment) -> None:
        # DeepSpeed calls its optimizer several times in one update.
        is_told, self._rates_at = self._rates_at == self._steps.begun, self._steps.begun
        if is_told and self._optimizers.masters:
            return
        if any(each.follows_alerts and each.reaches_layers for each in self._plan().due):
            for number, group in enumerate(self._optimizers.groups()):
                if (rate := group.get("lr")) is not None:
                    self._context.reporter.fact(f"{LEARNING_RATE_PREFIX}{number}", rate, moment)

    def _updated_here(self, weights: list[Weight], plan: Plan) -> list[Weight]:
        """An optimizer that holds master copies changes the model only later, out of sight."""
        optimized = self._optimizers.group_numbers().keys()
        outside = [
            w for w in weights if id(w.parameter) not in optimized and w.parameter.requires_grad
        ]
        if not outside or optimized <= {id(w.parameter) for w in self._optimizers.weights()}:
            return weights
        for layer, name, *_ in outside:
            if plan.weights[site := layer.sites["update"]]:
                self._context.reporter.skip(site, name, "the optimizer holds other tensors")
        return [w for w in weights if id(w.parameter) in optimized or not w.parameter.requires_grad]


def _is_loose(weight: Weight, held: Container[int]) -> bool:
    """It has a gradient, and no optimizer that is known."""
    _, _, parameter, piece = weight
    return not (piece or id(parameter) in held) and parameter.is_leaf and parameter.grad is not None
