"""What one batch shows to be wrong with the objective: the loss, its labels and their order."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from layerwatch._hooks.walk import Named, named_outputs
from layerwatch._signals import labels
from layerwatch._signals.loss_graph import read_graph
from layerwatch_proto import signals
from layerwatch_proto.signals import Mistake

_FEWEST_LABELS = 8


class ObjectiveReading(NamedTuple):
    """The mistakes in a loss, and how far ahead of each position its label lies, if at all."""

    mistakes: list[Mistake]
    offset: int | None = None
    counts_padding: bool = False


def own_loss(output: Any) -> Tensor | None:
    """The one that a model has computed by itself."""
    scalars = [each for _, each in named_outputs(output) if each.requires_grad and not each.ndim]
    return scalars[0] if scalars else None


def read_objective(
    inputs: Named, output: Any, loss: Tensor, first_outside: int
) -> ObjectiveReading:
    """It leaves the graph as it is."""
    graph = read_graph(loss)
    mistakes = [signals.GRAPH_MISTAKES[each] for each in sorted(graph.mistakes)]
    if not mistakes and graph.is_one_criterion(first_outside) and loss.item() < 0:
        mistakes.append(signals.NOT_LOGARITHMS if graph.is_bare_likelihood else signals.WRONG_SIGN)
    found = dict(_label_signals(labels.tokens_among(inputs), named_outputs(output), loss))
    shares = [found.get(name, 0.0) for name in signals.LABEL_MATCHES]
    offset = next((n for n, share in enumerate(shares) if share > signals.MATCHING_SHARE), None)
    counts_padding = found.get(signals.PADDING_SHARE, 0.0) > signals.NOTABLE_PADDING
    return ObjectiveReading(mistakes, offset, counts_padding)


def _label_signals(tokens: Named, outputs: Named, loss: Tensor) -> Iterator[tuple[str, float]]:
    scores = labels.scores_among([each for each in outputs if each[1].requires_grad])
    if scores is None:
        return
    (gradient,) = torch.autograd.grad(loss, scores[1], retain_graph=True, allow_unused=True)
    positions = labels.Positions.of(scores[1], [each for _, each in tokens], 0)
    if gradient is None or positions.classes < 2:
        return
    compared = labels.compare(positions.take(scores[1]), positions.take(gradient))
    ids = (None if x is None else x.cpu().numpy() for x in labels.aligned(tokens, positions))
    for name, elements, *_ in labels.describe(positions, compared.cpu().numpy(), *ids):
        if isinstance(elements, np.ndarray) and len(elements) >= _FEWEST_LABELS:
            yield name, float(elements.mean())
