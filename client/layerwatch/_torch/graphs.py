"""The operator by which a compiled graph reports tensors. Only traced code imports this module.

A layer is identified by a tensor, since a number would be compiled in, and identical blocks would
stop sharing a graph.
"""

import itertools
import re
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from layerwatch._torch import graph_targets
from layerwatch._torch.compiler import never_compile_alone
from layerwatch._torch.private import find, missing, note_changed

# These events carry, in place of each tensor, a small one whose rows have the same sizes.
ROWS, GRADIENT_ROWS = "rows", "grad_rows"
_SEPARATOR = "\n"
_UNUSED = "unused in its compiled graph"
_REPORTING, _ALLOWING = "records from inside compiled graphs", "a cheaper graph for unsampled steps"
_current_translator = find(
    "torch._dynamo.symbolic_convert:InstructionTranslator.current_tx", _REPORTING
)
_register_effect = find("torch.library:Library._register_effectful_op", _REPORTING)
_ordered = find("torch._library.effects:EffectType.ORDERED", _REPORTING)
_cache_entries = find(
    "torch._dynamo.eval_frame:_debug_get_cache_entry_list", _ALLOWING, lambda _: []
)

# By name, the operators that draw random numbers, and those that write into an argument.
_RANDOM = re.compile(r"drop|rand|bernoulli|normal(?!i)|uniform|multinomial|rrelu|gumbel|attention")
_WRITING = re.compile(r"[^_]_(\.|$)|^setitem$|^i(add|sub|mul|truediv|and|or)$")


@never_compile_alone
def _report(token: Tensor, event: str, names: str, tensors: list[Tensor], gradients: bool) -> None:
    if (target := graph_targets.find(token)) is not None:
        named = list(zip(names.split(_SEPARATOR), tensors, strict=False))
        target.on_graph_event(event, named, gradients)


def _define_operator() -> Any:
    """`torch.library.custom_op` would add several Python calls to each of ours."""
    _library.define(
        "event(Tensor token, str event, str names, Tensor[] tensors, bool gradients) -> ()",
        tags=[torch.Tag.cudagraph_unsafe],
    )
    _library.impl("event", _report, "CompositeExplicitAutograd")
    torch.library.register_fake("layerwatch::event", lambda *arguments: None, lib=_library)
    _register_effect(_library, "layerwatch::event", _ordered)
    return torch.ops.layerwatch.event.default


_library = torch.library.Library("layerwatch", "DEF")
_event = None
try:
    if None not in (_current_translator, _register_effect, _ordered):
        _event = _define_operator()
except Exception:
    note_changed("torch.library:Library", _REPORTING)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def tap(token: Tensor, event: str, names: str, tensors: list[Tensor], gradient_event: str) -> None:
    """Make the graph report these tensors, and their gradients if that event is named.

    Dynamo leaves this whole, and AOTAutograd traces the tensor hooks into the backward graph.
    """
    assert _event is not None
    _event(token, event, names, [_shown(event, each) for each in tensors], torch.is_grad_enabled())
    for name, tensor in zip(names.split(_SEPARATOR), tensors, strict=False):
        if gradient_event and tensor.grad_fn is not None:
            tensor.register_hook(_gradient_hook(token, gradient_event, name))


def joined(names: list[str]) -> str:
    return _SEPARATOR.join(names)


def _shown(event: str, tensor: Tensor) -> Tensor:
    """The compiler fuses this reduction with the code that makes the tensor, which is not stored.

    Either of the first two dimensions may be the batch's, so both stay where there are more.
    """
    values = tensor.detach()
    if not event.startswith((ROWS, GRADIENT_ROWS)) or values.ndim < 2:
        return values
    wide = values if values.dtype is torch.float64 else values.float()
    inner = tuple(range(min(2, values.ndim - 1), values.ndim))
    return (wide * wide).mean(inner, keepdim=True).sqrt()


