"""What a served model makes of each request: how unfamiliar it is, its class and the confidence."""

from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from layerwatch._hooks.layers import Layer, LayerTree, Site
from layerwatch._hooks.subscriptions import ActivationHandler, Arguments, Subscription
from layerwatch._hooks.walk import Named
from layerwatch._kernels import layouts
from layerwatch._kernels.base import Values
from layerwatch._kernels.pieces import UnmeasurableError
from layerwatch._recording.buffer import RowTable
from layerwatch._recording.recorder import Recorder
from layerwatch._recording.signal import Converted, Signal
from layerwatch._signals.feature_space import FIRST_ROWS, STEADY_ROWS, FeatureSpace
from layerwatch._signals.head import classes_of, has_channels_first, head_of, is_answer
from layerwatch._signals.profiler import Profiler
from layerwatch._steps.moment import Moment
from layerwatch._torch.modes import isolated
from layerwatch_proto import limits
from layerwatch_proto.messages import Detail
from layerwatch_proto.parts import Array

# Of a call's rows, so many are learnt from, and so many are kept for `run.score`.
_READ_ROWS, _KEPT_ROWS = 32, 4096
_FEWEST_FEATURES = 2
# Above this score, a request is kept whole.
_UNFAMILIAR_SCORE = 2.0
# Until it has learnt this many rows, a score waits for a fit that is no more than half behind.
_YOUNG_ROWS = 4096


class _Features(NamedTuple):
    """A flat copy of each row's features, and the dimensions of the tensor that they are from."""

    values: Values
    width: int
    device: torch.device
    dimensions: int


class _Seen(NamedTuple):
    """What one thread or task has had of its latest call."""

    owner: "Answers"
    moment: Moment
    mask: Tensor | None = None
    features: _Features | None = None


class _Note(NamedTuple):
    """The picks of one call."""

    moment: Moment
    series: int
    rows: int
    width: int
    features: int
    classes: int
    answers: int | None


_latest: ContextVar[_Seen | None] = ContextVar("layerwatch_latest_call", default=None)


