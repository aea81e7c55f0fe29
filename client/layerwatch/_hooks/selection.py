"""Which sites the arguments `layers`, `exclude` and `kinds` choose."""

from collections.abc import Callable, Collection, Iterable
from fnmatch import fnmatchcase

from torch import nn

from layerwatch._base.text import nearest, require_among
from layerwatch._hooks.layers import Layer, Site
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
        self._chosen = None if layers is None else matching(model, layers, "layers")
        self._excluded = set() if exclude is None else matching(model, exclude, "exclude")
        self._kinds = None if kinds is None else checked_kinds(kinds, RECORD_KINDS)

    def __contains__(self, site: Site) -> bool:
        """A layer that may turn out to be atomic counts, until its first call shows otherwise."""
        layer, kind = site.layer, site.kind
        if layer in self._excluded or kind in ("metric", "statistic"):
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


def matching(model: list[Layer], patterns: Patterns, argument: str) -> set[Layer]:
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
    if count and not found and argument != "exclude":
        raise ValueError(f"`{argument}` matches no module of the model")
    return found


def _named(names: dict[str, Layer], pattern: str, argument: str) -> set[Layer]:
    if pattern in names:
        return {names[pattern]}
    found = {layer for name, layer in names.items() if fnmatchcase(name, pattern)}
    if not found:
        raise ValueError(f"`{argument}`: no layer matches {pattern!r}{nearest(pattern, names)}")
    return found


def checked_kinds(kinds: str | Iterable[str], known: Collection[str]) -> frozenset[str]:
    chosen = [kinds] if isinstance(kinds, str) else list(kinds)
    for kind in chosen:
        require_among("kinds", kind, known)
    return frozenset(chosen)
