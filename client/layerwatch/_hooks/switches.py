"""Chooses between the two graphs that `torch.compile` makes of a watched model."""

import itertools
import weakref

from layerwatch._torch.compiler import may_recompile

_by_number: weakref.WeakValueDictionary[int, "Switches"] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Switches:
    """Whether the next pass of each sort runs the graph that reports its layers.

    Traced code reads one of them and writes nothing. They are set outside the graph, or by its
    operator. One that is on without need costs time, and no more, so all stay on until the first
    graph has been traced.
    """

    def __init__(self) -> None:
        self.training = self.validation = True
        # For a pass in training mode without gradients.
        self.without_gradients = True
        self.number = next(_numbers)
        # The position of each when a graph last read it.
        self.traced: dict[str, bool] = {}
        self._allows_two_graphs = True
        _by_number[self.number] = self

    def set(self, training: bool, validation: bool, without_gradients: bool) -> bool:
        """False if the program forbids another graph, and the one that it has does not report."""
        self.training, self.validation = training, validation
        self.without_gradients = without_gradients
        if self._allows_two_graphs and may_recompile():
            return True
        vars(self).update(self.traced)
        return self.training or not training


def note_traced(number: int, switch: str, allows_two_graphs: bool) -> None:
    switches = _by_number[number]
    switches.traced[switch] = getattr(switches, switch)
    switches._allows_two_graphs &= allows_two_graphs
