"""The two hooks of one layer, in eager mode and under `torch.compile`."""

from typing import Any, cast

from torch import Tensor, is_grad_enabled, nn

from layerwatch._base.stopwatch import now
from layerwatch._hooks.active import Pass
from layerwatch._hooks.calls import Call
from layerwatch._hooks.context import HookContext
from layerwatch._hooks.gradients import IN_TRANSFORM
from layerwatch._hooks.graph_view import GraphView
from layerwatch._hooks.layers import Layer
from layerwatch._hooks.passes import Passes
from layerwatch._hooks.schedule import Side
from layerwatch._hooks.subscriptions import Arguments
from layerwatch._hooks.walk import MOST_TENSORS, Named
from layerwatch._torch import graph_targets
from layerwatch._torch.autograd import is_in_transform
from layerwatch._torch.compiler import is_tracing, never_compile_alone
from layerwatch_proto.messages import RecordKind


class LayerHooks:
    """Hands one layer's tensors to the handlers of the pass that it is called in."""

    def __init__(self, layer: Layer, context: HookContext, passes: Passes) -> None:
        self._layer = layer
        self._is_root = layer.is_root
        self._context = context
        self._stopwatch = context.stopwatch
        self._passes = passes
        self._thread = passes.loop.thread
        self._attach = passes.gradients.attach
        everything = context.schedule.everything
        sides = (everything.inputs[layer], everything.outputs[layer])
        self._view = GraphView(
            graph_targets.register(self),
            passes.loop.switches,
            layer.is_root,
            layer.is_boundary,
            layer.has_pre_hook,
            layer.argument_names,
            layer.rest_name,
            *(bool(side and side.gradient_handlers) for side in sides),
        )

    # The defaults serve a call that is under way on another thread as the hooks are removed.
    @never_compile_alone
    def before(self, module: nn.Module, args: tuple[Any, ...], kwargs: Any = None) -> None:
        if is_tracing():
            from layerwatch._hooks import traced

            traced.before(self._view, module, args, kwargs)
            return
        active = None if self._is_root else self._thread.active
        if active is not None and active.plan.inputs.get(self._layer, True) is None:
            return
        started = now()
        try:
            if not (self._is_root and "forward" in module.__dict__ and _is_redirected(module)):
                self._enter(active, args, kwargs or {}, None)
        except Exception as error:
            self._context.fail(self._layer.sites["input"], error)
        self._stopwatch.seconds += now() - started

    @never_compile_alone
    def after(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: Any, output: Any = None
    ) -> None:
        if is_tracing():
            from layerwatch._hooks import traced

            traced.after(self._view, module, args, kwargs, output)
            return
        active, layer = self._thread.active, self._layer
        is_inner = active is not None and not active.plan.is_sampled and active.entry is not layer
        if is_inner and not layer.is_boundary:
            return
        started = now()
        try:
            if active is None and not layer.has_pre_hook:
                active = self._passes.begin(layer, layer.inputs(args, kwargs), (args, kwargs), None)
            if active is not None:
                self._leave(active, (args, kwargs), output)
        except Exception as error:
            self._context.fail(self._layer.sites["output"], error)
        self._stopwatch.seconds += now() - started

    def on_graph_event(self, event: str, tensors: Named, has_gradients: bool) -> None:
        """What a compiled graph reports as it runs."""
        started, active = now(), self._thread.active
        kind, _, reason = event.partition(": ")
        site = self._layer.sites.get(cast(RecordKind, kind)) or self._layer.sites["output"]
        try:
            if not self._view.switches.traced:
                self._view.switches.note_inherited()
            if kind == "skip":
                self._layer.has_run = True
            elif kind == "input":
                active = self._enter(
                    None if self._is_root else active, (), dict(tensors), has_gradients
                )
            elif kind == "output" and active is not None:
                self._leave(active, None, dict(tensors))
            elif kind == "rows":
                self._deliver_rows(active, tensors, has_gradients)
            elif kind.startswith("grad"):
                self._deliver_gradient(kind, *tensors[0])
            if reason and (kind == "skip" or (active is not None and active.plan.is_sampled)):
                self._context.reporter.skip(site, "", reason)
        except Exception as error:
            self._context.fail(site, error)
        self._stopwatch.seconds += now() - started

    def on_traced(self, switch: str, allows_two_graphs: bool) -> None:
        self._view.switches.note_traced(switch, allows_two_graphs)

    def _enter(
        self,
        active: Pass | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        has_gradients: bool | None,
    ) -> Pass:
        layer = self._layer
        inputs = layer.inputs(args, kwargs)
        if active is None:
            active = self._passes.begin(layer, inputs, (args, kwargs), has_gradients)
        side = active.plan.inputs[layer]
        if side is None or not self._can_hand_over(side, inputs):
            return active
        for handler in side.handlers:
            handler(inputs, active.moment, (args, kwargs))
        if side.gradient_handlers and is_grad_enabled():
            self._attach(side, inputs, active.moment)
        if side.followers:
            is_traced = has_gradients is not None
            call = Call(layer, active.moment, active.call, args, kwargs, inputs, is_traced)
            active.call = call
            for follower in side.followers:
                follower.call_began(call)
        return active

    def _leave(self, active: Pass, arguments: Arguments, output: Any) -> None:
        layer, call, moment = self._layer, active.call, active.moment
        if call is not None and call.layer is layer:
            active.call = call.parent
            while call.exits:
                call.exits.pop()()
        try:
            # The hook also runs, with no output, when `forward` raises.
            if output is None:
                return
            if not layer.has_run and active.plan.is_sampled:
                self._note_first_run()
            if (side := active.plan.outputs[layer]) is None:
                return
            is_bare = type(output) is Tensor and not layer.output_names
            outputs = [("0", output)] if is_bare else layer.outputs(output)
            if (not is_bare or is_in_transform()) and not self._can_hand_over(side, outputs):
                return
            if side.late is not None and arguments is not None:
                for handler in side.late.handlers:
                    handler(layer.inputs(*arguments), moment, arguments)
            for handler in side.handlers:
                handler(outputs, moment, arguments)
            if side.gradient_handlers and is_grad_enabled():
                self._attach(side, outputs, moment)
            if call is not None and call.layer is layer:
                call.output, call.outputs = output, outputs
                for follower in side.followers:
                    follower.call_ended(call)
        finally:
            if active.entry is layer:
                self._passes.end(active, output, is_traced=arguments is None)

    def _can_hand_over(self, side: Side, tensors: Named) -> bool:
        """It also cuts the list down to the limit."""
        if is_in_transform():
            if side.is_sampled:
                self._context.reporter.skip(side.site, "", IN_TRANSFORM)
            return False
        if len(tensors) > MOST_TENSORS and side.is_sampled:
            reason = f"more than {MOST_TENSORS} tensors in one call"
            self._context.reporter.skip(side.site, "", reason)
            del tensors[MOST_TENSORS:]
        return True

    def _deliver_rows(self, active: Pass | None, tensors: Named, has_gradients: bool) -> None:
        """Of a boundary in an unsampled graph, which has shrunk each output to its rows' sizes."""
        layer = self._layer
        own = active or self._passes.begin(layer, tensors, None, has_gradients)
        if (side := self._context.schedule.boundaries.outputs[layer]) is not None:
            named = [(layer.output_name(name), tensor) for name, tensor in tensors]
            for handler in () if own.moment.is_repeat else side.handlers:
                handler(named, own.moment, None)
        if own.entry is layer and not layer.is_root:
            self._passes.end(own, None, is_traced=True)

    def _deliver_gradient(self, kind: str, name: str, gradient: Tensor) -> None:
        if (latest := self._passes.latest_with_gradients) is None:
            return
        (moment, plan), layer = latest, self._layer
        if kind == "grad_rows":
            plan = self._context.schedule.boundaries
        side = plan.inputs[layer] if kind == "grad_input" else plan.outputs[layer]
        if side is not None:
            name = name if kind == "grad_input" else layer.output_name(name)
            self._passes.gradients.deliver(side, name, moment, 0, (gradient,))

    def _note_first_run(self) -> None:
        layer = self._layer
        layer.has_run = True
        if layer.is_atomic is None:
            leaves = [x for x in layer.descendants() if x.is_callable and not x.children]
            # A leaf without hooks may have run unseen.
            layer.is_atomic = all(leaf.is_hooked and not leaf.has_run for leaf in leaves)
            self._context.schedule.refresh()


def _is_redirected(module: nn.Module) -> bool:
    """Under DDP, Lightning calls the module with `training_step` swapped in for `forward`."""
    return "ForwardRedirection" in getattr(module.forward, "__qualname__", "")
