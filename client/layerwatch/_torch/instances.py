"""Objects of libraries that may not be loaded, and that keep no list of them."""

import gc
import sys
from collections.abc import Iterable
from typing import Any

from torch import nn


def is_instance(value: object, module: str, name: str) -> bool:
    """Without importing the module: if it is not loaded, no such object exists."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def with_subclasses(base: type) -> list[type]:
    classes = [base]
    for kind in classes:
        classes += kind.__subclasses__()
    return classes


def instances_of(module: str, name: str, models: Iterable[nn.Module] = ()) -> list[Any]:
    """All in the process, which takes tens of milliseconds if the library is loaded.

    `gc.freeze` hides objects from the search, so the members of these models count in any case.
    """
    if (base := getattr(sys.modules.get(module), name, None)) is None:
        return []
    classes = with_subclasses(base)
    given = (each for model in models for each in model.modules())
    # `isinstance` would ask proxies for their class, which can have effects.
    found = {id(x): x for x in (*gc.get_referrers(*classes), *given) if type(x) in classes}
    return list(found.values())