class Answers(Signal):
    """Reads the last hidden features and the output of each call of one served model."""

    def __init__(self, tree: LayerTree, chosen: Layer | None, recorder: Recorder) -> None:
        """`chosen` is the layer whose output the user has named as the features."""
        self._root = chosen.root if chosen else tree.roots[-1]
        self._chosen, self._head = chosen, head_of(self._root)
        self._classes = classes_of(self._head)
        self._is_on = chosen is not None or bool(self._root.all_parameters())
        self._recorder = recorder
        self._space: FeatureSpace | None = None
        self._profilers: dict[tuple[str, int], Profiler] = {}
        self._details: list[Detail] = []
        self._scores: dict[int, float] = {}
        self._series: dict[tuple[str, str], int] = {}
        self._read_rows = self._asked_at = 0

    def subscription(self) -> Subscription:
        return Subscription(1, 1, self._activations_of, is_silent=True)

    def is_behind(self) -> bool:
        """True once, each time that the rows of a young run have doubled."""
        rows = self._read_rows
        if rows < max(FIRST_ROWS, 2 * self._asked_at) or self._asked_at > _YOUNG_ROWS:
            return False
        self._asked_at = rows
        return True

    def latest_scores(self) -> list[float] | None:
        """Of each row of this thread's or task's latest call. It waits for the device."""
        seen, space = _latest.get(), self._space
        if seen is None or seen.owner is not self or seen.features is None:
            return None
        if space is None or space.fit is None or space.width != seen.features.width:
            return None
        with isolated(), np.errstate(all="ignore"):
            scores = space.fit.scores(
                torch.as_tensor(seen.features.values).cpu().numpy().reshape(-1, space.width)
            )
        return [float(x) for x in np.where(np.isfinite(scores), scores, np.inf)]

    def accept(self) -> None:
        self._space, self._read_rows, self._asked_at = None, 0, 0

    def derive(self, notes: list[Any], table: RowTable) -> None:
        for (series, width, classes), group in groupby(notes, lambda n: (n[1], n[3], n[5])):
            own = list(group)
            moments = [note.moment for note in own for _ in range(note.rows)]
            features = np.concatenate([table.picked(note.features) for note in own])
            predicted = np.zeros(len(moments), np.int64)
            with np.errstate(all="ignore"):
                if classes:
                    answers = np.concatenate([table.picked(note.answers) for note in own])
                    predicted = self._predict(series, answers.reshape(-1, classes), moments)
                self._score(series, features.reshape(-1, width), predicted, moments)

    def finish(self, converted: Converted) -> None:
        converted.details += self._details
        for number, score in self._scores.items():
            # It ranks the usual calls, and makes none of them odd.
            converted.oddness[number] = max(score / (1 + score), converted.oddness.get(number, 0))
        converted.unfamiliar = {n: x for n, x in self._scores.items() if x > _UNFAMILIAR_SCORE}
        self._details, self._scores = [], {}

    def _activations_of(self, site: Site) -> ActivationHandler | None:
        if self._is_on and site.layer is self._root:
            return self._on_call if site.kind == "input" else self._on_output
        source = (self._chosen, "output") if self._chosen else (self._head, "input")
        return partial(self._on_features, site.layer) if source == (site.layer, site.kind) else None

    def _on_call(self, inputs: Named, moment: Moment, call: Arguments) -> None:
        mask = next((each for name, each in inputs if name.endswith("attention_mask")), None)
        _latest.set(_Seen(self, moment, mask))

    def _on_features(self, layer: Layer, tensors: Named, moment: Moment, call: Arguments) -> None:
        seen = _latest.get()
        if seen and seen.moment is moment and (found := _main(tensors)) is not None:
            features = self._read(found[1], seen.mask, has_channels_first(layer))
            _latest.set(_Seen(self, moment, seen.mask, features))

    def _on_output(self, outputs: Named, moment: Moment, call: Arguments) -> None:
        seen, found = _latest.get(), _main(outputs)
        if seen is None or seen.moment is not moment:
            return
        features, answers = seen.features, None
        if (
            found
            and features
            and is_answer(self._classes, 2 if self._chosen else features.dimensions, found[1])
        ):
            answers = found[1]
        elif found and self._chosen in (None, self._root):
            features = self._read(found[1], seen.mask, False)
        if features is not seen.features or seen.mask is not None:
            _latest.set(_Seen(self, moment, None, features))
        if features is not None and outputs:
            with self._recorder.buffers.lock, suppress(UnmeasurableError):
                self._note(found or outputs[0], features, answers, moment)

    def _read(self, tensor: Tensor, mask: Tensor | None, is_image: bool) -> _Features | None:
        buffers = self._recorder.buffers
        rows = (
            tensor
            if tensor.ndim == 2 and len(tensor) <= _KEPT_ROWS
            else _pooled(tensor, mask, is_image)
        )
        if (width := rows.shape[1]) < _FEWEST_FEATURES:
            return None
        try:
            with buffers.lock:
                return _Features(buffers.reducer.read(rows), width, rows.device, tensor.ndim)
        except UnmeasurableError:
            return None

    def _note(
        self,
        output: tuple[str, Tensor],
        features: _Features,
        answers: Tensor | None,
        moment: Moment,
    ) -> None:
        buffers, (values, width, device, _) = self._recorder.buffers, features
        items, reducer = len(values) // width, buffers.reducer
        rows, classes, pick = min(items, _READ_ROWS), 0, None
        if (series := self._series.get((output[0], moment.phase))) is None:
            number = self._recorder.registry.number
            series = number(self._root.name, "output", output[0], moment.phase, output[1])
            self._series[output[0], moment.phase] = series
        if answers is not None and answers.ndim <= 2:
            count, rest = divmod(answers.numel(), items)
            if not rest and count <= limits.COLUMNS:
                classes, own = count, _first(reducer.read(answers), rows * count)
                pick = reducer.keep(own, answers.device)
        kept = reducer.keep(_first(values, rows * width), device)
        buffers.open.notes[self].append(_Note(moment, series, rows, width, kept, classes, pick))
        self._read_rows += rows

    def _predict(self, series: int, answers: Array, moments: list[Moment]) -> Array:
        """One number is profiled as it is. Several are logits or probabilities."""
        predicted: Array = answers.argmax(axis=1)
        names, columns = ["value"], answers
        if answers.shape[1] > 1:
            top = answers.max(axis=1)
            are_shares = (answers.min(axis=1) >= 0) & (np.abs(answers.sum(axis=1) - 1) < 0.01)
            confidence = np.where(are_shares, top, 1 / np.exp(answers - top[:, None]).sum(axis=1))
            names = ["class", "confidence"]
            columns = np.column_stack([np.where(np.isfinite(top), predicted, np.nan), confidence])
        self._profile(series, "predictions", names, columns, moments)
        return predicted

    def _score(self, series: int, features: Array, classes: Array, moments: list[Moment]) -> None:
        space = self._space = self._space or FeatureSpace(features.shape[1])
        if space.width != features.shape[1]:
            return
        # Before that, each new fit moves the scores.
        unsteady = max(STEADY_ROWS - space.rows, 0)
        scores = space.add(features, classes)
        for row in np.flatnonzero(scores > 0).tolist():
            if (request := moments[row].request) is not None:
                score = float(scores[row])
                score = min(score, _UNFAMILIAR_SCORE) if row < unsteady else score
                self._scores[request.number] = max(score, self._scores.get(request.number, 0.0))
        if space.rows >= STEADY_ROWS:
            self._profile(series, "scores", ["score"], scores[unsteady:, None], moments[unsteady:])

    def _profile(
        self, series: int, kind: Any, names: list[str], rows: Array, moments: list[Moment]
    ) -> None:
        if (key := (kind, len(names))) not in self._profilers:
            self._profilers[key] = Profiler(series, kind, len(names), names)
        self._details += self._profilers[key].add(rows, moments)


def _main(tensors: Named) -> tuple[str, Tensor] | None:
    found = [
        (n, t) for n, t in tensors if t.is_floating_point() and layouts.is_plain(t) and t.numel()
    ]
    if len(found) == 1:
        return found[0]
    preferred = (each for each in found if each[0].endswith(("logits", "embedding", "embeds")))
    return next(preferred, None) or next((each for each in found if each[0] != "loss"), None)


def _first(values: Values, count: int) -> Values:
    """A copy, so that the rest does not wait with it."""
    if len(values) == count:
        return values
    with isolated():
        return values[:count] + 0


def _pooled(tensor: Tensor, mask: Tensor | None, has_channels_first: bool) -> Tensor:
    """One row for each item: the mean over its tokens, or over its pixels."""
    with isolated():
        own = tensor.detach().reshape(1, -1) if tensor.ndim < 2 else tensor.detach()[:_KEPT_ROWS]
        if own.ndim == 2:
            return own
        if has_channels_first or own.ndim > 3:
            return own.mean(tuple(range(2, own.ndim)), dtype=torch.float32)
        if mask is not None and mask.shape == own.shape[:2] and mask.device == own.device:
            # Normalising takes the count out, but a sum could overflow in float16.
            return ((mask[:, None] / mask.shape[1]).to(own.dtype) @ own)[:, 0]
        return own.mean(1, dtype=torch.float32)
