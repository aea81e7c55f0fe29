"""The server ignores a parameter that it does not know, so a misspelt filter is caught here."""

from collections.abc import Collection

from layerwatch._base.text import nearest
from layerwatch._query.http import Json

NAMES = frozenset({"layer", "kind", "tensor", "phase"})
COMMON_FILTERS = NAMES | {"min_step", "max_step"}
FILTERS = COMMON_FILTERS | {"rank", "attempt"}


def known(options: Json, names: Collection[str]) -> Json:
    for name in options.keys() - names:
        raise TypeError(f"there is no argument {name!r}{nearest(name, sorted(names))}")
    return options
