"""Stands in for pytorchart's `FlexTooledModel`."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from layerwatch._base import arguments
from layerwatch._base.text import require_among
from layerwatch._checks.attachment import Attachment
from layerwatch._hooks.backward import Gradients
from layerwatch._hooks.calls import Call
from layerwatch._hooks.layers import Layer, LayerTree
from layerwatch._hooks.selection import Matcher
from layerwatch._run.run import Run
from layerwatch._run.watch import watch
from layerwatch.compat._shared import Average, SideRun

__all__ = ["FlexTooledModel"]

_Spec = Mapping[str, Any]
_Specs = Sequence[_Spec] | Mapping[str, _Spec]
_Keys = str | Iterable[str] | None
# Takes the arguments of a spec's `func`.
_Feed = Callable[..., None]

_DATA = ("weights", "inputs", "outputs", "grad_in", "grad_out", "forward", "backward")


class FlexTooledModel:
    """Averaging meters, fed by functions of layers' tensors or by `add`.

    `log` writes to `writer`, a TensorBoard writer, and with `server`, to a run of the model. Then
    the options of `layerwatch.watch` apply. Other options, which are Visdom's, are not used.
    """

    def __init__(
        self,
        plot_args: Mapping[str, Any] | None,
        metrics: _Specs,
        model: nn.Module | None = None,
        *,
        writer: Any = None,
        server: str | None = None,
        **options: Any,
    ) -> None:
        self._plots = list(plot_args or ())
        self._specs = _named(metrics)
        self._targets: dict[str, str | None] = {}
        self._meters: dict[str, Average] = {}
        for spec in self._specs:
            if spec.get("target"):
                require_among("target", spec["target"], self._plots)
            if spec.get("name"):
                self._add_meter(spec)
        self._step = arguments.whole_number("step", options.pop("step", 0), 0)
        self._writer = writer
        # Visdom has an option of the same name.
        server = None if str(server).startswith("http") else server
        known = inspect.signature(watch).parameters if server else ()
        self._side_run = SideRun(server, {key: options[key] for key in options if key in known})
        self._attachment: Attachment | None = None
        if model is not None:
            self.register_model(model)

    @property
    def run(self) -> Run | None:
        return self._side_run.run

    @classmethod
    def generate_model_dict(cls, model: nn.Module, specs: _Specs) -> Any:
        """One named spec for each layer that a spec matches, in a list or a dict as given."""
        layers, found = LayerTree(model).layers, []
        for spec in _named(specs):
            if callable(spec.get("layer")):
                found += [_for_layer(spec, layer.name) for layer in _chosen(layers, spec)]
            else:
                found.append(spec)
        return {spec["name"]: spec for spec in found} if isinstance(specs, Mapping) else found

    def register_model(self, model: nn.Module, step_on_first: bool = True) -> None:
        """It replaces any model from before. As in the original, `step_on_first` has no effect."""
        attachment = Attachment(model)
        for spec in (each for each in self._specs if "layer" in each):
            for layer in _chosen(attachment.layers, spec):
                own = spec if spec.get("name") else _for_layer(spec, layer.name)
                self._add_meter(own)
                _tap(
                    attachment, layer, spec["data"], partial(self._feed, own["name"], spec["func"])
                )
        self.remove_hooks()
        self._side_run.close()
        self._side_run.start(model, start_step=self._step)
        self.step(self._step)
        attachment.attach()
        self._attachment = attachment

    def remove_hooks(self) -> None:
        """A run stays open for `log`, until `run.close()` or the program's end."""
        attachment, self._attachment = self._attachment, None
        if attachment is not None:
            attachment.detach()
        if self.run is not None:
            self.run._capture.unhook()

    def add(self, values: Mapping[str, Any]) -> None:
        for key in self._keys(list(values), self._meters):
            self._feed(key, lambda value: value, values[key])

    def __call__(self, **values: Any) -> None:
        self.add(values)

    def value(self, keys: _Keys = None) -> list[float]:
        """NaN for a meter that has had no value."""
        return [self._meters[key].value for key in self._keys(keys, self._meters)]

    def log(self, keys: _Keys = None, reset: bool = False, step: bool = False) -> dict[str, float]:
        """Record these plots or meters, as `plot/meter`, and return what was recorded."""
        meters = self._meters_of(keys)
        values = {
            "/".join(filter(None, (self._targets[name], name))): self._meters[name].value
            for name in meters
            if self._meters[name].count
        }
        if self.run is None:
            self._side_run.start(nn.Module(), start_step=self._step)
            self.step(self._step)
        if self.run is not None:
            self.run.log(values)
        for tag, value in values.items() if self._writer is not None else ():
            self._writer.add_scalar(tag, value, self._step)
        if reset:
            self.reset(meters)
        if step:
            self.step()
        return values

    def step(self, step: int | None = None) -> int:
        self._step = self._step + 1 if step is None else arguments.whole_number("step", step, 0)
        if self.run is not None:
            self.run.set_step(self._step)
        return self._step

    def reset(self, keys: _Keys = None) -> None:
        for key in self._meters_of(keys):
            self._meters[key] = Average()

    def _meters_of(self, keys: _Keys) -> list[str]:
        """Named by themselves, or by their plots."""
        chosen = self._keys(keys, [*self._plots, *self._meters])
        return [name for name, plot in self._targets.items() if name in chosen or plot in chosen]

    def _add_meter(self, spec: _Spec) -> None:
        self._meters.setdefault(spec["name"], Average())
        self._targets[spec["name"]] = spec.get("target")

    def _feed(self, meter: str, function: Callable[..., Any], *arguments: Any) -> None:
        """A result of several values counts as their mean."""
        result = function(*arguments)
        if result is not None:
            self._meters[meter].add(torch.as_tensor(result, dtype=torch.float64).mean().item())

    def _keys(self, keys: _Keys, known: Iterable[str]) -> list[str]:
        names = list(known)
        chosen = names if keys is None else [keys] if isinstance(keys, str) else list(keys)
        for key in chosen:
            require_among("keys", key, names)
        return chosen


