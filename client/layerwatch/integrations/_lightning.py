"""Lightning, under either of its names."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from layerwatch_proto import extras

extras.require("lightning", "a callback for Lightning")

# Each package has a `Callback` of its own, and accepts no other.
CALLBACKS: list[Any] = [
    import_module(name).Callback
    for name in ("lightning.pytorch", "pytorch_lightning")
    if find_spec(name.partition(".")[0])
]
