"""Which sites the arguments `layers`, `exclude` and `kinds` choose."""

from collections.abc import Callable, Collection, Iterable
from fnmatch import fnmatchcase

from torch import nn

from layerwatch._base.text import nearest, require_among
from layerwatch._hooks.layers import Layer, Site
from layerwatch_proto.messages import RECORD_KINDS, VALUE_KINDS

Pattern = str | type[nn.Module] | Callable[[str, nn.Module], bool]
Patterns = Pattern | Iterable[Pattern]

PARAMETER_KINDS = frozenset({"param", "param_grad", "update"})
_LAYER_KINDS = PARAMETER_KINDS | {"output", "grad_output"}


class Selection:
    """The sites that a run records."""

    def __init__(
        self,
        model: list[Layer],
        layers: Patterns | None = None,
        exclude: Patterns | None = None,
        kinds: str | Iterable[str] | None = None,
    ) -> None:
        self._chosen = None if layers is None else Matcher(model, layers, "layers")
        self._excluded = Matcher(model, () if exclude is None else exclude, "exclude")
        self._kinds = None if kinds is None else checked_kinds(kinds, RECORD_KINDS)

    @property
    def has_signals(self) -> bool:
        return self._kinds is None or "signal" in self._kinds

    def has_signals_at(self, layer: Layer) -> bool:
        is_chosen = self._chosen is None or layer in self._chosen
        return self.has_signals and is_chosen and layer not in self._excluded

    def __contains__(self, site: Site) -> bool:
        """A layer that may turn out to be atomic counts, until its first call shows otherwise."""
        layer, kind = site.layer, site.kind
        if layer in self._excluded or kind in VALUE_KINDS:
            return False
        if self._kinds is not None and kind not in self._kinds:
            return False
        if layer.is_root and kind not in PARAMETER_KINDS:
            # What passes between a pipeline's stages is neither the model's input nor its output.
            if not (layer.stage.is_first if "input" in kind else layer.stage.is_last):
                return False
            if kind == "input":
                return True
        if kind not in PARAMETER_KINDS and not layer.is_callable:
            return False
        if self._kinds is None and kind not in _LAYER_KINDS:
            return False
        if self._chosen is not None:
            return layer in self._chosen
        if kind in PARAMETER_KINDS or layer.is_block or layer.is_atomic is not False:
            return True
        return layer.is_root and (kind == "output" or self._kinds is not None)


class Matcher:
    """Tells the layers that one argument's patterns name, also among those that come later."""

    def __init__(self, model: list[Layer], patterns: Patterns, argument: str) -> None:
        """Raises if a pattern is wrong, or matches nothing in the model as it is now."""
        if isinstance(patterns, str | nn.Module) or not isinstance(patterns, Iterable):
            patterns = [patterns]
        self._tests = [_test_of(pattern, model, argument) for pattern in patterns]
        self._verdicts: dict[Layer, bool] = {}
        # Users' functions are asked now, so that their errors come from `watch`.
        self.found = [layer for layer in model if layer in self]
        if self._tests and not self.found and argument != "exclude":
            raise ValueError(f"`{argument}` matches no module of the model")

    def __contains__(self, layer: Layer) -> bool:
        if layer not in self._verdicts:
            self._verdicts[layer] = any(test(layer) for test in self._tests)
        return self._verdicts[layer]


def _test_of(pattern: Pattern, model: list[Layer], argument: str) -> Callable[[Layer], bool]:
    if isinstance(pattern, str):
        names = [layer.name for layer in model]
        if pattern in names:
            return lambda layer: layer.name == pattern
        if not any(fnmatchcase(name, pattern) for name in names):
            raise ValueError(f"`{argument}`: no layer matches {pattern!r}{nearest(pattern, names)}")
        return lambda layer: fnmatchcase(layer.name, pattern)
    if isinstance(pattern, type):
        return lambda layer: issubclass(layer.module_type, pattern)
    if callable(pattern) and not isinstance(pattern, nn.Module):
        return lambda layer: (module := layer.module()) is not None and pattern(layer.name, module)
    raise TypeError(
        f"`{argument}` takes names, globs, module classes or a function of "
        f"(name, module), not {type(pattern).__name__}"
    )


def checked_kinds(kinds: str | Iterable[str], known: Collection[str]) -> frozenset[str]:
    chosen = [kinds] if isinstance(kinds, str) else list(kinds)
    for kind in chosen:
        require_among("kinds", kind, known)
    return frozenset(chosen)
