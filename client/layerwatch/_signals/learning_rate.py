"""The learning rate of each update."""

from torch import Tensor

from layerwatch._hooks.optimizers import Optimizers
from layerwatch._hooks.subscriptions import StepListener, Subscription
from layerwatch._recording.signal_log import SignalLog, Value, fact
from layerwatch._steps.moment import Moment
from layerwatch_proto.signals import LEARNING_RATE, PLAIN_OPTIMIZERS

_FACT_EVERY = 100


class LearningRates(StepListener):
    """Records the different rates of all parameter groups, as the elements of one record."""

    def __init__(self, log: SignalLog, optimizers: Optimizers) -> None:
        self._log = log
        self._optimizers = optimizers
        self._step: int | None = None
        self._steps = 0

    def subscription(self) -> Subscription:
        return Subscription(1, 1, reaches_layers=False, listener=self)

    def update_began(self, moment: Moment) -> None:
        if self._step == moment.step:
            return
        self._step, values = moment.step, []
        for rate in {group.get("lr") for group in self._optimizers.groups()}:
            if isinstance(rate, Tensor):
                self._log.recorder.value("", "signal", LEARNING_RATE, rate, moment)
            elif rate is not None:
                values.append(Value(LEARNING_RATE, float(rate)))
        if self._steps % _FACT_EVERY == 0 and self._are_plain():
            values.append(fact(PLAIN_OPTIMIZERS))
        self._steps += 1
        self._log.add(moment, *values)

    def _are_plain(self) -> bool:
        return all(
            type(each.optimizer()).__module__.startswith("torch.optim") and each.wrapper is None
            for each in self._optimizers.members
        )
