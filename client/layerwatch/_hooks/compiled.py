"""What the hooks do inside `torch.compile`.

Traced code reads one boolean and writes nothing, so there are two graphs: one that calls these
operators at each layer, and one that does not. A layer is identified by a tensor, since a number
would be compiled in, and identical blocks would stop sharing a graph.
"""

import itertools
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch._C._dynamo import eval_frame
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._library.effects import EffectType

from layerwatch._hooks.walk import Named

_SEPARATOR = "\n"


class Target(Protocol):
    def compiled_event(self, event: str, tensors: Named, gradients_enabled: bool) -> None: ...
    def passed_by(self) -> None: ...


class Switches:
    """Whether the next pass is sampled. They are set outside the graph, or by its operators."""

    def __init__(self) -> None:
        self.training = True
        self.validation = True
        # For a pass in training mode without gradients, which stays in the step just taken.
        self.current = True


_targets: weakref.WeakValueDictionary[int, Target] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def register(target: Target) -> int:
    number = next(_numbers)
    _targets[number] = target
    return number


def token_for(number: int) -> Tensor:
    with torch.inference_mode(False), torch._C._DisableTorchDispatch():
        return torch.tensor(number, device="cpu")


def never_compile_alone(function: Callable[..., Any]) -> None:
    """A hook may be inlined into a graph. Between graphs it runs as it is, and adds none."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_in_control_flow() -> bool:
    """The bodies of `torch.cond` and its kin cannot hold an effect. A checkpoint's can."""
    tracer = InstructionTranslator.current_tx().output.current_tracer
    while tracer.parent is not None:
        if "checkpoint" not in str(tracer.source_target):
            return True
        tracer = tracer.parent
    return False


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_exporting() -> bool:
    """Asked outside the trace, since torch 2.11 traces the question as true under any compile."""
    return torch.compiler.is_exporting()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def note_passed_by(number: int) -> None:
    """Runs while tracing, and leaves nothing in the graph."""
    _targets[number].passed_by()


def emit(token: Tensor, event: str, tensors: Named, gradient_event: str = "") -> None:
    """Make the graph report these tensors, and their gradients if that event is named."""
    plain = [(name, tensor) for name, tensor in tensors if _is_plain(tensor)]
    if len(plain) < len(tensors):
        others = _SEPARATOR.join([name for name, tensor in tensors if not _is_plain(tensor)])
        _tap(token, f"unsupported {event}", others, [], "")
    names = _SEPARATOR.join([name for name, _ in plain])
    _tap(token, event, names, [tensor for _, tensor in plain], gradient_event)


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor or type(tensor) is nn.Parameter


def _report(token: Tensor, event: str, names: str, tensors: list[Tensor], gradients: bool) -> None:
    target = _targets.get(int(token))
    if target is not None:
        # An `unsupported` event has names and no tensors.
        values = tensors or itertools.repeat(token)
        named = list(zip(names.split(_SEPARATOR), values, strict=False)) if names else []
        target.compiled_event(event, named, gradients)


# `torch.library.custom_op` would add several Python calls to each of ours.
_library = torch.library.Library("layerwatch", "DEF")
_library.define(
    "event(Tensor token, str event, str names, Tensor[] tensors, bool gradients) -> ()",
    tags=[torch.Tag.cudagraph_unsafe],
)
_library.impl("event", _report, "CompositeExplicitAutograd")
torch.library.register_fake("layerwatch::event", lambda *arguments: None, lib=_library)
_library._register_effectful_op("layerwatch::event", EffectType.ORDERED)
_event = torch.ops.layerwatch.event.default


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _tap(token: Tensor, event: str, names: str, tensors: list[Tensor], gradient_event: str) -> None:
    """Dynamo leaves this whole, and AOTAutograd traces the tensor hooks into the backward graph."""
    _event(token, event, names, [tensor.detach() for tensor in tensors], torch.is_grad_enabled())
    if not gradient_event:
        return
    for name, tensor in zip(names.split(_SEPARATOR), tensors, strict=False):
        if tensor.grad_fn is not None:
            tensor.register_hook(_gradient_hook(token, gradient_event, name))


def _gradient_hook(token: Tensor, event: str, name: str) -> Callable[[Tensor | None], None]:
    def hook(gradient: Tensor | None) -> None:
        if gradient is not None:
            _event(token, event, name, [gradient.detach()], False)

    return hook
