"""Stands in for `hookandlook.hooks`."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from layerwatch._checks.judges import outside
from layerwatch._hooks.walk import Named, named_outputs

__all__ = ["backward_hook_check_if_train_mode", "forward_hook_check_value_in_range"]


def forward_hook_check_value_in_range(
    min_value: float | None, max_value: float | None, check_input: bool = True
) -> "_RangeHook":
    """Raises `ValueError` for an input, or else an output, that is out of range or NaN."""
    return _RangeHook(min_value, max_value, check_input)


def backward_hook_check_if_train_mode() -> Any:
    """Raises `RuntimeError` for a backward pass through a module in eval mode."""
    return _require_train_mode


@dataclass(frozen=True)
class _RangeHook:
    """A wrapper calls `check`, with keyword arguments too, before they can be overwritten."""

    low: float | None
    high: float | None
    is_of_inputs: bool

    def __call__(self, module: nn.Module, inputs: Any, outputs: Any) -> None:
        self.check(module, named_outputs(inputs if self.is_of_inputs else outputs))

    def check(self, module: nn.Module | None, tensors: Named) -> None:
        side = "input" if self.is_of_inputs else "output"
        for name, tensor in tensors:
            if fault := outside(tensor, self.low, self.high):
                raise ValueError(f"The {side} `{name}` of {type(module).__name__} {fault}")


def _require_train_mode(module: nn.Module, grad_input: Any, grad_output: Any) -> None:
    if not module.training:
        raise RuntimeError(f"A backward pass went through {type(module).__name__} in eval mode")
