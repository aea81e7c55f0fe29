"""What the model is trained to do, from its output's gradient and from the loss's graph."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from torch import Tensor

from layerwatch._hooks.layers import Layer, Site
from layerwatch._hooks.optimizers import Optimizers
from layerwatch._hooks.subscriptions import (
    ActivationHandler,
    Arguments,
    Backward,
    GradientHandler,
    StepListener,
    Subscription,
)
from layerwatch._hooks.walk import Named
from layerwatch._kernels.pieces import UnmeasurableError
from layerwatch._recording.buffer import RowTable
from layerwatch._recording.signal_log import SignalLog, Value, fact
from layerwatch._signals import labels
from layerwatch._signals.loss_graph import read_graph
from layerwatch._steps.loss_scale import Scale
from layerwatch._steps.moment import Moment
from layerwatch._torch.autograd import next_node_number
from layerwatch._torch.modes import isolated
from layerwatch_proto.signals import BARE_LIKELIHOOD, CRITERION, OF_DECODER, ONE_CRITERION

_CAUSAL = re.compile("CausalLM|LMHead")


class _Sample(NamedTuple):
    """Copies from one pass, which wait for its gradient."""

    moment: Moment
    root: Layer
    output: str
    positions: labels.Positions
    scores: Tensor
    # The tokens and the targets.
    ids: tuple[Tensor | None, Tensor | None]


class Objective(StepListener):
    """Reads one training pass of each sampled step. The training thread and autograd's use it."""

    def __init__(self, log: SignalLog, optimizers: Optimizers) -> None:
        self._log = log
        self._optimizers = optimizers
        self._tokens: Named = []
        self._sample: _Sample | None = None
        self._turn = self._first_outside = 0
        self._has_own_loss = self._has_read_graph = self._has_read_labels = False

    def subscription(self, every: int) -> Subscription:
        return Subscription(
            every,
            every,
            self._activations_of,
            self._gradients_of,
            reaches_layers=False,
            is_silent=True,
            listener=self,
        )

    def backward_began(self, backward: Backward, is_due: bool) -> None:
        if not is_due or self._has_read_graph:
            return
        self._has_read_graph, graph = True, read_graph(backward.loss)
        facts = [*graph.mistakes, *[CRITERION] * bool(graph.judged or self._has_own_loss)]
        is_minimised = not any(group.get("maximize") for group in self._optimizers.groups())
        if is_minimised and graph.is_one_criterion(self._first_outside):
            facts += [ONE_CRITERION, *[BARE_LIKELIHOOD] * graph.is_bare_likelihood]
        self._log.add(backward.moment, *map(fact, facts))

    def step_ended(self, moment: Moment) -> None:
        self._has_read_graph = self._has_read_labels = False
        self._sample, self._first_outside = None, 0

    def close(self) -> None:
        self._sample, self._tokens = None, []

    def _activations_of(self, site: Site) -> ActivationHandler | None:
        if not (site.layer.is_root and site.layer.stage.is_last):
            return None
        return self._on_inputs if site.kind == "input" else partial(self._on_outputs, site.layer)

    def _gradients_of(self, site: Site) -> GradientHandler | None:
        is_wanted = site.layer.is_root and site.kind == "grad_output"
        return partial(self._on_gradient, site.layer) if is_wanted else None

    def _on_inputs(self, inputs: Named, moment: Moment, call: Arguments) -> None:
        if not (moment.is_validation or self._has_read_labels):
            with isolated():
                self._tokens = [(name, each.clone()) for name, each in labels.tokens_among(inputs)]

    def _on_outputs(self, root: Layer, outputs: Named, moment: Moment, call: Arguments) -> None:
        tokens, self._tokens = self._tokens, []
        # A compiled graph's tensors do not say whether they have gradients.
        trained = [each for each in outputs if each[1].requires_grad or call is None]
        if moment.is_validation or self._has_read_labels or not trained:
            return
        self._first_outside = next_node_number()
        self._has_own_loss = any(each.is_floating_point() and not each.ndim for _, each in trained)
        scores = labels.scores_among(trained)
        # A fused loss, as TRL's, never makes the logits. Its other outputs are no scores.
        is_causal = self._has_own_loss and _CAUSAL.search(root.module_type.__name__)
        if is_causal and (scores is None or scores[1].ndim < 3):
            self._read_given(dict(tokens), moment)
            return
        if scores is None:
            return
        name, output = scores
        self._turn += 1
        positions = labels.Positions.of(output, [each for _, each in tokens], self._turn)
        if positions.classes > 1:
            with isolated():
                own = positions.take(output), labels.aligned(tokens, positions)
            self._sample = _Sample(moment, root, name, positions, *own)
            if tokens and tokens[0][0] == labels.DECODER and own[1][0] is tokens[0][1]:
                self._log.add(moment, fact(OF_DECODER))

    def _read_given(self, inputs: dict[str, Tensor], moment: Moment) -> None:
        given, log = [inputs.get(name) for name in ("input_ids", "labels")], self._log
        ids = [each for each in given if each is not None]
        if len(ids) == 2 and ids[0].shape == ids[1].shape and "shift_labels" not in inputs:
            self._has_read_labels = True
            with log.lock, suppress(UnmeasurableError):
                picks = list(map(log.reducer.copy, ids))
                log.add(moment, lambda table: labels.describe_given(*map(table.picked, picks)))

    def _on_gradient(self, root: Layer, named: Named, moment: Moment, scale: Scale | None) -> None:
        sample, (name, gradient), log = self._sample, named[0], self._log
        if sample is None or sample[:3] != (moment, root, name):
            return
        self._sample, self._has_read_labels = None, True
        if labels.may_be_scores(gradient):
            with isolated():
                compared = labels.compare(sample.scores, sample.positions.take(gradient))
            with log.lock, suppress(UnmeasurableError):
                picks = [
                    None if x is None else log.reducer.copy(x) for x in (compared, *sample.ids)
                ]
                log.add(moment, partial(_describe, sample.positions, picks))


def _describe(
    positions: labels.Positions, picks: list[int | None], table: RowTable
) -> Iterator[Value]:
    compared, tokens, targets = (None if each is None else table.picked(each) for each in picks)
    return iter(()) if compared is None else labels.describe(positions, compared, tokens, targets)
