"""Modules that count as one unit, and the names of modules' outputs."""

from collections.abc import Mapping, Sequence

from layerwatch._hooks.layers import Layer
from layerwatch._hooks.selection import Matcher, Pattern, Patterns

OutputNames = Mapping[Pattern, Sequence[str] | Mapping[str, str]]


class Granularity:
    """The arguments `units` and `output_names`, applied to a model's layers."""

    def __init__(
        self, model: list[Layer], units: Patterns | None, output_names: OutputNames | None
    ) -> None:
        if not isinstance(output_names, Mapping | None):
            raise TypeError("`output_names` must be a dict of layers and their outputs' names")
        self._units = Matcher(model, () if units is None else units, "units")
        self._names = [
            (Matcher(model, pattern, "output_names"), renaming(names))
            for pattern, names in (output_names or {}).items()
        ]
        for layer in self._units.found:
            if not layer.is_callable:
                raise ValueError(f"`units`: {layer.name!r} is never called, so name its members")
        self.apply(model)

    def apply(self, model: list[Layer]) -> None:
        for layer in model:
            if layer in self._units and layer.is_callable:
                layer.treat_as_unit()
            for matcher, names in self._names:
                if layer in matcher:
                    layer.output_names = names


def renaming(names: str | Sequence[str] | Mapping[str, str]) -> dict[str, str]:
    """New names by old ones. A sequence names the outputs by their positions."""
    listed = [names] if isinstance(names, str) else names
    pairs = listed.items() if isinstance(listed, Mapping) else enumerate(listed)
    found = {str(old): new for old, new in pairs}
    if not all(isinstance(new, str) and new for new in found.values()):
        raise TypeError(f"the names of outputs must be strings, not {names!r}")
    if len(set(found.values())) < len(found):
        raise ValueError(f"the names of outputs must differ, unlike {names!r}")
    return found