def _gradient_hook(token: Tensor, event: str, name: str) -> Callable[[Tensor | None], None]:
    @never_compile_alone
    def hook(gradient: Tensor | None) -> None:
        if gradient is not None and _event is not None:
            _event(token, event, name, [_shown(event, gradient)], False)

    return hook


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def prepare() -> str:
    """Runs while tracing. Says "ready" if the graph can take a tap here, or else where it is."""
    if _event is None:
        return "unsupported"
    # Asked outside the trace, since torch 2.11 traces the question as true under any compile.
    if torch.compiler.is_exporting():
        return "export"
    try:
        output = _current_translator().output
        if _is_in_control_flow(output.current_tracer):
            return "control flow"
        if _drop_taps_of_unused_randomness not in output.register_finalizer_fns:
            output.add_graph_finalizer(_drop_taps_of_unused_randomness)
            _make_room(output.root_tx.f_code)
    except (AttributeError, TypeError):
        note_changed("torch._dynamo.output_graph:OutputGraph", _REPORTING)
        return "unsupported"
    return "ready"


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def allows_two_graphs() -> bool:
    """Runs while tracing, when the limit is that of this call of `torch.compile`."""
    has_room = _ALLOWING not in missing.values()
    return has_room and getattr(torch._dynamo.config, "recompile_limit", 2) > 1


def _is_in_control_flow(tracer: Any) -> bool:
    """The bodies of `torch.cond` and its kin cannot hold an effect. A checkpoint's can."""
    while tracer.parent is not None:
        if "checkpoint" not in str(tracer.source_target):
            return True
        tracer = tracer.parent
    return False


def _make_room(code: Any) -> None:
    """Keep half of a watched function's graphs from counting against the recompile limit.

    Each of the program's graphs has a twin that reports. Dynamo counts only the graphs whose
    objects, matched by id, are the frame's, so an object that no frame has takes one out.
    """
    try:
        matched = [entry.guard_manager.id_matched_objs for entry in _cache_entries(code)]
    except AttributeError:
        note_changed("torch._dynamo.guards:GuardManagerWrapper.id_matched_objs", _ALLOWING)
        return
    counted = [each for each in matched if __name__ not in each]
    # The graph under way will count too.
    for each in counted[: max(len(counted) + 1 - max((len(matched) + 1) // 2, 1), 0)]:
        each[__name__] = weakref.ref(_make_room)


def _drop_taps_of_unused_randomness(root: fx.GraphModule) -> None:
    """The compiler removes a branch whose result is unused, and with it that branch's dropout.

    A tap would keep the branch, and so shift every later random number.
    """
    for module in root.modules():
        if not isinstance(module, fx.GraphModule):
            continue
        used: set[fx.Node] = set()
        for node in reversed(module.graph.nodes):
            if node.target is not tap and (node in used or _has_effect(node)):
                used.update([node, *node.all_input_nodes])
        tainted: set[fx.Node] = set()
        for node in module.graph.nodes:
            if node.target is tap:
                _drop_from_tap(node, tainted)
            elif node not in used and (
                _RANDOM.search(_name(node)) or not tainted.isdisjoint(node.all_input_nodes)
            ):
                tainted.add(node)
        if tainted:
            module.recompile()


def _drop_from_tap(node: Any, tainted: set[fx.Node]) -> None:
    token, event, names, tensors, gradient_event = node.args
    is_kept = [each not in tainted for each in tensors]
    if not all(is_kept):
        names = joined(list(itertools.compress(names.split(_SEPARATOR), is_kept)))
        kept = list(itertools.compress(tensors, is_kept))
        node.args = (token, f"{event.partition(':')[0]}: {_UNUSED}", names, kept, gradient_event)


def _has_effect(node: fx.Node) -> bool:
    return node.op == "output" or "out" in node.kwargs or bool(_WRITING.search(_name(node)))


def _name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))
