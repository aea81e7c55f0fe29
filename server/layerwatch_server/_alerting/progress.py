"""What is known of a training as a whole, and explains away much that looks alarming."""

from msgspec import Struct, field

from layerwatch_proto import signals
from layerwatch_proto.messages import LEARNING_RATE_PREFIX
from layerwatch_server._alerting.losses import TRUE_LOSS, Losses, loss_kind
from layerwatch_server._alerting.rates import LearningRate
from layerwatch_server._alerting.steps import Step

_MOST_GROUPS = 4096
# The usual batch size moves by only this share of a difference, so a short batch hardly counts.
_BATCH_SMOOTHING = 0.05
# A training has converged under this share of its first loss, or of its highest gradient.
_CONVERGED_LOSS_SHARE, _CONVERGED_GRADIENT_SHARE = 0.01, 0.02


class Progress(Struct):
    """What is known of a training as a whole: its losses, learning rates and batch sizes.

    While detectors see a step, `losses` ends with the one before.
    """

    losses: Losses = field(default_factory=Losses)
    # This step's training losses. The signal stands in, unless most steps have a logged one.
    current_losses: dict[str, float] = {}
    logged_surplus: int = 0
    # What the client has found of the objective. `classes` is 0 if its gradient shows none.
    has_criterion: bool = False
    classes: int | None = None
    mostly_trains: bool = False
    rates: dict[int, LearningRate] = {}
    # This step's batch as a share of the usual one, at most 1. A small batch is noisy.
    batch_share: float = 1.0
    usual_batch: float = 0.0
    # Each batch follows from the last, as an agent's observations do.
    is_sequential: bool = False
    # An earlier rank has the same weights, so this one's records of them are only a probe.
    is_replica: bool = False
    # When the set of parameters with gradients last grew, as on unfreezing.
    trained_weights: int = 0
    unfrozen_at: int | None = None
    highest_top_gradient: float = 0.0
    recent_top_gradients: list[float] = []

    def begin(self, step: Step) -> None:
        self.current_losses = {
            name: value
            for name, value in step.metrics.items()
            if loss_kind(name) in ("main", "other")
        }
        self._follow_objective(step)
        if step.input_numel:
            usual = self.usual_batch or step.input_numel
            self.batch_share = min(step.input_numel / usual, 1.0)
            self.usual_batch = usual + _BATCH_SMOOTHING * (step.input_numel - usual)
        for name, value in step.facts.items():
            group = name.removeprefix(LEARNING_RATE_PREFIX)
            if group != name and group.isdecimal() and int(group) < _MOST_GROUPS:
                self.rates.setdefault(int(group), LearningRate(value, value)).move_to(
                    value, step.number
                )
        if (sample := step.sample) is not None:
            trained = int(sample.param_grad.exists.sum())
            if trained > self.trained_weights > 0:
                self.unfrozen_at = step.number
            self.trained_weights = max(trained, self.trained_weights)

    def end(self, step: Step) -> None:
        for name, value in self.current_losses.items():
            self.losses.add(name, value, self.batch_share)
        if step.sample is not None and step.sample.is_remembered and step.sample.top_gradient > 0:
            self.highest_top_gradient = max(self.highest_top_gradient, step.sample.top_gradient)
            self.recent_top_gradients = [*self.recent_top_gradients[-7:], step.sample.top_gradient]

    def _follow_objective(self, step: Step) -> None:
        if signals.CRITERION in step.facts:
            self.has_criterion, self.mostly_trains = True, signals.MOSTLY_TRAINS in step.facts
        if (classes := step.facts.get(signals.CLASSES)) is not None:
            self.classes = max(int(classes), self.classes or 0)
        # Optimizers that take turns give it an element each.
        if (loss := step.signal(signals.LOSS)) is not None and loss.numel == 1:
            self.logged_surplus += 1 if self.current_losses else -1
            if self.logged_surplus < 0 and self.is_supervised:
                self.current_losses[TRUE_LOSS] = loss.mean

    @property
    def is_supervised(self) -> bool:
        """It has fixed targets. An agent's values are fitted by a criterion too, but they move."""
        return self.has_criterion and (bool(self.classes) or self.mostly_trains)

    @property
    def has_converged(self) -> bool:
        """The data are fitted so well that gradients and updates may fade to nothing."""
        if (loss := self.losses.main) is not None:
            return loss.first > 0 and 0 <= loss.level < _CONVERGED_LOSS_SHARE * loss.first
        recent = self.recent_top_gradients
        return bool(recent) and min(recent) < _CONVERGED_GRADIENT_SHARE * self.highest_top_gradient

    @property
    def has_learnt(self) -> bool:
        """The loss has fallen a long way, and has not come back."""
        loss = self.losses.main
        return loss is not None and loss.level < loss.first - abs(loss.first) / 2

    def was_disturbed(self, step: int, within: int = 100) -> bool:
        """By a warm restart, a warm-up or unfreezing, after which a loss may rise for a while."""
        rates = self.rates.values()
        has_leapt = any(r.leapt_at is not None and step - r.leapt_at <= within for r in rates)
        has_risen = not has_leapt and any(r.rose_within(within, step) for r in rates)
        return has_risen or self.was_unfrozen(step, within)

    def was_unfrozen(self, step: int, within: int = 100) -> bool:
        return self.unfrozen_at is not None and step - self.unfrozen_at <= within
