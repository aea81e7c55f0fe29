"""Where and how often a check or a statistic looks."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from layerwatch._base import arguments
from layerwatch._base.text import nearest
from layerwatch._hooks.layers import Layer, Site
from layerwatch._hooks.selection import Matcher, Patterns, checked_kinds

TENSOR_KINDS = ("input", "output", "grad_input", "grad_output", "param", "param_grad")
# A module with both of its sides.
CALL_KINDS = ("forward", "backward")
_OF_PARAMETERS = ("param", "param_grad")
# As `layers`: the model itself, or each of a dict of them.
ROOTS: Any = object()


@dataclass(frozen=True)
class Where:
    """What the user asked for, checked as far as that needs no model."""

    layers: Patterns | None
    exclude: Patterns | None
    kinds: frozenset[str]
    tensors: tuple[str, ...]
    every: int | None

    @staticmethod
    def checked(
        known_kinds: Collection[str],
        *,
        kinds: str | Iterable[str],
        layers: Patterns | None = None,
        exclude: Patterns | None = None,
        tensors: str | Iterable[str] = (),
        every: int | None = None,
    ) -> "Where":
        chosen = checked_kinds(kinds, known_kinds)
        if not chosen:
            raise ValueError("`kinds` is empty")
        names = [tensors] if isinstance(tensors, str | int) else tensors
        every = None if every is None else arguments.whole_number("every", every, 1)
        return Where(layers, exclude, chosen, tuple(map(str, names)), every)


class Target:
    """The sites that a `Where` names in one model. Without `layers`, it is every layer."""

    def __init__(self, model: list[Layer], where: Where) -> None:
        self.kinds = where.kinds
        self.tensors = where.tensors
        self._is_of_roots = where.layers is ROOTS
        self._chosen = None
        if where.layers is not None and not self._is_of_roots:
            self._chosen = Matcher(model, where.layers, "layers")
        self._excluded = Matcher(model, () if where.exclude is None else where.exclude, "exclude")
        # Those that the model has now. Others may join it.
        self.layers = frozenset(filter(self.has, model))
        self._refuse_unknown_tensors()

    def has(self, layer: Layer) -> bool:
        if layer in self._excluded or (self._is_of_roots and not layer.is_root):
            return False
        return self._chosen is None or layer in self._chosen

    def calls(self, layer: Layer) -> bool:
        return layer.is_callable and self.has(layer)

    def wants(self, site: Site) -> bool:
        is_there = self.has if site.kind in _OF_PARAMETERS else self.calls
        return site.kind in self.kinds and is_there(site.layer)

    def wants_tensor(self, name: str) -> bool:
        return not self.tensors or any(_is_match(name, each) for each in self.tensors)

    @property
    def is_only_model_input(self) -> bool:
        return self.kinds == {"input"} and all(x.is_root for x in filter(self.calls, self.layers))

    def _refuse_unknown_tensors(self) -> None:
        """Only parameters have names that are all known before the model runs."""
        if self.kinds.issubset(_OF_PARAMETERS):
            names = {name for layer in self.layers for name, _ in layer.own_parameters()}
            for pattern in self.tensors:
                if not any(_is_match(name, pattern) for name in names):
                    hint = nearest(pattern, sorted(names))
                    raise ValueError(f"`tensors`: no parameter matches {pattern!r}{hint}")


def _is_match(name: str, pattern: str) -> bool:
    return name == pattern or name.startswith(f"{pattern}.") or fnmatchcase(name, pattern)
