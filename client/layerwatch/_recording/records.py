"""The subscriptions by which a run records its selected sites."""

from collections.abc import Mapping, Sequence

from layerwatch._hooks.layers import Site
from layerwatch._hooks.selection import Selection
from layerwatch._hooks.subscriptions import Subscription, WeightsHandler
from layerwatch._recording.parameters import ParameterWriter
from layerwatch._recording.recorder import Recorder
from layerwatch._recording.replicas import Replicas
from layerwatch._recording.signal import Signal
from layerwatch._recording.writer import SiteWriter


def subscribe(
    recorder: Recorder,
    signals: Sequence[Signal],
    selection: Selection,
    every: int,
    inputs_every: int,
    kinds_every: Mapping[str, int],
    replicas: Replicas | None,
) -> list[Subscription]:
    """One for each interval among the layers' kinds, and one for the model's own inputs."""
    parameters = ParameterWriter(recorder)
    of_weights: dict[str, WeightsHandler] = {
        "param": parameters.values,
        "param_grad": parameters.gradients,
        "update": parameters.update,
    }

    for kind, handler in of_weights.items():
        if replicas is not None:
            of_weights[kind] = replicas.thinned(kind, handler, kinds_every.get(kind, every))

    def writer(site: Site) -> SiteWriter:
        readers = [reader for signal in signals if (reader := signal.reader(site)) is not None]
        return SiteWriter(site, recorder, readers)

    def of_layers(interval: int) -> Subscription:
        def is_due(site: Site) -> bool:
            has_interval = kinds_every.get(site.kind, every) == interval
            return has_interval and site in selection and not _is_model_input(site)

        return Subscription(
            interval,
            interval,
            lambda site: writer(site).write if is_due(site) else None,
            lambda site: writer(site).write if is_due(site) else None,
            lambda site: of_weights[site.kind] if is_due(site) else None,
            follows_alerts=True,
        )

    of_inputs = Subscription(
        inputs_every,
        every,
        lambda site: writer(site).write if _is_model_input(site) and site in selection else None,
        reaches_layers=False,
        follows_alerts=True,
        on_pause=recorder.pause,
    )
    return [*map(of_layers, sorted({every, *kinds_every.values()})), of_inputs]


def _is_model_input(site: Site) -> bool:
    return site.layer.is_root and site.kind == "input"
