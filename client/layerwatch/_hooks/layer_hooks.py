"""The two hooks of one layer, in eager mode and under `torch.compile`."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from layerwatch._base.stopwatch import now
from layerwatch._hooks import compiled
from layerwatch._hooks.calls import Call
from layerwatch._hooks.layers import Layer, Site
from layerwatch._hooks.observer import Arguments, Moment
from layerwatch._hooks.route import offer_route
from layerwatch._hooks.walk import MOST_TENSORS, Named, named_inputs, named_outputs

if TYPE_CHECKING:
    from layerwatch._hooks.capture import Capture

_is_dynamo_tracing = torch.compiler.is_dynamo_compiling
_is_exporting = torch.compiler.is_exporting
_in_transform = torch._C._are_functorch_transforms_active


class LayerHooks:
    def __init__(self, layer: Layer, capture: "Capture") -> None:
        self._layer = layer
        self._capture = capture
        self._thread = capture.thread
        self._stopwatch = capture.timeline.stopwatch
        self._input, self._grad_input = layer.sites["input"], layer.sites["grad_input"]
        self._output, self._grad_output = layer.sites["output"], layer.sites["grad_output"]
        self._inputs, self._outputs = (
            (self._input, self._grad_input),
            (self._output, self._grad_output),
        )
        self._is_followed = capture.schedule.ever_follows(layer)
        # Whether a bare output needs nothing but handing over.
        self._is_usual = False
        # Traced code reads only what follows, which never changes.
        self._number = compiled.register(self)
        self._token = compiled.token_for(self._number)
        self._switches = capture.timeline.switches
        self._is_root = layer.is_root
        self._names, self._rest = layer.argument_names, layer.rest_name
        self._counts_validation = capture.timeline.counts_validation
        wanted = {kind for kind, site in layer.sites.items() if capture.schedule.ever_wants(site)}
        self._grad_input_event = "grad_input" if "grad_input" in wanted else ""
        self._grad_output_event = "grad_output" if "grad_output" in wanted else ""

    # The defaults serve a call that is under way on another thread as the hooks are removed.
    def before(self, module: nn.Module, args: tuple[Any, ...], kwargs: Any = None) -> None:
        if _is_dynamo_tracing():
            self._trace_before(module, args, kwargs)
        elif self._is_root or not self._thread.is_quiet:
            started = now()
            try:
                if not (_is_exporting() or (self._is_root and _is_redirected(module))):
                    self._enter(args, kwargs or {}, None)
            except Exception as error:
                self._capture.fail(self._input, error)
            self._stopwatch.seconds += now() - started

    def after(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: Any, output: Any = None
    ) -> None:
        if _is_dynamo_tracing():
            self._trace_after(module, output)
            return
        thread = self._thread
        if thread.is_quiet and not self._is_root:
            return
        started = now()
        try:
            moment = thread.moment
            if moment is None or _is_exporting():
                pass
            elif type(output) is Tensor and self._is_usual and thread.entry is not self._layer:
                route = moment.plan.routes.get(self._output) if moment.phase == "train" else None
                if route is None or not route.take(output, moment):
                    self._hand_over(self._outputs, [("0", output)], moment, (args, kwargs))
                    if route is None and output.is_cpu:
                        offer_route(self._capture, self._layer, moment)
            else:
                self._leave((args, kwargs), output)
        except Exception as error:
            self._capture.fail(self._output, error)
        self._stopwatch.seconds += now() - started

    def _enter(self, args: tuple[Any, ...], kwargs: dict[str, Any], gradients: bool | None) -> None:
        moment = self._thread.moment
        if moment is None or self._is_root:
            moment = self._capture.begin_pass(self._layer, gradients)
        if moment.plan[self._input] or moment.plan[self._grad_input]:
            self._hand_over(self._inputs, self._layer.inputs(args, kwargs), moment, (args, kwargs))
        if self._is_followed:
            self._begin_call(args, kwargs, moment, is_traced=gradients is not None)

    def _begin_call(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], moment: Moment, is_traced: bool
    ) -> None:
        layer, thread = self._layer, self._thread
        if (followers := moment.plan.followers(layer)) and not _in_transform():
            inputs = layer.inputs(args, kwargs)[:MOST_TENSORS]
            facts = (args, kwargs, inputs, is_traced, moment.plan.is_repeat)
            call = thread.call = Call(layer, moment, followers, thread.call, *facts)
            for observer in followers:
                observer.call_began(call)

    def _leave(self, call: Arguments, output: Any) -> None:
        layer, thread = self._layer, self._thread
        moment = thread.moment
        if moment is None:
            return
        whole = thread.call if self._is_followed else None
        if whole is not None and whole.layer is layer:
            thread.call = whole.parent
        try:
            # The hook also runs, with no output, when `forward` raises.
            if output is None:
                return
            if not layer.has_run and moment.plan.is_sampled:
                self._capture.note_first_run(layer)
                self._is_usual = not (self._is_followed or layer.output_names)
            if moment.plan[self._output] or moment.plan[self._grad_output]:
                self._hand_over(self._outputs, layer.outputs(output), moment, call)
            if whole is not None and whole.layer is layer:
                whole.output, whole.outputs = output, layer.outputs(output)[:MOST_TENSORS]
                for observer in whole.followers:
                    observer.call_ended(whole)
        finally:
            if thread.entry is layer:
                self._capture.end_pass(layer, output, traced=call is None)

    def _hand_over(
        self, sites: tuple[Site, Site], tensors: Named, moment: Moment, call: Arguments
    ) -> None:
        site, gradient_site = sites
        observers, wants_gradients = moment.plan[site], moment.plan[gradient_site]
        if not (observers or wants_gradients):
            return
        if _in_transform():
            self._capture.skip(site, "", "inside a torch.func transform")
            return
        if len(tensors) > MOST_TENSORS:
            self._capture.skip(site, "", f"more than {MOST_TENSORS} tensors in one call")
            del tensors[MOST_TENSORS:]
        for observer in observers:
            observer.activations(site, tensors, moment, call)
        if wants_gradients and torch.is_grad_enabled():
            self._capture.gradient_hooks.attach(gradient_site, tensors, moment)

    def _is_traced_pass_sampled(self, module: nn.Module) -> bool:
        if self._counts_validation and not torch.is_grad_enabled():
            return self._switches.current if module.training else self._switches.validation
        return self._switches.training

    def _trace_before(self, module: nn.Module, args: tuple[Any, ...], kwargs: Any) -> None:
        if _is_trace_foreign():
            return
        if compiled.is_in_control_flow():
            compiled.note_passed_by(self._number)
            return
        sampled = self._is_traced_pass_sampled(module)
        # A root reports in both graphs, because its calls count the steps.
        if sampled or self._is_root:
            inputs = named_inputs(self._names, self._rest, args, kwargs)
            compiled.emit(self._token, "input", inputs, self._grad_input_event if sampled else "")

    def _trace_after(self, module: nn.Module, output: Any) -> None:
        if _is_trace_foreign() or compiled.is_in_control_flow():
            return
        if self._is_traced_pass_sampled(module):
            compiled.emit(self._token, "output", named_outputs(output), self._grad_output_event)
        elif self._is_root:
            compiled.emit(self._token, "output", [])

    def passed_by(self) -> None:
        self._capture.skip(self._output, "", "inside compiled control flow, such as torch.cond")

    def compiled_event(self, event: str, tensors: Named, gradients_enabled: bool) -> None:
        """What a compiled graph reports as it runs."""
        capture, started = self._capture, now()
        site = self._layer.sites[event.removeprefix("unsupported ")]  # type: ignore[index]
        try:
            if event == "input":
                self._enter((), dict(tensors), gradients_enabled)
            elif event == "output":
                self._leave(None, dict(tensors))
            elif event == site.kind:
                name, gradient = tensors[0]
                name = self._layer.output_name(name) if event == "grad_output" else name
                if capture.last_training_moment is not None:
                    capture.deliver_gradient(site, name, gradient, capture.last_training_moment)
            elif self._thread.moment is not None and self._thread.moment.plan[site]:
                for name, _ in tensors:
                    capture.skip(site, name, "tensor subclass inside torch.compile")
        except Exception as error:
            capture.fail(site, error)
        self._stopwatch.seconds += now() - started


def _is_redirected(module: nn.Module) -> bool:
    """Under DDP, Lightning calls the module with `training_step` swapped in for `forward`."""
    return "ForwardRedirection" in getattr(vars(module).get("forward"), "__qualname__", "")


def _is_trace_foreign() -> bool:
    return compiled.is_exporting() or _in_transform()


compiled.never_compile_alone(LayerHooks.before)
compiled.never_compile_alone(LayerHooks.after)
