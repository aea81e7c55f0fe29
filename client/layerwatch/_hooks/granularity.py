"""Modules that count as one unit, and the names of modules' outputs."""

from collections.abc import Mapping, Sequence

from layerwatch._hooks.layers import Layer
from layerwatch._hooks.selection import Pattern, Patterns, matching

OutputNames = Mapping[Pattern, Sequence[str] | Mapping[str, str]]


def apply(model: list[Layer], units: Patterns | None, output_names: OutputNames | None) -> None:
    for layer in () if units is None else matching(model, units, "units"):
        if layer.is_callable or layer.is_inside_unit:
            layer.treat_as_unit()
        else:
            raise ValueError(f"`units`: {layer.name!r} is never called, so name its members")
    if not isinstance(output_names, Mapping | None):
        raise TypeError("`output_names` must be a dict of layers and their outputs' names")
    for pattern, names in (output_names or {}).items():
        for layer in matching(model, pattern, "output_names"):
            layer.output_names = renaming(names)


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