def _named(specs: _Specs) -> list[_Spec]:
    """Only a predicate's spec may be left without a name, which each of its layers then gives."""
    listed = [{**s, "name": n} for n, s in specs.items()] if isinstance(specs, Mapping) else specs
    found = []
    for spec in listed:
        if "layer" not in spec:
            arguments.name("name", spec.get("name"))
            found.append(spec)
            continue
        require_among("data", spec.get("data"), _DATA)
        arguments.function_name(spec.get("func"), None)
        is_named = spec.get("name") or callable(spec["layer"])
        found.append(spec if is_named else _for_layer(spec, str(spec["layer"])))
    # Two lambdas on the same data have the same name.
    counts = Counter[str]()
    for position, spec in enumerate(found):
        counts[name := spec.get("name", "")] += 1
        if name and counts[name] > 1:
            found[position] = {**spec, "name": f"{name}_{counts[name]}"}
    return found


def _for_layer(spec: _Spec, layer: str) -> _Spec:
    function = getattr(spec["func"], "__name__", type(spec["func"]).__name__)
    name = f"{layer}_{spec.get('name') or spec['data'] + '_' + function}"
    return {**spec, "layer": layer, "name": name}


def _chosen(layers: list[Layer], spec: _Spec) -> list[Layer]:
    """A predicate is asked about the submodules, and may match none."""
    if callable(predicate := spec["layer"]):
        return [each for each in layers[1:] if predicate(each.name, each.module())]
    return Matcher(layers, str(spec["layer"]), "layer").found


def _tap(attachment: Attachment, layer: Layer, data: str, feed: _Feed) -> None:
    def first(tensors: Iterable[Tensor | None]) -> None:
        if (tensor := next((each for each in tensors if each is not None), None)) is not None:
            feed(tensor.detach())

    def before(call: Call) -> None:
        weights = sorted(layer.all_parameters(), key=lambda named: named[0] != "weight")
        first(tensor for _, tensor in (weights if data == "weights" else call.inputs))

    def after(call: Call) -> None:
        if data == "forward":
            feed(layer.module(), call.args, call.output)
        else:
            first(tensor for _, tensor in call.outputs)

    def backward(_: Layer, inputs: Gradients, outputs: Gradients, moment: object) -> None:
        if data == "backward":
            feed(layer.module(), inputs, outputs)
        else:
            first(inputs if data == "grad_in" else outputs)

    if data in ("weights", "inputs"):
        attachment.before(layer.name, before)
    elif data in ("outputs", "forward"):
        attachment.tap("forward", layer.name, after)
    else:
        attachment.tap("backward", layer.name, backward)
