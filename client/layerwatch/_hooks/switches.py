"""Chooses between the two graphs that `torch.compile` makes of a watched model."""

from layerwatch._torch.compiler import may_recompile


class Switches:
    """Whether the next pass of each sort runs the graph that reports its layers.

    Traced code reads one of them and writes nothing. They are set outside the graph, or by its
    operator. One that is on without need costs time, and no more, so all stay on until the first
    graph has been traced.
    """

    # As the process's latest graph was traced.
    _last_allowed_two_graphs = True

    def __init__(self) -> None:
        self.training = self.validation = True
        # For a pass in training mode without gradients.
        self.without_gradients = True
        # The position of each when a graph last read it.
        self.traced: dict[str, bool] = {}
        self._allows_two_graphs = True

    def set(self, training: bool, validation: bool, without_gradients: bool) -> bool:
        """False if the program forbids another graph, and the one that it has does not report."""
        self.training, self.validation = training, validation
        self.without_gradients = without_gradients
        if self._allows_two_graphs and may_recompile():
            return True
        vars(self).update(self.traced)
        return self.training or not training

    def note_traced(self, switch: str, allows_two_graphs: bool) -> None:
        self.traced[switch] = getattr(self, switch)
        self._allows_two_graphs &= allows_two_graphs
        Switches._last_allowed_two_graphs = allows_two_graphs

    def note_inherited(self) -> None:
        """A graph reports that was traced for an earlier run, as in a sweep."""
        for switch in ("training", "validation", "without_gradients"):
            self.note_traced(switch, self._last_allowed_two_graphs)
