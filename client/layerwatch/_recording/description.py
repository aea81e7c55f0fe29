"""Describes the model's structure, as it runs and whenever that changes."""

import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace
from torch import Tensor
from torch.nn.parameter import is_lazy

from layerwatch._base.text import as_name, as_text
from layerwatch._hooks.layers import Layer, LayerTree, Site, Weight
from layerwatch._hooks.optimizers import Optimizers
from layerwatch._hooks.selection import PARAMETER_KINDS, Selection
from layerwatch._hooks.subscriptions import (
    ActivationHandler,
    Arguments,
    Scaling,
    Subscription,
    WeightsHandler,
)
from layerwatch._hooks.walk import Named
from layerwatch._sharding.slices import Slice
from layerwatch._steps.moment import Moment
from layerwatch._torch.tensors import version
from layerwatch_proto.messages import LayerInfo, ParameterInfo, TensorInfo

_MOST_DESCRIBED = 64
_MOST_PARAMETERS = 4096


class ModelDescription:
    """Each layer's class, tensors and place in the flow. The sender takes what has changed."""

    def __init__(
        self,
        tree: LayerTree,
        selection: Selection,
        optimizers: Optimizers,
        ask_again: Callable[[], None],
    ) -> None:
        """`ask_again` makes the hooks ask which calls are still to be described."""
        self._tree = tree
        self._selection = selection
        self._optimizers = optimizers
        self._ask_again = ask_again
        self._lock = threading.RLock()
        self._infos: dict[Layer, LayerInfo] = {}
        self._changed: dict[str, LayerInfo] = {}
        # The layers whose next call is to be described, and whether that set has shrunk.
        self._undescribed: set[Layer] = set()
        self._has_described = False
        self._order = itertools.count()
        self._parameter_state: list[tuple[object, ...]] = []
        # Which layer made each tensor of the pass under way, and its version then.
        self._makers: dict[int, tuple[weakref.ref[Tensor], object, Layer]] = {}
        self.follow(tree.layers, [])

    @property
    def has_changes(self) -> bool:
        return bool(self._changed)

    def subscription(self, every: int) -> Subscription:
        return Subscription(
            every,
            every,
            self._activations_of,
            weights=self._weights_of,
            needs_inputs_first=False,
            on_pause=self._on_pause,
        )

    def follow(self, added: list[Layer], removed: list[Layer]) -> None:
        """A layer that has gone stays in the description, for its records, with nothing to come."""
        with self._lock:
            for layer in removed:
                info = replace(self._infos.pop(layer), kinds=[], parameters=[], boundary=False)
                self._changed[info.name] = info
            for layer in added:
                name, kind = as_name(layer.name), as_name(layer.module_type.__name__)
                info = LayerInfo(name, kind, 0, layer.is_root, role=layer.role)
                stage = layer.stage
                self._infos[layer] = replace(info, stage=stage.number, stages=stage.stages)
            for index, layer in enumerate(self._tree.layers):
                self._change(layer, index=layer.stage.first_layer + index)
        self._describe_calls_again()
        self._describe_parameters()

    def note_boundaries(self) -> None:
        for layer in self._tree.layers:
            info = self._infos[layer]
            if (layer.is_boundary, _upstream(layer)) != (info.boundary, info.upstream):
                self._change(layer)

    def take_changes(self) -> list[LayerInfo]:
        with self._lock:
            changed, self._changed = self._changed, {}
        return list(changed.values())

    def _activations_of(self, site: Site) -> ActivationHandler | None:
        layer = site.layer
        is_watched = layer.is_root or any(
            layer.sites[kind] in self._selection for kind in layer.sites.keys() - PARAMETER_KINDS
        )
        # A layer that turns out not to be recorded still has its call described.
        is_wanted = layer in self._undescribed and (is_watched or layer.is_hooked)
        return partial(self._describe_call, site) if is_wanted else None

    def _weights_of(self, site: Site) -> WeightsHandler | None:
        return self._check_parameters if site.kind == "param" else None

    def _describe_call(self, site: Site, tensors: Named, moment: Moment, call: Arguments) -> None:
        layer = site.layer
        if layer not in self._undescribed:
            return
        described = [_describe(*named) for named in tensors[:_MOST_DESCRIBED]]
        if site.kind == "input":
            described *= layer.stage.is_first or not layer.is_root
            self._change(layer, inputs=described, sources=self._sources(layer, tensors))
        else:
            self._change(
                layer, outputs=described, order=layer.stage.first_layer + next(self._order)
            )
            self._undescribed.discard(layer)
            self._has_described = True
        if (site.kind == "output" or layer.is_root) and site in self._selection:
            for _, tensor in tensors:
                # The innermost recorded layer is the maker. `swap_tensors` refuses a parameter
                # that has a weak reference.
                if type(tensor) is Tensor and self._maker(tensor) is None:
                    self._makers[id(tensor)] = (weakref.ref(tensor), version(tensor), layer)

    def _describe_calls_again(self) -> None:
        self._undescribed, self._order = set(self._tree.layers), itertools.count()

    def _check_parameters(self, weights: Sequence[Weight], moment: Moment, _: Scaling) -> None:
        groups = self._optimizers.group_numbers()
        state: list[tuple[object, ...]] = [
            (
                piece.shape if piece else None if is_lazy(p) or p.is_nested else p.shape,
                name,
                p.dtype,
                p.requires_grad,
                groups.get(id(p)),
            )
            for _, name, p, piece in self._optimizers.weights()
        ]
        if state != self._parameter_state:
            shapes = [each[0] for each in self._parameter_state]
            if shapes and shapes != [each[0] for each in state]:
                self._describe_calls_again()
                self._ask_again()
            self._parameter_state = state
            self._describe_parameters()

    def _describe_parameters(self) -> None:
        groups = self._optimizers.group_numbers()
        first_names: dict[int, str] = {}
        described: dict[Layer, list[ParameterInfo]] = {}
        for layer, name, parameter, piece in self._optimizers.weights():
            info, identity = _describe(name, piece or parameter), id(piece or parameter)
            is_trainable = piece.is_trainable if piece else parameter.requires_grad
            facts = (is_trainable, id(parameter) in groups)
            tied_to = first_names.get(identity)
            first_names.setdefault(identity, as_text(f"{layer.name}.{name}".removeprefix(".")))
            described.setdefault(layer, []).append(
                ParameterInfo(
                    info.name, info.dtype, info.shape, *facts, tied_to, groups.get(id(parameter))
                )
            )
        for layer in self._tree.layers:
            parameters = described.get(layer, [])[:_MOST_PARAMETERS]
            if parameters != self._infos[layer].parameters:
                self._change(layer, parameters=parameters)

    def _on_pause(self) -> None:
        if self._has_described:
            self._has_described = False
            self._makers.clear()
            self._ask_again()
        elif self._makers:
            self._makers.clear()

    def _change(self, layer: Layer, **fields: Any) -> None:
        with self._lock:
            info = replace(self._infos[layer], **fields)
            kinds = [
                kind
                for kind, site in layer.sites.items()
                if site in self._selection and (info.parameters or kind not in PARAMETER_KINDS)
            ]
            self._infos[layer] = self._changed[info.name] = replace(
                info, kinds=kinds, boundary=layer.is_boundary, upstream=_upstream(layer)
            )

    def _sources(self, layer: Layer, tensors: Named) -> list[str] | None:
        """The layers that made these inputs, unless code between layers made one of them."""
        # Its inputs are seen after its call, so one that works in place has changed them itself.
        has_written = not layer.has_pre_hook and getattr(layer.module(), "inplace", False) is True
        floats = [tensor for _, tensor in tensors if tensor.is_floating_point()]
        makers = [self._maker(tensor, int(has_written)) for tensor in floats]
        if None in makers:
            return None
        return list(dict.fromkeys(as_name(maker.name) for maker in makers if maker))

    def _maker(self, tensor: Tensor, changes: int = 0) -> Layer | None:
        known = self._makers.get(id(tensor))
        is_same = (
            known is not None and known[0]() is tensor and known[1] == version(tensor, changes)
        )
        return known[2] if known and is_same else None


def _describe(name: str, tensor: Tensor | Slice) -> TensorInfo:
    has_shape = isinstance(tensor, Slice) or not (tensor.is_nested or is_lazy(tensor))
    shape = [int(size) for size in tensor.shape] if has_shape else None
    return TensorInfo(as_name(name), str(tensor.dtype).removeprefix("torch."), shape)


def _upstream(layer: Layer) -> list[str] | None:
    return None if layer.upstream is None else sorted(as_name(x.name) for x in layer.upstream)
