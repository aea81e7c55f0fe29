"""Checks for `watch(checks=[...])`. They run inside the hooks, and so wait for a GPU."""

from layerwatch._checks.makers import (
    backward_in_train_mode,
    custom,
    dtype,
    finite,
    in_range,
    nan_guard,
    shape,
)

__all__ = ["backward_in_train_mode", "custom", "dtype", "finite", "in_range", "nan_guard", "shape"]
