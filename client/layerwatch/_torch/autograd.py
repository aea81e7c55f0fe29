"""What the autograd engine is doing, and the nodes of its graph."""

import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from layerwatch._torch.compiler import never_compile_alone
from layerwatch._torch.private import find, has, is_called_from

# The number of every node that accumulates a leaf's gradient.
LEAF = 2**64 - 1
# What a program may do to a loss after it has scaled it.
_LOSS_ARITHMETIC = re.compile(
    "(Add|Sub|Rsub|Mul|Div|Neg|Sum|Mean|Stack|Cat|Select|View|Squeeze|Unsqueeze|ToCopy|Clone)Back"
)
_MOST_LOSS_NODES = 64

_graph_task = find("torch:_C._current_graph_task_id", "the quick test for recomputed calls")
_is_forward_mode_on = find(
    "torch:_C._is_fwd_grad_enabled",
    "gradients of a model that is called inside a reentrant checkpoint",
    lambda: True,
)
_fills_grad: Callable[[], bool] = find(
    "torch:autograd._is_checkpoint_valid",
    "gradients of a backward pass with create_graph=True",
    lambda: not torch.is_grad_enabled(),
)
_queue_callback = find(
    "torch:autograd.Variable._execution_engine.queue_callback",
    "parameters' gradients without an optimizer",
)
is_in_transform: Callable[[], bool] = find(
    "torch:_C._are_functorch_transforms_active", "telling torch.func transforms apart", bool
)

_FOLLOWING = "following a backward pass from layer to layer"
_next_number = find("torch:_C._autograd._get_sequence_nr", _FOLLOWING)
_numbers_nodes = find("torch:autograd.graph.Node._sequence_nr", _FOLLOWING) and _next_number
_has_bases = has(torch.empty(0), "_base", "listing views that hide their gradient")
_has_shapes = find("torch:autograd.graph.Node._input_metadata", "finding a loss that broadcasts")
_has_dimensions = find(
    "torch:_C._functions.LogSoftmaxBackward0._saved_dim", "finding a softmax over the batch"
)


def is_in_backward() -> bool:
    """A module that is called now is being recomputed by a checkpoint."""
    if _graph_task is None:
        return is_called_from("torch.utils.checkpoint", "backward", "unpack_hook")
    return bool(_graph_task() != -1)


def are_gradients_enabled() -> bool:
    """Also true in a reentrant checkpoint, whose autograd function turns both modes off."""
    return torch.is_grad_enabled() or not (
        _is_forward_mode_on() or torch.is_inference_mode_enabled()
    )


def fills_grad() -> bool:
    """Whether the backward pass under way leaves gradients on parameters, as `grad` does not."""
    return _fills_grad()


def is_inner_derivative() -> bool:
    """`autograd.grad(create_graph=True)` computes a term of the loss, not the loss's gradient."""
    return torch.is_grad_enabled() and not _fills_grad()


@never_compile_alone
def call_after_backward(function: Callable[[], None]) -> None:
    """Call inside a backward pass."""
    if _queue_callback is not None:
        _queue_callback(function)


@never_compile_alone
def call_after_reduction(function: Callable[[], None]) -> None:
    """Queued twice, so as to follow the callbacks in which DDP and FSDP finish reducing."""
    call_after_backward(partial(call_after_backward, function))


def next_node_number() -> int:
    """A thread numbers its nodes as it makes them."""
    return int(_next_number()) if _numbers_nodes else 0


def node_number(node: Any) -> int:
    """Without numbers, every node passes for a leaf's, and no call has any of its own."""
    return int(node._sequence_nr()) if _numbers_nodes else LEAF


def base_of(view: Tensor) -> Tensor | None:
    return view._base if _has_bases else None


def backward_number() -> int | None:
    """Each backward pass has its own."""
    return None if _graph_task is None else int(_graph_task())


def begins_at_product(thread: int) -> bool | None:
    """Whether the loss of that thread's backward pass was multiplied by a tensor or a number.

    None if that cannot be told, as where only a term of it was.
    """
    roots = _roots(_outermost_call(thread))
    nodes = [(getattr(root, "grad_fn", None), True) for root in roots]
    for node, is_whole in nodes:
        if node is None or isinstance(node, BackwardCFunction) or len(nodes) > _MOST_LOSS_NODES:
            return None
        name, following = node.name(), [each for each, _ in node.next_functions]
        if name.startswith("MulBackward") and (None in following or len(following) == 1):
            return is_whole or None
        if _LOSS_ARITHMETIC.match(name):
            nodes += [(each, is_whole and name.startswith("Div")) for each in following if each]
    return False if nodes else None


def loss_of_backward(thread: int) -> Tensor | None:
    """The one value on which that thread has called `backward`."""
    call = _outermost_call(thread)
    roots = _roots(call) if "tensors" in call else ()
    loss = roots[0] if len(roots) == 1 else None
    return loss if isinstance(loss, Tensor) and loss.grad_fn and loss.numel() == 1 else None


def output_shape(node: Any) -> tuple[int, ...] | None:
    """That of the first tensor that this node's operator returned."""
    return tuple(node._input_metadata[0].shape) if _has_shapes else None


def softmax_dimension(node: Any) -> int | None:
    """That over which a `log_softmax` was taken, counted from the first."""
    if not (_has_dimensions and (shape := output_shape(node))):
        return None
    # Torch gives a negative one as an unsigned number.
    return int(((node._saved_dim + 2**63) % 2**64 - 2**63) % len(shape))


def _roots(call: dict[str, Any]) -> Sequence[Any]:
    """None are given for a pass that begins with gradients of the program's own."""
    given = call.get("grad_tensors", call.get("grad_outputs"))
    if any(each is not None for each in (given if isinstance(given, list | tuple) else [given])):
        return ()
    roots: Sequence[Any] = call.get("tensors", call.get("outputs", ()))
    return roots


def _outermost_call(thread: int) -> dict[str, Any]:
    """The variables of `backward` or `grad`. A reentrant checkpoint calls `backward` again."""
    frame: FrameType | None = sys._current_frames().get(thread)
    call: dict[str, Any] = {}
    backward, grad = torch.autograd.backward.__code__, torch.autograd.grad.__code__
    while frame is not None:
        if frame.f_code is backward or frame.f_code is grad:
            call = frame.f_locals
        frame = frame.f_back
    return call
