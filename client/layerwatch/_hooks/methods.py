"""Finds the inputs of a model that is entered by another method than `forward`.

No hook runs for such a method, as for a policy's `evaluate_actions` or Lightning's
`training_step`. But when it calls its first layer, its arguments are on the stack.
"""

import dis
import inspect
import sys
import weakref
from types import CodeType, FrameType, FunctionType
from typing import NamedTuple

from torch import Tensor, nn

from layerwatch._hooks.layers import Layer
from layerwatch._hooks.walk import Named, named_inputs
from layerwatch._steps.moment import Moment

_MOST_FRAMES = 24
# Between two of the model's methods. More would be another program's, such as a trainer's.
_MOST_DECORATORS = 2
# Lightning passes the batch by position, so its parameter has any name.
_TAKE_A_BATCH = ("training_step", "validation_step", "test_step")


class _Method(NamedTuple):
    """One method of a model's class."""

    code: CodeType
    has_loop: bool


class MethodInputs:
    """Gives the arguments of one model's methods, once for each call of a method."""

    def __init__(self, root: Layer) -> None:
        self._root = root
        # By file and name, which a compiled version of a method shares.
        self._methods = {
            (code.co_filename, code.co_name): _Method(code, _has_loop(code))
            for code in _codes_of(root.module_type)
        }
        # The layer that each method calls first, in each mode.
        self._openers: dict[tuple[CodeType, str], Layer] = {}
        self._latest: tuple[int, weakref.ref[Tensor]] | None = None

    def take(self, entry: Layer, moment: Moment) -> Named:
        """Call as a pass begins at this layer. It is empty unless a method has just begun."""
        if (found := self._calling_method()) is None:
            return []
        frame, code = found
        if self._openers.setdefault((code, moment.phase), entry) is not entry:
            return []
        values = frame.f_locals
        if values.get(code.co_varnames[0]) is not self._root.module():
            return []
        stars = bool(code.co_flags & inspect.CO_VARARGS) + bool(
            code.co_flags & inspect.CO_VARKEYWORDS
        )
        names = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount + stars]
        named = {name: values.get(name) for name in names}
        if names and code.co_name in _TAKE_A_BATCH:
            named = {"batch": named.pop(names[0])} | named
        inputs = named_inputs((), "", (), named)
        if inputs and type(first := inputs[0][1]) is Tensor:
            # The method may call its first layer again, as a GAN's does its critic.
            earlier, self._latest = self._latest, (moment.step, weakref.ref(first))
            if earlier is not None and earlier[0] == moment.step and earlier[1]() is first:
                return []
        return inputs

    def _calling_method(self) -> tuple[FrameType, CodeType] | None:
        """The outermost that cannot be a loop over batches."""
        found, gap = None, 0
        frame: FrameType | None = sys._getframe(2)
        for _ in range(_MOST_FRAMES):
            if frame is None or (found and gap > _MOST_DECORATORS):
                break
            gap += 1
            if method := self._methods.get((frame.f_code.co_filename, frame.f_code.co_name)):
                if method.has_loop and (found or "backward" in method.code.co_names):
                    break
                found, gap = (frame, method.code), 0
            frame = frame.f_back
        return found


def _codes_of(kind: type) -> list[CodeType]:
    members = [
        each for base in kind.__mro__ if base is not nn.Module for each in vars(base).values()
    ]
    functions = [inspect.unwrap(each) for each in members if type(each) is FunctionType]
    codes = [each.__code__ for each in functions if type(each) is FunctionType]
    return [code for code in codes if code.co_argcount and code.co_name != "__call__"]


def _has_loop(code: CodeType) -> bool:
    return any("BACKWARD" in dis.opname[opcode] for opcode in set(code.co_code[::2]))
