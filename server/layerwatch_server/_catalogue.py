"""A live run's series and layers, in memory, for ingest and the rules."""

from collections.abc import Sequence

from msgspec.structs import replace

from layerwatch_proto import limits
from layerwatch_proto.errors import ProtocolError
from layerwatch_proto.messages import SKIPPED, LayerInfo
from layerwatch_server._store.control import ControlStore
from layerwatch_server._store.rows import SeriesName


class Catalogue:
    """A live run's series and layers, shared by all of its streams on the ingest thread.

    A series' number is its position in `series`.
    """

    def __init__(self, control: ControlStore, run: int, attempt: int) -> None:
        self.series = control.structure.series(run)
        self.layers = {layer.name: layer for layer in control.structure.layers(run, attempt)}
        # By name: the attempt for which it was last saved, and as what.
        self._saved: dict[str, tuple[int, LayerInfo]] = {}
        self._control = control
        self._run = run
        self._numbers = {name: number for number, name in enumerate(self.series)}

    def number(self, names: Sequence[SeriesName]) -> list[int]:
        """Call inside a transaction. It commits first, so no stored part lacks its name."""
        new = [name for name in dict.fromkeys(names) if name not in self._numbers]
        first = len(self.series)
        if first + len(new) > limits.SERIES_PER_RUN:
            raise ProtocolError("over_limit", f"a run has at most {limits.SERIES_PER_RUN} series")
        if new:
            self._control.structure.add_series(self._run, first, new)
            self.series += new
            self._numbers |= {name: number for number, name in enumerate(new, first)}
        return [self._numbers[name] for name in names]

    def describe(self, layers: Sequence[LayerInfo], attempt: int) -> list[LayerInfo]:
        """Returns what is now known of those layers, unless its attempt has had just that."""
        added = {layer.name for layer in layers if layer.name not in self.layers}
        if len(self.layers) + len(added) > limits.LAYERS_PER_RUN:
            raise ProtocolError("over_limit", f"a run has at most {limits.LAYERS_PER_RUN} layers")
        for layer in layers:
            known = self.layers.get(layer.name)
            if known is not None and layer.stages > 1:
                layer = _joined(known, layer)
            if known is None or known.order is None or layer.order is not None:
                self.layers[layer.name] = layer
        # All ranks of a large job describe the same model.
        known_now = {layer.name: (attempt, self.layers[layer.name]) for layer in layers}
        new = {name: each for name, each in known_now.items() if self._saved.get(name) != each}
        self._saved |= new
        return [layer for _, layer in new.values()]

    def skipped_step_series(self) -> list[int]:
        names = (SeriesName(phase, "", "state", SKIPPED) for phase in ("train", "eval"))
        return [self._numbers[name] for name in names if name in self._numbers]


def _joined(known: LayerInfo, new: LayerInfo) -> LayerInfo:
    """A pipeline's stages share the model and its containers, which end with the last of them."""
    return replace(
        new if new.stage >= known.stage else known,
        index=min(known.index, new.index),
        inputs=new.inputs or known.inputs,
        parameters=new.parameters or known.parameters,
        kinds=list(dict.fromkeys([*known.kinds, *new.kinds])),
    )
