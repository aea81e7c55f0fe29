"""What a loss's graph shows of the objective: its criteria, and what each of them is given."""

import re
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from layerwatch._torch.autograd import node_number, output_shape, softmax_dimension
from layerwatch_proto.signals import GRAPH_MISTAKES

SQUASHED_TWICE, NOT_LOGARITHMS, WRONG_DIMENSION, ONE_CLASS, BROADCAST = GRAPH_MISTAKES

_RESHAPES = {
    "View", "UnsafeView", "Reshape", "ReshapeAlias", "Transpose", "T", "Permute", "Slice", "Select",
    "Squeeze", "Unsqueeze", "ToCopy", "Clone", "Alias", "Index",
}  # fmt: skip
_ARITHMETIC = {
    "Add", "Sub", "Rsub", "Mul", "Div", "Neg", "Sum", "Mean", "Stack", "MaskedFill", "Sqrt",
}  # fmt: skip
_OF_LABELS, _OF_LOGITS = {"NllLoss", "NllLoss2D"}, {"LogSoftmax", "BinaryCrossEntropyWithLogits"}
_OF_DISTANCES = {"MseLoss", "SmoothL1Loss", "HuberLoss"}
_CRITERIA = _OF_LABELS | _OF_LOGITS | _OF_DISTANCES | {"BinaryCrossEntropy"}
_SQUASHES, _PRODUCTS = {"Softmax", "Sigmoid"}, {"Addmm", "Mm"}
_MOST_NODES = 200


@dataclass
class LossGraph:
    """The terms of one loss."""

    # The numbers of the nodes whose results a criterion judges.
    judged: set[int] = field(default_factory=set)
    # It has other terms too, or weighs each item by a number that may be negative.
    is_mixed: bool = False
    mistakes: set[str] = field(default_factory=set)
    # It has an `nll_loss` of something other than `log_softmax`, and a step that may negate it.
    trusts_its_logarithms: bool = False
    may_negate: bool = False

    @property
    def is_bare_likelihood(self) -> bool:
        """If it is negative, the fault lies in what `nll_loss` was given."""
        return self.trusts_its_logarithms and not self.may_negate

    def is_one_criterion(self, first_outside: int) -> bool:
        """Of what the model made itself, before the node with this number."""
        return len(self.judged) == 1 and not self.is_mixed and min(self.judged) < first_outside


def read_graph(loss: Tensor) -> LossGraph:
    """It needs no saved tensor, so the backward pass may have begun."""
    graph, seen = LossGraph(), set[object]()
    waiting: list[tuple[Any, bool]] = [(loss.grad_fn, False)]
    while waiting and len(seen) < _MOST_NODES:
        node, is_weighted = waiting.pop()
        if node in seen:
            continue
        seen.add(node)
        name, inputs = _name(node), _inputs(node)
        if name in _CRITERIA or (name in ("Pow", "Abs") and _is_error(inputs[0])):
            _read_criterion(node if name in _CRITERIA else inputs[0], graph)
            graph.is_mixed |= is_weighted
        elif name in _ARITHMETIC or name in _RESHAPES:
            graph.may_negate |= name in ("Neg", "Rsub", "Sub", "Mul")
            is_weighted |= name == "Mul" and output_shape(node) != ()
            waiting += [(each, is_weighted) for each in inputs]
        else:
            graph.is_mixed = True
    graph.is_mixed |= bool(waiting)
    return graph


def _read_criterion(node: Any, graph: LossGraph) -> None:
    name, given = _name(node), _past_reshapes(_inputs(node)[0])
    if name in _OF_LABELS and given is _inputs(node)[0]:
        graph.mistakes |= _of_softmax(_inputs(given)[0] if _name(given) == "Log" else given)
    if name in _OF_LABELS and _name(given) == "LogSoftmax":
        name, given = "LogSoftmax", _past_reshapes(_inputs(given)[0])
    if name in _OF_LOGITS and _name(given) in _SQUASHES:
        graph.mistakes.add(SQUASHED_TWICE)
    elif name in _OF_LABELS and _name(given) in _SQUASHES | _PRODUCTS:
        graph.mistakes.add(NOT_LOGARITHMS)
    elif name in (*_OF_DISTANCES, "Sub", "Rsub") and _broadcasts(node):
        graph.mistakes.add(BROADCAST)
    graph.trusts_its_logarithms |= name in _OF_LABELS
    graph.judged.add(node_number(given))


def _of_softmax(node: Any) -> set[str]:
    """`nll_loss` has the classes in dimension 1, unless they are all that there is."""
    shape = output_shape(node) or () if _name(node) in ("Softmax", "LogSoftmax") else ()
    if len(shape) < 2 or (dimension := softmax_dimension(node)) is None:
        return set()
    if dimension == 1:
        return {ONE_CLASS} if shape[1] == 1 < shape[0] else set()
    # A contrastive loss takes its square of similarities both ways.
    return set() if shape == (shape[0],) * 2 else {WRONG_DIMENSION}


def _broadcasts(node: Any) -> bool:
    """From N predictions to N by N errors."""
    given = _inputs(node)[0]
    if _name(given) == "Expand":
        node, given = given, _inputs(given)[0]
    errors = output_shape(node) or ()
    is_square = len(errors) == 2 and errors[0] == errors[1] > 1
    return is_square and output_shape(given) in (errors[:1], (errors[0], 1))


def _is_error(node: Any) -> bool:
    """A difference from a constant. That of two predictions is a ranking's, or a penalty."""
    return _name(node) in ("Sub", "Rsub") and len(_inputs(node)) == 1


def _past_reshapes(node: Any) -> Any:
    while _name(node) in _RESHAPES:
        node = _inputs(node)[0]
    return node


def _inputs(node: Any) -> list[Any]:
    return [each for each, _ in node.next_functions if each is not None]


def _name(node: Any) -> str:
    """That of torch's own operators, without its suffix. A custom function's has no digit."""
    return re.sub(r"Backward\d$", "", node.name())
