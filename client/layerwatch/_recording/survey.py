"""The observer that describes the model's structure, as it runs and whenever that changes."""

import itertools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace
from torch import Tensor
from torch.nn.parameter import is_lazy

from layerwatch._base.text import as_name, as_text
from layerwatch._hooks.layers import Layer, Site, Weight
from layerwatch._hooks.observer import Arguments, Moment, Observer
from layerwatch._hooks.selection import PARAMETER_KINDS, Selection
from layerwatch._hooks.walk import Named
from layerwatch_proto.messages import LayerInfo, ParameterInfo, TensorInfo

_MOST_DESCRIBED = 64
_MOST_PARAMETERS = 4096


class Survey(Observer):
    def __init__(self, layers: list[Layer], selection: Selection) -> None:
        # The parameter group of each parameter, by its id.
        self.parameter_groups: Callable[[], Mapping[int, int]] = dict
        self.on_layer_known: Callable[[], None] = lambda: None
        self._selection = selection
        self._infos = {
            layer: LayerInfo(
                as_name(layer.name),
                as_name(layer.module_type.__name__),
                index,
                layer.is_root,
                role=layer.role,
            )
            for index, layer in enumerate(layers)
        }
        self._lock = threading.RLock()
        self._changed = dict.fromkeys(layers)
        self._order = itertools.count()
        self._parameter_state: list[object] = []
        # Which layer made each tensor of the pass under way, and its version then.
        self._makers: dict[int, tuple[weakref.ref[Tensor], int, Layer]] = {}

    def wants(self, site: Site) -> bool:
        if site.kind not in ("input", "output"):
            return site.kind == "param"
        sites = site.layer.sites
        is_watched = site.layer.is_root or any(
            sites[kind] in self._selection for kind in sites.keys() - PARAMETER_KINDS
        )
        # A layer that turns out not to be recorded still has its first call described.
        has_begun = self._infos[site.layer].inputs or site.layer.has_run
        return (is_watched or bool(has_begun)) and self._infos[site.layer].order is None

    def activations(self, site: Site, tensors: Named, moment: Moment, call: Arguments) -> None:
        layer = site.layer
        if self._infos[layer].order is not None:
            return
        described = [_describe(*named) for named in tensors[:_MOST_DESCRIBED]]
        if site.kind == "input":
            self._change(layer, inputs=described, sources=self._sources(tensors))
        else:
            self._change(layer, outputs=described, order=next(self._order))
            self.on_layer_known()
        if site.kind == "output" or layer.is_root:
            for _, tensor in tensors:
                # The innermost layer that is recorded counts as the maker.
                if site in self._selection and self._maker(tensor) is None:
                    self._makers[id(tensor)] = (weakref.ref(tensor), _version(tensor), layer)

    def parameters(self, weights: Sequence[Weight], moment: Moment) -> None:
        groups = self.parameter_groups()
        state: list[object] = [
            (name, type(p), p.dtype, p.requires_grad, groups.get(id(p))) for _, name, p in weights
        ]
        if state != self._parameter_state:
            self._parameter_state = state
            self.describe_parameters()

    def describe_parameters(self) -> None:
        groups = self.parameter_groups()
        weights = [Weight(layer, *own) for layer in self._infos for own in layer.own_parameters()]
        first_names: dict[int, str] = {}
        described: dict[Layer, list[ParameterInfo]] = {}
        for layer, name, parameter in weights:
            info = _describe(name, parameter)
            facts = (parameter.requires_grad, id(parameter) in groups)
            tied_to = first_names.get(id(parameter))
            first_names.setdefault(id(parameter), as_text(f"{layer.name}.{name}".removeprefix(".")))
            described.setdefault(layer, []).append(
                ParameterInfo(
                    info.name, info.dtype, info.shape, *facts, tied_to, groups.get(id(parameter))
                )
            )
        for layer, info_now in self._infos.items():
            parameters = described.get(layer, [])[:_MOST_PARAMETERS]
            if parameters != info_now.parameters:
                self._change(layer, parameters=parameters)

    def pause(self) -> None:
        self._makers.clear()

    def take_changes(self) -> list[LayerInfo]:
        """For the sender."""
        with self._lock:
            changed, self._changed = self._changed, {}
        return [self._with_kinds(layer) for layer in changed]

    def _with_kinds(self, layer: Layer) -> LayerInfo:
        info = self._infos[layer]
        kinds = [
            kind
            for kind, site in layer.sites.items()
            if site in self._selection and (info.parameters or kind not in PARAMETER_KINDS)
        ]
        return replace(info, kinds=kinds)

    def _change(self, layer: Layer, **fields: Any) -> None:
        with self._lock:
            self._infos[layer] = replace(self._infos[layer], **fields)
            self._changed[layer] = None

    def _sources(self, tensors: Named) -> list[str] | None:
        """The layers that made these inputs, unless code between layers made one of them."""
        makers = [self._maker(tensor) for _, tensor in tensors if tensor.is_floating_point()]
        if None in makers:
            return None
        return list(dict.fromkeys(as_name(maker.name) for maker in makers if maker))

    def _maker(self, tensor: Tensor) -> Layer | None:
        known = self._makers.get(id(tensor))
        is_same = known is not None and known[0]() is tensor and known[1] == _version(tensor)
        return known[2] if known and is_same else None


def _describe(name: str, tensor: Tensor) -> TensorInfo:
    has_shape = not (tensor.is_nested or is_lazy(tensor))
    shape = [int(size) for size in tensor.shape] if has_shape else None
    return TensorInfo(as_name(name), str(tensor.dtype).removeprefix("torch."), shape)


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
