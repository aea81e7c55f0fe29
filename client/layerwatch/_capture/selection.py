"""Which sites the arguments `layers`, `exclude` and `kinds` choose."""

from collections.abc import Callable, Collection, Iterable
from difflib import get_close_matches
from fnmatch import fnmatchcase

from torch import nn

from layerwatch._capture.layers import Layer, Site
from layerwatch_proto.messages import RECORD_KINDS

Pattern = str | type[nn.Module] | Callable[[str, nn.Module], bool]
Patterns = Pattern | Iterable[Pattern]

PARAMETER_KINDS = frozenset({"param", "param_grad", "update"})
_LAYER_KINDS = PARAMETER_KINDS | {"output", "grad_output"}


class Selection:
    def __init__(
        self,
        model: list[Layer],
        layers: Patterns | None = None,
        exclude: Patterns | None = None,
        kinds: str | Iterable[str] | None = None,
    ) -> None:
        self._chosen = None if layers is None else _matching(model, layers, "layers")
        self._excluded = set() if exclude is None else _matching(model, exclude, "exclude")
        self._kinds = None if kinds is None else _checked_kinds(kinds)

    def __contains__(self, site: Site) -> bool:
        """A layer that may turn out to be atomic counts, until its first call shows otherwise."""
        layer, kind = site.layer, site.kind
        if layer in self._excluded or kind == "metric":
            return False
        if kind not in PARAMETER_KINDS and not layer.is_callable:
            return False
        if self._kinds is not None and kind not in self._kinds:
            return False
        if layer.is_root and kind == "input":
            return True
        if self._kinds is None and kind not in _LAYER_KINDS:
            return False
        if self._chosen is not None:
            return layer in self._chosen
        if kind in PARAMETER_KINDS or layer.is_block or layer.is_atomic is not False:
            return True
        return layer.is_root and (kind == "output" or self._kinds is not None)


def _matching(model: list[Layer], patterns: Patterns, argument: str) -> set[Layer]:
    if isinstance(patterns, str | nn.Module) or not isinstance(patterns, Iterable):
        patterns = [patterns]
    names = {layer.name: layer for layer in model}
    found: set[Layer] = set()
    count = 0
    for count, pattern in enumerate(patterns, 1):  # noqa: B007
        if isinstance(pattern, str):
            found |= _named(names, pattern, argument)
        elif isinstance(pattern, type):
            found |= {layer for layer in model if issubclass(layer.module_type, pattern)}
        elif callable(pattern) and not isinstance(pattern, nn.Module):
            modules = ((layer, layer.module()) for layer in model)
            found |= {a for a, module in modules if module is not None and pattern(a.name, module)}
        else:
            raise TypeError(
                f"`{argument}` takes names, globs, module classes or a function of "
                f"(name, module), not {type(pattern).__name__}"
            )
    if count and not found and argument == "layers":
        raise ValueError("`layers` matches no module of the model")
    return found


def _named(names: dict[str, Layer], pattern: str, argument: str) -> set[Layer]:
    if pattern in names:
        return {names[pattern]}
    found = {layer for name, layer in names.items() if fnmatchcase(name, pattern)}
    if not found:
        raise ValueError(f"`{argument}`: no layer matches {pattern!r}{_hint(pattern, names)}")
    return found


def _checked_kinds(kinds: str | Iterable[str]) -> frozenset[str]:
    chosen = frozenset([kinds] if isinstance(kinds, str) else kinds)
    for kind in chosen.difference(RECORD_KINDS):
        raise ValueError(f"`kinds`: {kind!r} is not one of {', '.join(RECORD_KINDS)}")
    return chosen


def _hint(wrong: str, names: Collection[str]) -> str:
    nearest = get_close_matches(wrong, names, cutoff=0.4) or list(names)[1:4]
    return f"; the nearest are {', '.join(map(repr, nearest))}" if nearest else ""
