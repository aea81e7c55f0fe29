"""Steps with an optimizer."""

import threading
from collections.abc import Sequence

from layerwatch._steps.leading import LeadingPasses, PassKind
from layerwatch._steps.loss_scale import LossScale
from layerwatch._steps.moment import Entry, Moment
from layerwatch._steps.tracker import Inputs, StepTracker
from layerwatch_proto.messages import Phase


class StepsByUpdates(StepTracker):
    """Counts a step from the first training pass to the update, and tells validation apart."""

    def __init__(self, start_step: int, loss_scale: LossScale, roots: Sequence[Entry]) -> None:
        super().__init__(start_step, loss_scale)
        self._roots = roots
        self._leading = LeadingPasses()
        # Where the latest pass that trained in training mode came in.
        self._student: Entry | None = None
        # Those of one step.
        self._validation_passes: dict[Entry, int] = {}
        self._validated_step = start_step
        self._lock = threading.RLock()

    @property
    def has_leading_passes(self) -> bool:
        return bool(self._leading.kinds)

    @property
    def may_have_trained(self) -> bool:
        """Whether a pass since the last step was taken for validation, though it had gradients."""
        return self._leading.has_seen_gradients

    def validation_passes(self, entry: Entry) -> int:
        """So far in this step."""
        return self._validation_passes.get(entry, 0) if self._validated_step == self._step else 0

    def begin_pass(self, entry: Entry, has_gradients: bool, inputs: Inputs) -> Moment:
        phase, is_between = entry.phase, self.is_between_steps
        if has_gradients and phase == "train":
            self._student = entry
            return self._train(phase, inputs)
        kind = PassKind(entry, phase, has_gradients)
        leads = is_between and kind in self._leading.kinds
        if has_gradients and not (is_between and not leads and self._is_all_in_eval_mode()):
            if is_between:
                self._leading.note(kind, self.moment(phase), (), may_move=False)
            return self._train(phase, inputs)
        # A teacher is in eval mode while its student is not.
        is_validating = phase == "eval" and (self._student is None or self._student.phase == "eval")
        if leads and not is_validating:
            moment = self.moment(phase)
            moment.step, moment.index = moment.step + 1, moment.index + 1
        elif is_validating or (phase == "eval" and is_between):
            moment = self._validate(entry)
        else:
            moment = self.moment(phase)
        if is_between:
            self._leading.note(kind, moment, inputs, may_move=moment.step == self._step)
        return moment

    def begin_update(self) -> None:
        """An optimizer steps. If no training pass has begun the step, this does."""
        if not self.is_open:
            self.begin_step()
            if self._leading.on_bare_update(self._step):
                self._student = None

    def settle(self) -> None:
        self._leading.settle()

    def _train(self, phase: Phase, inputs: Inputs) -> Moment:
        if not self.is_open:
            self.begin_step()
            self._leading.on_first_pass(self._step, inputs, self.begun == 1)
        return Moment(self._step, self.index, phase, self._time)

    def _validate(self, entry: Entry) -> Moment:
        with self._lock:
            if self._validated_step != self._step:
                self._validation_passes, self._validated_step = {}, self._step
            count = self.validation_passes(entry)
            self._validation_passes[entry] = count + 1
        return Moment(self._step, count, "eval", self._time, is_validation=True)

    def _is_all_in_eval_mode(self) -> bool:
        """After training in training mode, so this is validation that leaves gradients on."""
        return self._student is not None and all(root.phase == "eval" for root in self._roots)
