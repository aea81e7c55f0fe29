"""Finds the models to which some parameters belong, and names them as the program does."""

import gc
import sys
from collections import Counter
from collections.abc import Iterable, Sequence, Set
from types import FrameType

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from layerwatch._torch import modules

_LIBRARIES = ("torch", "layerwatch", "accelerate", "deepspeed")


def parameter_ids(model: nn.Module) -> set[int]:
    return set(map(id, _parameters(model)))


def outermost_modules(also: Iterable[nn.Module] = ()) -> list[nn.Module]:
    """All in the process that no other holds. Torch keeps no list, so all objects are searched."""
    # `isinstance` would ask proxies for their class, and a module may still be under construction.
    alive = (
        x for x in gc.get_objects() if issubclass(type(x), nn.Module) and "training" in vars(x)
    )
    everything = {id(each): each for each in (*alive, *also)}
    inner = {id(c) for each in everything.values() for c in modules.children(each).values()}
    return [each for key, each in everything.items() if key not in inner]


def owners(wanted: Set[int], candidates: Sequence[nn.Module]) -> list[nn.Module]:
    """The fewest that hold the parameters with these ids, and of equal ones the smallest."""
    held = [(each, parameter_ids(each)) for each in candidates]
    found, left = [], set(wanted)
    while held := [each for each in held if left & each[1]]:
        model, ids = max(held, key=lambda each: (len(left & each[1]), -len(each[1])))
        found.append(model)
        left -= ids
    return found


def task_of(model: nn.Module) -> object:
    """It is equal for a sweep's models: their class, what they take and what they give."""
    inner = modules.unwrapped_fully(model)
    shapes = [each.shape for each in _parameters(inner) if not is_lazy(each) and each.ndim > 1]
    return type(inner), [(shapes[0][1:], shapes[-1][0])] if shapes else []


def named(models: Sequence[nn.Module]) -> dict[str, nn.Module]:
    """By the variables or attributes that hold them in the callers, or else by their classes."""
    variables, counts, found = _variables(), Counter[str](), {}
    for model in models:
        inner = modules.unwrapped_fully(model)
        name = variables.get(id(model)) or variables.get(id(inner)) or type(inner).__name__
        counts[name] += 1
        found[name if counts[name] == 1 else f"{name}{counts[name]}"] = model
    return found


def _variables() -> dict[int, str]:
    """The outermost caller's name counts, since a helper calls every model `model`."""
    names: dict[int, str] = {}
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not str(frame.f_globals.get("__name__")).startswith(_LIBRARIES):
            own = dict(frame.f_locals)
            attributes = getattr(own.pop("self", None), "__dict__", {})
            for scope in (own, attributes, frame.f_globals):
                # Of two names in one scope, the first is the model's own.
                pairs = reversed(list(scope.items()))
                names |= {id(x): str(name) for name, x in pairs if issubclass(type(x), nn.Module)}
        frame = frame.f_back
    return names


def _parameters(model: nn.Module) -> list[Tensor]:
    """Without `parameters`, which wrappers override."""
    tables = map(modules.parameters, model.modules())
    return [each for table in tables for each in table.values() if each is not None]
