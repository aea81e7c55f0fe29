"""The batch that a model is checked on."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from layerwatch._hooks.layers import Layer
from layerwatch._hooks.walk import named_outputs
from layerwatch._torch.tensors import map_nested


class Batch:
    """The inputs given to `check_model`, as the arguments of one call of the model."""

    def __init__(self, inputs: object, model: nn.Module) -> None:
        is_several = isinstance(inputs, tuple | list) and not isinstance(inputs, PackedSequence)
        self._args: tuple[Any, ...] = ()
        self._kwargs: dict[str, Any] = {}
        if isinstance(inputs, Mapping):
            self._kwargs = dict(inputs)
        else:
            self._args = tuple(inputs) if is_several else (inputs,)  # type: ignore[arg-type]
        self.named = Layer("", model, None, False).inputs(self._args, self._kwargs)
        self.tensors = [tensor for _, tensor in named_outputs((self._args, self._kwargs))]
        arguments = (*self._args, *self._kwargs.values())
        self.is_packed = any(isinstance(each, PackedSequence) for each in arguments)

    def through(self, model: nn.Module, change: Callable[[Tensor], None] = lambda _: None) -> Any:
        """The model gets copies, which `change` may alter first."""

        def copied(tensor: Tensor) -> Tensor:
            change(copy := tensor.detach().clone())
            return copy.requires_grad_().clone() if tensor.requires_grad else copy

        args, kwargs = map_nested(Tensor, copied, (self._args, self._kwargs))
        return model(*args, **kwargs)
